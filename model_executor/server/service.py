"""Takes a call from its body to its last byte: the queue's limit, worker threads, streaming and disconnects."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile

from prometheus_client import Counter
from starlette.requests import ClientDisconnect, Request
from starlette.types import Scope, Send

from model_executor.api.client import Client
from model_executor.api.job import Job, News, TooMuchOutput
from model_executor.api.stepper import Stepper
from model_executor.core.errors import RequestError, UnavailableError
from model_executor.core.host_memory import free_host_bytes
from model_executor.core.results import Piece
from model_executor.server.call_log import note_error
from model_executor.server.calls import Call, ServedModel, StreamingCall
from model_executor.server.load import Load, Share
from model_executor.server.metrics import Metrics
from model_executor.server.options import ServerOptions
from model_executor.server.protocol import ApiError, api_error
from model_executor.server.writing import Writer

WORKERS = 8  # Each may hold a decoded image.
BODY_TIMEOUT = 120  # seconds
MIN_QUEUE_BYTES = 2**30  # unless max_queue_mb says less
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class Service:
    def __init__(self, client: Client, options: ServerOptions, calls: Counter) -> None:
        self._options = options
        self.load = Load(client.settings.max_num_seqs + options.max_queue, _queue_bytes(options))
        self.model = ServedModel(client, options, self.load)
        self._metrics = Metrics(client, self.model.name, calls)
        self.stepper = Stepper(client, self._metrics)
        self._writer = Writer(lambda: self.stepper.busy)
        self._workers = ThreadPoolExecutor(WORKERS, "model-executor-worker")
        self._scraper = ThreadPoolExecutor(1, "model-executor-metrics")  # A busy server must still be observable.

    def close(self) -> None:
        self.stepper.stop()
        for pool in (self._workers, self._scraper):
            pool.shutdown(wait=False, cancel_futures=True)

    async def scrape(self, accept: str, with_experts: bool) -> tuple[bytes, str]:
        return await asyncio.wrap_future(self._scraper.submit(self._metrics.scrape, accept, with_experts))

    async def handle(self, call_type: type[Call], request: Request, caller: bytes, send: Send) -> None:
        with Share(self.load) as share, suppress(ClientDisconnect):
            body = await self._read_body(request, share)
            answer = asyncio.create_task(self._answer(call_type, body, caller, share, request.scope, send))
            # Once the body is read, all that can still arrive is the news that the client has left.
            left = asyncio.ensure_future(request.receive())
            try:
                await asyncio.wait((answer, left), return_when=asyncio.FIRST_COMPLETED)
                if answer.done():
                    answer.result()
            finally:
                answer.cancel()
                left.cancel()

    async def _read_body(self, request: Request, share: Share) -> bytearray:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                async for part in request.stream():
                    body += part
                    self._check_size(len(body))
                    share.take(size=len(part))
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {BODY_TIMEOUT} seconds.") from None
        return body

    def _check_size(self, size: int) -> None:
        if size > self._options.max_body_bytes:
            raise ApiError(413, f"The body is larger than the server's max_body_mb of {self._options.max_body_mb:g}.")

    async def _answer(
        self, call_type: type[Call], body: bytearray, caller: bytes, share: Share, scope: Scope, send: Send
    ) -> None:
        arrived = time.monotonic()
        self.model.client.training.require_available()  # before a stream sends its status
        call = await asyncio.wrap_future(self._workers.submit(self._admit, call_type, body, caller))
        share.take(sequences=max(len(call.feeds) - 1, 0), size=call.size)
        if isinstance(call, StreamingCall) and call.stream:
            with self.stepper.submit(call.feeds, stream=True, arrived=arrived) as job:
                await self._stream(call, job, scope, send)
        else:
            with self.stepper.submit(call.feeds, max_tokens=call.max_tokens, arrived=arrived) as job:
                await self._whole(call, job, share, send)

    def _admit(self, call_type: type[Call], body: bytearray, caller: bytes) -> Call:
        try:
            return call_type(self.model, call_type.body_type.parse(body), caller)
        except RecursionError:
            raise RequestError("The body is nested too deeply.") from None
        finally:
            body.clear()  # A call may wait in the queue for minutes.

    async def _whole(self, call: Call, job: Job, share: Share, send: Send) -> None:
        pieces: dict[int, Piece] = {}
        async for news in _good_news(job):
            pieces.update(news)
            share.add(size=sum(len(piece.token_ids) for _, piece in news) * call.token_bytes)
        await self._writer.answer(send, call.whole([pieces[index] for index in sorted(pieces)]))

    async def _stream(self, call: StreamingCall, job: Job, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for news in _good_news(job):
                await self._writer.events(send, call.events(news))
            text = call.last_events(None)
        except ApiError as error:  # The status has gone out already.
            note_error(scope, error)
            text = call.last_events(error)
        await send({"type": "http.response.body", "body": text.encode()})


async def _good_news(job: Job) -> AsyncIterator[News]:
    """A call fails as a whole, with its first request that does. The error follows the pieces before it."""
    try:
        async for news in job:
            good = list(takewhile(lambda entry: entry[1].finish_reason not in ("error", "abort"), news))
            if good:
                yield good
            if len(good) < len(news):
                index, piece = news[len(good)]
                message = piece.error or "The request was aborted, because the runner was closed."
                raise ApiError(400 if job.feeds[index].refused else 500, message)
    except ApiError:
        raise
    except UnavailableError as error:
        raise api_error(error) from None
    except TooMuchOutput:
        message = "The answer has outgrown the server's max_queue_mb. Stream it, or ask for fewer logprobs."
        raise ApiError(400, message) from None
    except Exception as error:
        raise ApiError(500, f"The engine failed: {type(error).__name__}: {error}") from None


def _queue_bytes(options: ServerOptions) -> int:
    if options.max_queue_mb is not None:
        return int(options.max_queue_mb * 2**20)
    return max(free_host_bytes() // 2, MIN_QUEUE_BYTES)
