"""The routes, the API key and error responses. It needs no model, so that it can answer while one loads."""

from __future__ import annotations

import hmac
from hashlib import sha256
from typing import TYPE_CHECKING

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from model_executor.server.protocol import ApiError, Json, to_json
from model_executor.types.errors import RequestError
from model_executor.types.values import brief

if TYPE_CHECKING:
    from model_executor.server.service import Service

_POSTS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank", "/tokenize")
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Gate:
    """What stands between a client and the service."""

    def __init__(self, api_key: str | None) -> None:
        self.service: Service | None = None
        # Digests have one length, so the time of a comparison does not even show the key's.
        self._digest = None if api_key is None else sha256(api_key.encode()).digest()

    def loaded(self) -> Service:
        if self.service is None:
            raise ApiError(503, "The model is still loading.", "loading")
        return self.service

    def healthy(self) -> Service:
        if not (service := self.loaded()).stepper.alive:
            cause = service.stepper.failure or "See the server's log, and restart it."
            raise ApiError(503, f"The engine has died. {cause}", "engine_dead")
        return service

    def enter(self, request: Request) -> Service:
        if self._digest is not None:
            scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
            if not hmac.compare_digest(sha256(key.strip()).digest(), self._digest) or scheme.lower() != b"bearer":
                message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                raise ApiError(401, message, "invalid_api_key")
        return self.healthy()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The bare endpoint of every POST: it reads its own body and writes its own chunks."""
        request = Request(scope, receive)
        await self.enter(request).handle(request, send)


def make_app(gate: Gate) -> Starlette:
    async def health(_: Request) -> Response:
        gate.healthy()
        return _json({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(await gate.loaded().scrape(), media_type=CONTENT_TYPE_LATEST)

    async def models(request: Request) -> Response:
        card = gate.enter(request).model.card(name := request.path_params.get("name"))
        return _json({"object": "list", "data": [card]} if name is None else card)

    gets = {"/health": health, "/metrics": metrics, "/v1/models": models, "/v1/models/{name:path}": models}
    routes = [*(Route(path, gate, methods=["POST"]) for path in _POSTS), *map(Route, gets, gets.values())]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((RequestError, HTTPException, Exception), _refuse))


def _json(content: Json) -> Response:
    return Response(to_json(content), media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {brief(request.scope['path'])}.")
    elif not isinstance(error, RequestError):
        error = ApiError(500, "The server failed. Its log has the cause.")
    elif not isinstance(error, ApiError):
        error = ApiError(400, str(error))
    return Response(to_json(error.body()), error.status, _HEADERS.get(error.status), "application/json")
