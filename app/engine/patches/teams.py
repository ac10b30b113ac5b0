"""Give each team its own part of vLLM's caches, and its own store of responses.

vLLM 0.32 to 0.36 have no notion of a caller, and so no hook for this. A prefix cache hit shows in
`cached_tokens` and in TTFT, so one team could test guesses at another's prompts. An image that is
cached under a `uuid`, and a stored response, can be read or replaced by anyone who sends its id.
"""

from __future__ import annotations

import contextvars
from collections import UserDict, defaultdict
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.utils.async_utils import make_async

from ...request_context import Team, current, current_team, team_of, within

if TYPE_CHECKING:
    from vllm import AsyncLLMEngine
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.inputs import MultiModalHashes
    from vllm.renderers import BaseRenderer
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.input_processor import InputProcessor

_Value = TypeVar("_Value")
_get_mm_hashes = ProcessorInputs.get_mm_hashes


def divide_caches(client: AsyncLLMEngine, share_cache: bool) -> None:
    _salt_requests(client.input_processor, share_cache)
    _rename_media(client.renderer, share_cache)


def _salt_requests(processor: InputProcessor, share_cache: bool) -> None:
    """Every request passes `assign_request_id` once, whatever its route and its kind of prompt."""
    assign_request_id = processor.assign_request_id

    def salt_and_assign(request: EngineCoreRequest) -> None:
        if (ctx := current.get()) is not None:
            team = None if share_cache else team_of(ctx)
            # vLLM does not carry the body's salt into every prompt that it makes from a request.
            salt = request.cache_salt or ctx.cache_salt or None
            if team is not None or salt != request.cache_salt:
                request.cache_salt = within(team, salt)
        assign_request_id(request)

    processor.assign_request_id = salt_and_assign


def _rename_media(renderer: BaseRenderer, share_cache: bool) -> None:
    """An item's hash is its key in the processor cache, the encoder cache and the prefix cache."""

    def get_mm_hashes(inputs: ProcessorInputs, *args: object, **kwargs: object) -> MultiModalHashes:
        hashes = _get_mm_hashes(inputs, *args, **kwargs)
        if (team := current_team()) is None:
            return hashes
        for modality, items in hashes.items():
            uuids = (inputs.mm_uuid_items or {}).get(modality)
            for n, item in enumerate(items):
                # A shared prefix cache needs equal hashes for equal content.
                if not share_cache or (uuids and uuids[n] is not None):
                    items[n] = within(team, item)
        return hashes

    run = make_async(contextvars.Context.run, executor=renderer._mm_executor)

    def process_in_context(*args: object, **kwargs: object) -> Any:
        """vLLM hashes media in a thread, which would not know the request."""
        return run(contextvars.copy_context(), renderer._process_multimodal, *args, **kwargs)

    ProcessorInputs.get_mm_hashes = get_mm_hashes
    renderer._process_multimodal_async = process_in_context


class PerTeam(UserDict[str, _Value]):
    """A dictionary that holds only the entries of the current request's team."""

    def __init__(self) -> None:
        self._teams: defaultdict[Team, dict[str, _Value]] = defaultdict(dict)

    @property
    def data(self) -> dict[str, _Value]:  # type: ignore[override]
        return self._teams[current_team()]


def divide_responses(handler: OpenAIServingResponses) -> None:
    for store in ("response_store", "msg_store", "event_store", "background_tasks"):
        setattr(handler, store, PerTeam())
    initialize = handler._initialize_tool_sessions

    async def initialize_tool_sessions(
        request: ResponsesRequest, *args: object, **kwargs: object
    ) -> None:
        """A response's id also names its session, such as a container, on a `--tool-server`."""
        if (team := current_team()) is not None:
            request = request.model_copy(update={"request_id": within(team, request.request_id)})
        await initialize(request, *args, **kwargs)

    handler._initialize_tool_sessions = initialize_tool_sessions
