"""vLLM's own handlers and middleware, put on our app."""

import argparse
import contextlib
import copy
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request
from vllm.entrypoints.anthropic import api_router as messages
from vllm.entrypoints.openai.chat_completion import api_router as chat
from vllm.entrypoints.openai.completion import api_router as completions
from vllm.entrypoints.openai.models import api_router as models
from vllm.entrypoints.openai.responses import api_router as responses
from vllm.entrypoints.serve.exception_handling.register import init_exception_handler
from vllm.entrypoints.serve.instrumentator import basic, offline_docs
from vllm.entrypoints.serve.lora import api_router as lora
from vllm.entrypoints.serve.middleware.register import init_entrypoints_middleware
from vllm.entrypoints.serve.profile import api_router as profile
from vllm.entrypoints.serve.tokenize import api_router as tokenize
from vllm.plugins.endpoint_plugins import interface as plugins

from ...errors import DraftgateError, RequestError, UsageError
from ...speculation.lookup.prediction import document_prediction
from ..lifecycle.startup_errors import cause_of
from ..patches.request_validation import shorten_validation

TASKS = ("generate",)


def attach_routes(app: FastAPI, args: argparse.Namespace) -> None:
    app.state.args = args
    for module in (completions, chat, responses, messages, models, tokenize):
        module.attach_router(app)
    app.get("/v1/models/{model:path}")(_retrieve_model)
    app.include_router(basic.router)
    for module in (lora, profile, offline_docs):  # Each adds routes only if it is enabled.
        module.attach_router(app)
    plugins.attach_endpoint_plugins(app, TASKS)
    init_exception_handler(app)
    # vLLM's catch-all handler would run outside all middleware. `ShapeErrors` replaces it.
    del app.exception_handlers[Exception]
    shorten_validation(app)
    document_prediction(app)

    # vLLM 0.32 to 0.36 check keys on only some routes. `CheckKeys` does it on all of them, so an
    # empty key turns vLLM's check off.
    keyless = copy.copy(args)
    keyless.api_key = [""]
    keyless.enable_request_id_headers = False  # `ObserveRequests` always sends the id.
    try:
        init_entrypoints_middleware(keyless, app, TASKS)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"--middleware cannot be loaded: {error}. "
            "Name an ASGI class or an async function as module.name."
        ) from error


@contextlib.asynccontextmanager
async def endpoint_plugins_running(app: FastAPI) -> AsyncIterator[None]:
    """From vLLM 0.36, an endpoint plug-in may have a `start` and a `stop`."""
    async with contextlib.AsyncExitStack() as stack:
        if hasattr(plugins, "start_endpoint_plugins"):
            stack.push_async_callback(plugins.stop_endpoint_plugins, app.state)
            try:
                await plugins.start_endpoint_plugins(app.state)
            except Exception as error:
                raise DraftgateError(
                    f"An endpoint plug-in did not start: {cause_of(error)} "
                    "Fix it, or leave it out of VLLM_PLUGINS."
                ) from error
        yield


async def _retrieve_model(model: str, request: Request) -> Any:
    """One entry of `/v1/models`."""
    for card in (await models.models(request).show_available_models()).data:
        if card.id == model:
            return card.model_dump()
    raise RequestError(404, "That model does not exist. GET /v1/models lists those here.", "model")
