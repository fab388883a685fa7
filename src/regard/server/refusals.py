"""Errors, in the shape that OpenAI's clients expect."""

import logging
import traceback
from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

from regard.errors import RegardError

_TYPES = {HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error"}
_RETRY = {"Retry-After": "1"}
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
    HTTPStatus.TOO_MANY_REQUESTS: _RETRY,
    HTTPStatus.SERVICE_UNAVAILABLE: _RETRY,
}


class Refusal(RegardError):
    def __init__(
        self,
        message: str,
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        code: str | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: Exception) -> Refusal:
        """What a client is told of any error. A fault is logged without its message, which could quote a prompt."""
        if isinstance(error, RegardError):
            return error if isinstance(error, Refusal) else cls(str(error))
        frames = "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger("regard.server").error("A request failed with %s:\n%s", type(error).__name__, frames)
        return cls("The server failed on this request. Its log says where.", HTTPStatus.INTERNAL_SERVER_ERROR)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))
