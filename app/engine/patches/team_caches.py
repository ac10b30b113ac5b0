"""Give each team its own part of the prefix cache and of the multimodal caches.

A hit shows in `cached_tokens` and in the time to the first token, so with one cache a team could
test guesses at another's prompts. An image that is cached under a caller's `uuid` could even be
read, or replaced, by anyone who sends that `uuid`.
"""

import contextvars
from typing import Any

from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.utils.async_utils import make_async

from ... import request_context
from ..frontend.teams import current_team, team_of, within

_get_mm_hashes = ProcessorInputs.get_mm_hashes


def divide_caches(client: Any, share_cache: bool) -> None:
    _salt_requests(client.input_processor, share_cache)
    _rename_media(client.renderer, share_cache)


def _salt_requests(processor: Any, share_cache: bool) -> None:
    """Every request passes `assign_request_id` once, whatever its route and its kind of prompt."""
    assign_request_id = processor.assign_request_id

    def salt_and_assign(request: Any) -> None:
        if (ctx := request_context.current.get()) is not None:
            team = None if share_cache else team_of(ctx)
            # vLLM does not carry the body's salt into every prompt that it makes from a request.
            salt = request.cache_salt or ctx.cache_salt or None
            if team is not None or salt != request.cache_salt:
                request.cache_salt = within(team, salt)
        assign_request_id(request)

    processor.assign_request_id = salt_and_assign


def _rename_media(renderer: Any, share_cache: bool) -> None:
    """An item's hash is its key in the processor's cache, the encoder's and the prefix cache."""

    def get_mm_hashes(inputs: Any, *args: Any, **kwargs: Any) -> Any:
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

    def process_in_context(*args: Any, **kwargs: Any) -> Any:
        """vLLM hashes media in a thread, which would not know the request."""
        return run(contextvars.copy_context(), renderer._process_multimodal, *args, **kwargs)

    ProcessorInputs.get_mm_hashes = get_mm_hashes
    renderer._process_multimodal_async = process_in_context
