"""Errors in the shape that OpenAI's clients read."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from runkit.errors import UserError


class ApiError(UserError):
    """A refusal, with its HTTP status, and the parameter and code that a client may act on."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UserError):
        return ApiError(str(error))
    if isinstance(error, HTTPException):
        paths = "POST /v1/chat/completions, POST /v1/completions or GET /v1/models"
        return ApiError(f"{error.detail}; use {paths}", error.status_code)
    return ApiError("the server failed on this request; see its log", 500)


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


async def error_response(_: Request, error: Exception) -> JSONResponse:
    refusal = as_api_error(error)
    headers = {"Retry-After": "1"} if refusal.status == 429 else None
    return JSONResponse(error_body(refusal), refusal.status, headers)
