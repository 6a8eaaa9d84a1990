"""The lines of OpenAI's batch files. Each holds a call to the server, whose code answers it here without HTTP."""

import json
import secrets
import sys
from typing import Any

from model_executor.api.client import Client
from model_executor.api.work import Work
from model_executor.cli.results_file import Record
from model_executor.core.errors import RequestError, suggest
from model_executor.core.values import brief
from model_executor.server.calls import Call, ServedModel, StreamingCall
from model_executor.server.load import Load
from model_executor.server.options import ServerOptions
from model_executor.server.protocol import ApiError, api_error, field_error
from model_executor.server.routes import POSTS
from model_executor.server.writing import json_parts


def work_of(client: Client, line: dict[str, Any]) -> Work[Record]:
    url, body = line["url"], line["body"]
    if str(line.get("method", "POST")).strip().upper() != "POST":
        raise RequestError(f'"method" is {brief(line["method"])}, but must be "POST".')
    if not isinstance(url, str) or url not in POSTS:
        raise RequestError(f"the url {brief(url)} is unknown. {suggest(url, POSTS)}")
    if isinstance(body, dict):
        body = body | {"model": _model_of(client, body)}
    model = ServedModel(client, ServerOptions(), Load(sys.maxsize, sys.maxsize))
    call = POSTS[url](model, POSTS[url].body_type.parse(bytearray(json.dumps(body), "ascii")), b"")
    if isinstance(call, StreamingCall) and call.stream:
        raise field_error("stream", "is not supported in a batch. Leave it out.")
    return Work(call.feeds, lambda: _answer(call))


def _model_of(client: Client, body: dict[str, Any]) -> Any:
    """Unless there are adapters to choose from, the file was written for some other provider's model."""
    named = body.get("model") if client.adapters else None
    return client.settings.sampling.adapter if named is None else named


def failure(error: RequestError) -> Record:
    refusal = api_error(error)
    return _result(refusal.status, refusal.body()) | {"error": {"code": refusal.code, "message": str(refusal)}}


def _answer(call: Call) -> Record:
    for feed in call.feeds:
        if feed.request.error is not None:
            return failure(ApiError(400 if feed.refused else 500, feed.request.error))
    pieces = [piece for feed in call.feeds if (piece := feed.take()) is not None]
    return _result(200, json.loads("".join(json_parts(call.whole(pieces))))) | {"error": None}


def _result(status: int, body: object) -> Record:
    request_id = secrets.token_hex(16)
    return {
        "id": f"batch_req_{request_id}",
        "response": {"status_code": status, "request_id": request_id, "body": body},
    }
