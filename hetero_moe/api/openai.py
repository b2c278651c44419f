"""OpenAI's routes, and the shapes of their replies and errors."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from hetero_moe.api.generation import Job, Piece, ScoredToken, Service, whole
from hetero_moe.api.http import EventStream, WhileConnected, read_body
from hetero_moe.api.openai_requests import Chat, Completion, Generation
from hetero_moe.engine.client import EngineError
from hetero_moe.text.tokenizer import Tokenizer

Json = dict[str, Any]


def error_body(status: int, message: str) -> Json:
    type = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": type, "param": None, "code": None}}


def _token_text(tokenizer: Tokenizer, token: int) -> str:
    data = tokenizer.bytes_of(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _completion_logprobs(tokenizer: Tokenizer, tokens: list[ScoredToken]) -> Json:
    def top(token: ScoredToken) -> dict[str, float] | None:
        if token.logprobs is None:
            return None
        return {
            _token_text(tokenizer, id): value for id, value in [*token.logprobs.top, (token.id, token.logprobs.chosen)]
        }

    return {
        "tokens": [_token_text(tokenizer, token.id) for token in tokens],
        "token_logprobs": [token.logprobs and token.logprobs.chosen for token in tokens],
        "top_logprobs": [top(token) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }


def _chat_logprobs(tokenizer: Tokenizer, tokens: list[ScoredToken]) -> Json:
    def entry(id: int, logprob: float) -> Json:
        return {"token": _token_text(tokenizer, id), "logprob": logprob, "bytes": list(tokenizer.bytes_of(id))}

    return {
        "content": [
            {**entry(token.id, scores.chosen), "top_logprobs": [entry(*each) for each in scores.top]}
            for token in tokens
            if (scores := token.logprobs)
        ]
    }


def _reply(service: Service, body: Generation, job: Job, content: Callable[[Piece], Json]) -> Response:
    """Streamed or whole, from the same pieces. `content` gives the part of a choice that differs between the routes."""
    pieces, is_chat = service.start(job), isinstance(body, Chat)
    envelope = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": ("chat.completion.chunk" if body.stream else "chat.completion") if is_chat else "text_completion",
        "created": int(time.time()),
        "model": service.name,
    }
    layout = _chat_logprobs if is_chat else _completion_logprobs

    def choices(piece: Piece) -> list[Json]:
        logprobs = None if job.sampling.logprobs is None else layout(service.tokenizer, piece.tokens)
        return [{"index": 0, **content(piece), "logprobs": logprobs, "finish_reason": piece.finish}]

    def usage(last: Piece) -> Json:
        prompt = len(job.prompt)
        return {"prompt_tokens": prompt, "completion_tokens": last.generated, "total_tokens": prompt + last.generated}

    async def events() -> AsyncGenerator[object]:
        head = {**envelope, "usage": None} if body.stream_options.include_usage else envelope
        if is_chat:
            opening = {
                "index": 0,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            yield {**head, "choices": [opening]}
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    yield {**head, "choices": choices(piece)}
            if body.stream_options.include_usage:
                yield {**head, "choices": [], "usage": usage(piece)}
        except EngineError as error:
            yield error_body(500, str(error))
        yield "[DONE]"

    async def make() -> Response:
        if body.stream:
            return EventStream(events())
        piece = await whole(pieces)
        return JSONResponse({**envelope, "choices": choices(piece), "usage": usage(piece)})

    return WhileConnected(make)


def routes(service: Service) -> APIRouter:
    router, tokenizer = APIRouter(prefix="/v1"), service.tokenizer
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "hetero-moe",
        "max_model_len": service.limits.max_model_len,
    }

    @router.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> Response:
        return JSONResponse(card)  # there is one model, and it answers to any name

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, Completion)
        given = body.prompt
        prompt = await service.tokenize([given], lambda: tokenizer.encode(given)) if isinstance(given, str) else given
        sampling = body.sampling(tokenizer.stop_tokens, body.logprobs, body.echo and body.logprobs is not None)
        job = Job(
            prompt, sampling, body.stop, body.echo, tokenizer.lead if body.echo and isinstance(given, str) else b""
        )
        return _reply(service, body, job, lambda piece: {"text": piece.text})

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, Chat)
        messages = [message.for_template() for message in body.messages]
        prompt = await service.tokenize(
            (each.content for each in body.messages), lambda: tokenizer.encode_chat(messages)
        )
        sampling = body.sampling(tokenizer.stop_tokens, body.top_logprobs if body.logprobs else None)

        def content(piece: Piece) -> Json:
            if body.stream:
                return {"delta": {"content": piece.text}}
            return {"message": {"role": "assistant", "content": piece.text}}

        space = b" " if tokenizer.lead.endswith(b" ") else b""
        return _reply(service, body, Job(prompt, sampling, body.stop, lead=space), content)

    return router
