"""What the request models share, and how a route that reads its own body is described in OpenAPI."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from recaption.server.errors import ErrorAnswer

_ERRORS = {
    400: "Malformed JSON, or a wrong parameter, which `param` names.",
    404: "No such model.",
    413: "Too many bytes or items.",
    429: "The queue is full. Wait for `Retry-After` seconds.",
    503: "The model is loading, the engine has failed, or the server is stopping.",
}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, hide_input_in_errors=True)


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": ErrorAnswer, "description": _ERRORS[status]} for status in statuses}


def describe_post(
    body: type[BaseModel], examples: dict[str, Any], answer: type[BaseModel], stream_type: str, *more: int
) -> dict[str, Any]:
    """Keywords for `router.post`. `body` must also be among the models that `app.py` adds to the document."""
    content = {
        "schema": {"$ref": f"#/components/schemas/{body.__name__}"},
        "examples": {name: {"value": value} for name, value in examples.items()},
    }
    success = {"model": answer, "content": {stream_type: {}}, "description": "With `stream`, sent in pieces."}
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": {"application/json": content}}},
        "responses": {200: success} | errors(400, 413, 429, 503, *more),
    }
