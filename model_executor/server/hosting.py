"""The server's life: bind, answer while the model loads, serve, and let running calls finish."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from model_executor import __version__
from model_executor.core.errors import ConfigError, ModelExecutorError, printable
from model_executor.server.options import ServerOptions

if TYPE_CHECKING:
    from model_executor.api.runner import Runner

logger = logging.getLogger(__name__)

SEND_TIMEOUT = 600  # seconds in which a client takes nothing of what waits for it
_BACKLOG = 2048
_KEEP_ALIVE = 75  # seconds: longer than clients and proxies keep a connection, so that they are the ones to close it


def serve(runner: Runner, host: str | None = None, port: int | None = None, **options: Any) -> None:
    """Answer OpenAI's API until SIGTERM or Ctrl-C. The keywords are those of `ServerOptions`.

    Raises `ModelExecutorError` once the engine has been dead for `shutdown_timeout`.
    """
    with Server(ServerOptions.of({"host": host, "port": port, **options})) as server:
        server.serve(runner)


class Server:
    """Listens from the start, on a thread of its own, and answers 503 until it is given a runner."""

    def __init__(self, options: ServerOptions) -> None:
        import uvicorn

        from model_executor.server.access import BrowserGuard, Keys
        from model_executor.server.app import Gate, make_app
        from model_executor.server.call_log import CallLog

        self._options = options
        self._socket = _listen(options)
        self._gate = Gate(Keys(options.api_key))
        self.host, self.port = self._socket.getsockname()[:2]
        self.url = f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"
        self._loopback = ipaddress.ip_address(self.host).is_loopback
        app = make_app(self._gate)
        config = uvicorn.Config(
            CallLog(BrowserGuard(app, options, self._loopback), app.routes, self._gate.calls),
            lifespan="off",
            ws="none",
            log_config=None,  # The process's logging is its owner's. Warnings reach stderr by default.
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        self._uvicorn = uvicorn.Server(config)
        self._loop = Future[asyncio.AbstractEventLoop]()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run()), name="model-executor-http", daemon=True
        )
        self._thread.start()

    async def _run(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        await self._uvicorn.serve([self._socket])

    def attach(self, runner: Runner) -> None:
        from model_executor.server.service import Service

        # A full collection over all that torch and transformers have imported would stall every stream for 0.3 s.
        gc.collect()
        gc.freeze()
        self._gate.service = Service(runner.client, self._options, self._gate.calls)
        table = runner.model.embed_tokens.weight
        logger.info(
            "model-executor %s serves %s on %s in %s, with a cache of %d tokens.",
            __version__,
            printable(self._gate.service.model.name),
            table.device,
            str(table.dtype).removeprefix("torch."),
            runner.client.cache_tokens(),
        )

    def serve(self, runner: Runner) -> None:
        """Returns after a signal, once running calls have finished. The deadline or a second one cuts them off."""

        def stop(number: int, _: object) -> None:
            seconds = 0 if self._uvicorn.should_exit else self._options.shutdown_timeout
            self._stop(seconds, signal.Signals(number).name)

        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        handlers = {number: signal.signal(number, stop) for number in signals}
        try:
            self.attach(runner)
            print(f"Serving {self._gate.loaded().model.name} at {self.url}/v1", file=sys.stderr, flush=True)
            if self._options.api_key is None and not self._loopback:
                logger.warning("There is no API key, so whoever can reach this address can use it.")
            self._wait()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            self.close()

    def _wait(self) -> None:
        """A dead engine answers 503 for a while, for probes and scrapes. Then a supervisor must see a failure."""
        stepper = self._gate.loaded().stepper
        last_alive = time.monotonic()
        while self._thread.is_alive():
            if stepper.alive or self._uvicorn.should_exit:
                last_alive = time.monotonic()
            elif time.monotonic() - last_alive > self._options.shutdown_timeout:
                raise ModelExecutorError("The server stops, because its engine has died. The log has the cause.")
            self._thread.join(0.2)  # A signal that lands on another thread would not end a longer wait.

    def _stop(self, seconds: float, cause: str | None = None) -> None:
        loop = self._loop.result()
        with suppress(RuntimeError):  # The loop may have ended.
            if cause is not None:  # On the loop, since a signal may have interrupted another line of the log.
                loop.call_soon_threadsafe(logger.info, "%s: shutting down within %g s.", cause, seconds)
            self._uvicorn.should_exit = True
            loop.call_soon_threadsafe(loop.call_later, seconds, self._hang_up)

    def _hang_up(self) -> None:
        """Each call then ends as if its client had left. uvicorn's own forced exit logs a traceback for each."""
        for listener in getattr(self._uvicorn, "servers", ()):  # uvicorn may not have closed them yet.
            listener.close()
        if calls := len(self._uvicorn.server_state.tasks):
            logger.warning("Stopping now, which cuts off %d of the calls. See shutdown_timeout.", calls)
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.abort()

    def close(self) -> None:
        self._stop(self._options.shutdown_timeout)
        self._thread.join()
        self._socket.close()
        service = self._gate.service
        self._gate.service = None
        if service is not None:
            service.close()
            gc.unfreeze()
            logger.info("The server has stopped.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listen(options: ServerOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"Cannot listen on {options.host}, port {options.port}: {error}. Choose another host or port."
        ) from None
    # Connections inherit this. Without it, a token's chunk waits for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops the connection, and with it the call.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(SEND_TIMEOUT * 1000))
    return listener
