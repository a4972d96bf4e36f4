"""Every refusal, on every route, in OpenAI's shape."""

import logging
import traceback
from typing import Any

from pydantic import BaseModel, Field

RETRY_AFTER = {"Retry-After": "1"}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def content(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None = Field(description="The field at fault.")
    code: str = Field(description="A fixed word, for programs.")


class ErrorAnswer(BaseModel):
    error: ErrorDetail


def invalid(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, f"{param}: {problem}", param)


def log_fault(what: str, error: BaseException) -> None:
    """With the traceback, but without a message that might quote a caption."""
    from_runtime = type(error) is RuntimeError or isinstance(error, MemoryError | OSError)
    cause = type(error).__name__ + (f": {error}" if from_runtime else "")
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logging.getLogger("recaption").error("%s: %s\n%s", what, cause, frames)
