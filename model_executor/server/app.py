"""The routes and their errors. It needs no model, so that it can answer while one loads."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from model_executor import __version__
from model_executor.core.errors import RequestError
from model_executor.core.strict_json import Json, to_json
from model_executor.core.values import brief
from model_executor.server import reference
from model_executor.server.access import Keys, error_response
from model_executor.server.call_log import call_counter
from model_executor.server.calls import Call
from model_executor.server.protocol import ApiError, api_error
from model_executor.server.routes import POSTS
from model_executor.server.tokenizing import describe_tokenizer

if TYPE_CHECKING:
    from model_executor.server.service import Service


class Gate:
    """What stands between a client and the service."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.calls = call_counter()
        self.service: Service | None = None

    def loaded(self) -> Service:
        if self.service is None:
            raise ApiError(503, "The model is still loading.", "loading")
        return self.service

    def healthy(self) -> Service:
        service = self.loaded()
        if not service.stepper.alive:
            cause = service.model.client.failure or "See the server's log, and restart it."
            raise ApiError(503, f"The engine has died. {cause}", "engine_dead")
        return service


@dataclass
class _Post:
    """A bare endpoint: the service reads its body and writes its chunks."""

    gate: Gate
    call_type: type[Call]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        caller = self.gate.keys.caller(request.headers)
        await self.gate.healthy().handle(self.call_type, request, caller, send)


def make_app(gate: Gate) -> Starlette:
    async def health(_: Request) -> Response:
        """200 once the model has loaded, and for as long as the engine works."""
        gate.healthy()
        return _json({"status": "ok"})

    async def metrics(request: Request) -> Response:
        """Prometheus metrics."""
        # The experts that a prompt's tokens went to would confirm a guess at it.
        with_experts = gate.keys.is_only_caller(request.headers)
        text, media_type = await gate.loaded().scrape(request.headers.get("accept", ""), with_experts)
        return Response(text, media_type=media_type)

    async def version(request: Request) -> Response:
        """The version of model-executor."""
        gate.keys.caller(request.headers)
        return _json({"version": __version__})

    async def tokenizer_info(request: Request) -> Response:
        """The tokenizer's class and special tokens, and the chat template in use."""
        gate.keys.caller(request.headers)
        return _json(describe_tokenizer(gate.healthy().model))

    async def models(request: Request) -> Response:
        """A list that holds the served model and its adapters."""
        gate.keys.caller(request.headers)
        served = gate.healthy().model
        return _json({"object": "list", "data": list(map(served.card, [*served.names, *served.adapters()]))})

    async def model(request: Request) -> Response:
        """The served model or the adapter that has this name."""
        gate.keys.caller(request.headers)
        return _json(gate.healthy().model.card(request.path_params["name"]))

    gets = {
        "/v1/models": models,
        "/v1/models/{name:path}": model,
        "/health": health,
        "/metrics": metrics,
        "/version": version,
        "/tokenizer_info": tokenizer_info,
    }

    @cache
    def document() -> Json:
        return reference.openapi(POSTS, gets, keyless=("/health", "/metrics"))

    # Starlette runs these two on a thread, since they are no coroutines.
    def openapi(request: Request) -> Response:
        gate.keys.caller(request.headers)
        return _json(document())

    def docs(request: Request) -> Response:
        gate.keys.caller(request.headers)
        return HTMLResponse(reference.page(document()))

    routes = [Route(path, _Post(gate, call_type), methods=["POST"]) for path, call_type in POSTS.items()]
    routes += [Route(path, endpoint) for path, endpoint in gets.items()]
    routes += [Route("/openapi.json", openapi), Route("/docs", docs)]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((RequestError, HTTPException, Exception), _refuse))


def _json(content: Json) -> Response:
    return Response(to_json(content), media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {brief(request.scope['path'])}.")
    elif not isinstance(error, RequestError):
        error = ApiError(500, "The server failed. Its log has the cause.")
    return error_response(api_error(error), request.scope)
