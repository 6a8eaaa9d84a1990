"""A line in the log and a count for each call. Of what the caller wrote, both hold only its request id."""

import logging
import re
import secrets
import time
from collections.abc import Sequence
from http import HTTPMethod

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from model_executor.server.protocol import ApiError

logger = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[A-Za-z0-9-]{1,128}")
_ERROR = "model_executor.error"
_CLIENT_LEFT = 499  # nginx's number for it
_USUAL_STATUSES = (200, 400, 401, 429, 500, 503)
_POLLED = ("/health", "/metrics")


def call_counter() -> Counter:
    return Counter("model_executor_http_requests", "Calls that ended.", ["route", "status"], registry=None)


def note_error(scope: Scope, error: ApiError) -> None:
    """The call counts under this error's status, even if its stream began with 200."""
    scope[_ERROR] = error


class CallLog:
    def __init__(self, app: ASGIApp, routes: Sequence[object], counter: Counter) -> None:
        self._app = app
        self._routes = [route for route in routes if isinstance(route, Route)]
        self._counter = counter
        for route in self._routes:
            for status in _USUAL_STATUSES:
                counter.labels(route.path_format, status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
        began = time.monotonic()
        status = _CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._record(scope, status, request_id, time.monotonic() - began)

    def _record(self, scope: Scope, status: int, request_id: str, seconds: float) -> None:
        error: ApiError | None = scope.get(_ERROR)
        status = status if error is None else error.status
        route = next((each.path_format for each in self._routes if each.path_regex.match(scope["path"])), "unknown")
        self._counter.labels(route, status).inc()
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "UNKNOWN"
        client = (scope.get("client") or ["unknown"])[0]
        line = f"{method} {route} {status} {seconds:.3f}s client={client} id={request_id}"
        if error is not None and status >= 500 and error.code != "loading":
            logger.error("%s: %s", line, error)  # Any other error's message may quote the caller.
        else:
            logger.log(logging.DEBUG if route in _POLLED else logging.INFO, "%s", line)
