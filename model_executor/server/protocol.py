"""An error, in OpenAI's shape and in Anthropic's."""

from model_executor.core.errors import FieldError, RequestError, TooLongError, UnavailableError
from model_executor.core.strict_json import Json

_MAX_MESSAGE = 2000  # characters: a message may quote a client's text
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(RequestError):
    """An error with a status or a field of its own. Any other `RequestError` is a plain 400."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def body(self) -> Json:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self)[:_MAX_MESSAGE], "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> Json:
        # It has no code for this. Agents know by these words that they must shorten their history.
        start = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error: Json = {"type": kind, "message": start + str(self)[:_MAX_MESSAGE]}
        if self.param == "thread":  # By this, Anthropic's clients know to send the whole conversation instead.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}


def is_anthropics(path: str) -> bool:
    return path.startswith("/v1/messages")


def api_error(error: RequestError) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UnavailableError):
        return ApiError(503, str(error), "unavailable")
    too_long = isinstance(error, TooLongError) or isinstance(error.__cause__, TooLongError)
    field = error.field if isinstance(error, FieldError) else None
    return ApiError(400, str(error), "context_length_exceeded" if too_long else None, field)


def field_error(name: str, problem: str) -> ApiError:
    return ApiError(400, f"{name} {problem}", param=name)
