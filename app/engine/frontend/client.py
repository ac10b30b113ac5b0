"""vLLM's engine client, which also tells each HTTP request what became of its prompts."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from vllm import AsyncLLMEngine

from ... import request_context
from ...speculation.lookup.request_args import Capture, with_request_args
from ...speculation.sampled.requests import with_seed
from ...speculation.settings import LookupSettings, SampledDraftSettings
from ...swap.prefix_cache import StalePrefixes
from ...utils.text import printable
from ..patches.request_checks import refuse_what_would_fail
from .request_errors import explain, rejected


class Client(AsyncLLMEngine):  # type: ignore[misc]
    refusal: Exception | None = None
    stale_prefixes: StalePrefixes
    # Given a request and its prompt's length, it says whether `--learn` captures it.
    choose_capture: Callable[[request_context.RequestContext, int], Capture | None] | None = None

    @cached_property
    def _lookup(self) -> LookupSettings | None:
        return LookupSettings.of(self.vllm_config)

    @cached_property
    def _drafts_by_suffix(self) -> bool:
        return getattr(self.vllm_config.speculative_config, "method", None) == "suffix"

    @cached_property
    def _samples_drafts(self) -> bool:
        return SampledDraftSettings.of(self.vllm_config) is not None

    async def add_request(self, request_id: str, prompt: Any, params: Any, **options: Any) -> Any:
        ctx = request_context.current.get()
        try:
            if self.refusal is not None:
                raise self.refusal
            refuse_what_would_fail(params)
            adapter = options.get("lora_request")
            capture = self._capture(ctx, prompt, params)
            params = with_request_args(
                params, prompt, adapter, ctx, self._lookup, self._drafts_by_suffix, capture
            )
            if self._samples_drafts:
                params = with_seed(params)
            if ctx is not None:
                self._apply_context(ctx, options)
            # The id is in the engine's log, and the client chooses part of it.
            queue = await super().add_request(
                printable(request_id[:512]), prompt, params, **options
            )
        except Exception as error:
            failure = rejected(error)
            if ctx is not None:
                ctx.error = explain(failure)
            raise failure from (error.__cause__ if failure is error else error)
        if ctx is not None:
            ctx.prompts_left -= 1
            if ctx.prompts_left == 0 and ctx.on_admitted is not None:
                try:
                    await ctx.on_admitted()
                except BaseException:  # `generate` can abort only what we have returned to it.
                    await self.abort(queue.request_id, internal=True)
                    raise
        return queue

    def _capture(
        self, ctx: request_context.RequestContext | None, prompt: Any, params: Any
    ) -> Capture | None:
        """Only a prompt of plain tokens will do. Beam search asks for one token at a time."""
        is_plain = isinstance(prompt, dict) and prompt.get("type") == "token"
        if ctx is None or not is_plain or params.max_tokens == 1:
            return None
        tokens = prompt["prompt_token_ids"]
        capture = self.choose_capture(ctx, len(tokens)) if self.choose_capture else None
        if self.stale_prefixes.should_recompute(request_context.team_of(ctx), tokens):
            return Capture(capture.team if capture else 0, recomputes_prompt=True)
        return capture

    def _apply_context(self, ctx: request_context.RequestContext, options: dict[str, Any]) -> None:
        """Here, because a priority can come from a body or a header, and some routes have none."""
        if (adapter := options.get("lora_request")) is not None:
            ctx.adapter = adapter.lora_name
        best = ctx.key_priority
        if best is not None and self.vllm_config.scheduler_config.policy == "priority":
            # Lower is better. vLLM gives 0 to a request that asks for no priority.
            ctx.priority = options["priority"] = max(best, options.get("priority") or best)

    async def _add_request(self, request: Any, *args: Any, **kwargs: Any) -> None:
        """vLLM 0.32 to 0.36 count a request as running for ever if it cannot be sent."""
        try:
            await super()._add_request(request, *args, **kwargs)
        except BaseException:
            self.output_processor.abort_requests([request.request_id], internal=True)
            raise

    def refuse_all(self, error: Exception) -> None:
        """Fail the running requests, and those that are still being tokenized."""
        self.refusal = error
        self.output_processor.propagate_error(error)
