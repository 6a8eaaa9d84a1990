"""Who may call: the API keys, and the web pages that a browser sends calls for."""

import hmac
import ipaddress
from collections.abc import Sequence
from hashlib import sha256

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from model_executor.core.strict_json import to_json
from model_executor.core.values import brief
from model_executor.server.call_log import note_error
from model_executor.server.options import ServerOptions, host_name
from model_executor.server.protocol import ApiError, is_anthropics

_LOOPBACK_ORIGIN = r"[a-z][a-z0-9+.-]*://(([a-z0-9-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Keys:
    def __init__(self, keys: Sequence[str] | None) -> None:
        # Digests have one length, so the time of a comparison does not even show a key's.
        self._digests = {sha256(key.encode()).digest() for key in keys or ()}

    def caller(self, headers: Headers) -> bytes:
        """What tells this caller from those with other keys. Without keys, all are one caller."""
        if (caller := self._find(headers)) is None:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
            raise ApiError(401, message, "invalid_api_key")
        return caller

    def is_only_caller(self, headers: Headers) -> bool:
        return len(self._digests) <= 1 and self._find(headers) is not None

    def _find(self, headers: Headers) -> bytes | None:
        if not self._digests:
            return b""
        scheme, _, key = headers.get("authorization", "").encode("latin-1").partition(b" ")
        bearer = key if scheme.lower() == b"bearer" else b""
        for given in (bearer, headers.get("x-api-key", "").encode("latin-1")):  # A gateway may add its own.
            digest = sha256(given.strip()).digest()
            if any(hmac.compare_digest(digest, each) for each in self._digests):
                return digest
        return None


class BrowserGuard:
    """Any page that the user opens can send calls to the user's own machine. Without a key, two headers tell.

    `Origin` names the page. A page whose own name has been pointed at this machine shows in `Host`.
    """

    def __init__(self, app: ASGIApp, options: ServerOptions, loopback: bool) -> None:
        self._keyless = options.api_key is None
        # On a network, clients know a server by names that it cannot guess.
        self._checks_host = bool(options.allow_host) or (self._keyless and loopback)
        self._hosts = {*_LOCAL_NAMES, options.host.lower(), *options.allow_host}
        self._cors = CORSMiddleware(
            app,
            allow_origins=options.allow_origin,
            allow_origin_regex=_LOOPBACK_ORIGIN,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("retry-after", "x-request-id"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = None if scope["path"] == "/health" else self._objection(Headers(scope=scope), scope["method"])
        app = self._cors if error is None else error_response(error, scope)
        await app(scope, receive, send)

    def _objection(self, headers: Headers, method: str) -> ApiError | None:
        host, origin = headers.get("host"), headers.get("origin")
        if self._checks_host and host is not None and "*" not in self._hosts and not self._is_ours(host):
            message = f"The host {brief(host)} is not allowed. Start the server with --allow-host and that name."
            return ApiError(403, message, "host_not_allowed")
        # A page cannot send a key without a preflight. A call that has one may come through a proxy with its own CORS.
        if origin is None or not (self._keyless or method == "OPTIONS") or self._cors.is_allowed_origin(origin):
            return None
        if host is not None and origin.partition("://")[2] == host and self._is_ours(host):  # the server's own page
            return None
        message = f"The origin {brief(origin)} is not allowed. Start the server with --allow-origin and that origin."
        return ApiError(403, message, "origin_not_allowed")

    def _is_ours(self, host: str) -> bool:
        """Whether nobody else can point this name at the server."""
        name = host_name(host)
        return name is not None and (name in self._hosts or name.endswith(".localhost") or _is_address(name))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def error_response(error: ApiError, scope: Scope) -> Response:
    note_error(scope, error)
    body = error.anthropic_body() if is_anthropics(scope["path"]) else error.body()
    return Response(to_json(body), error.status, _HEADERS.get(error.status), "application/json")
