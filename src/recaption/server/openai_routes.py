"""/v1/models, /v1/completions and /v1/chat/completions."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from recaption.server.jobs import SampleJob
from recaption.server.openai_answer import EVENTS, Answer
from recaption.server.openai_choices import ChatChoices, CompletionChoices
from recaption.server.openai_jobs import chat_job, check_chat, check_model, completion_job, prepare_pictures
from recaption.server.openai_schemas import ChatCompletionRequest, CompletionRequest
from recaption.server.reply import json_response, while_connected
from recaption.server.schemas import Usage, describe_post, errors
from recaption.server.service import Service

_QUESTION = [{"role": "user", "content": "Describe a lighthouse in one sentence."}]
_CHAT_EXAMPLES = {
    "A question": {"messages": _QUESTION, "max_completion_tokens": 40, "temperature": 0},
    "Two samples, streamed": {"messages": _QUESTION, "max_tokens": 40, "n": 2, "seed": 1, "stream": True},
}
_COMPLETION_EXAMPLES = {
    "Continue a text": {"prompt": "A photo of", "max_tokens": 16, "stop": "."},
    "Score a text": {"prompt": "A photo of a cat.", "max_tokens": 0, "echo": True, "logprobs": 0},
}


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    precision: str
    kernels: str
    max_model_len: int
    takes_images: bool


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]


class CompletionAnswer(BaseModel):
    id: str
    object: Literal["text_completion", "chat.completion"]
    created: int
    model: str
    choices: list[dict[str, Any]] = Field(
        description="As in OpenAI's API, ordered by prompt, then by sample."
    )
    usage: Usage


def openai_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.get("/v1/models", responses={200: {"model": ModelList}} | errors(503))
    async def list_models() -> Response:
        """List the one model, with the precision and kernels that it runs on."""
        return json_response({"object": "list", "data": [_card(service)]})

    @router.get("/v1/models/{model:path}", responses={200: {"model": ModelCard}} | errors(404, 503))
    async def get_model(model: str) -> Response:
        check_model(service, model)
        return json_response(_card(service))

    @router.post(
        "/v1/completions",
        **describe_post(CompletionRequest, _COMPLETION_EXAMPLES, CompletionAnswer, EVENTS, 404),
    )
    async def complete(request: Request) -> Response:
        """Continue one or more prompts, with no chat template."""

        def prepare(body: CompletionRequest) -> tuple[Answer, int]:
            token_bytes = service.dispatcher.ready_model().engine.token_bytes
            choices = CompletionChoices(completion_job(service, body), token_bytes, body)
            return Answer(service, body, choices, request.state.ticket), choices.job.size

        answer, items = await service.read(request, CompletionRequest, prepare)
        request.state.ticket.take(items=items)
        return answer.reply()

    @router.post(
        "/v1/chat/completions",
        **describe_post(ChatCompletionRequest, _CHAT_EXAMPLES, CompletionAnswer, EVENTS, 404),
    )
    async def chat(request: Request) -> Response:
        """Answer a chat, through the model's own template. A vision model also takes pictures."""
        ticket = request.state.ticket

        def prepare(body: ChatCompletionRequest) -> tuple[ChatCompletionRequest, SampleJob | dict[str, str]]:
            return body, check_chat(service, body) or chat_job(service, body)

        body, job = await service.read(request, ChatCompletionRequest, prepare)
        ticket.take(items=body.n or 1)
        if not isinstance(job, SampleJob):
            media = await while_connected(prepare_pictures(service, job, ticket), request.receive)
            job = await service.off_loop(request.state.is_large, lambda: chat_job(service, body, media))
        choices = ChatChoices(job, service.dispatcher.ready_model().engine.token_bytes)
        return Answer(service, body, choices, ticket).reply()

    return router


def _card(service: Service) -> dict[str, Any]:
    config = service.dispatcher.ready_model().engine.model_config
    return {
        "id": service.settings.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "recaption",
        "precision": config.precision,
        "kernels": config.kernels,
        "max_model_len": config.max_model_len,
        "takes_images": config.takes_media,
    }
