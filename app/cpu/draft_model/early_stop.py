"""End a draft model's draft once it is unlikely to be accepted, or a lookup can take over.

A GPU cannot do this: its passes are one CUDA graph, and reading their result would make the host
wait.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from ...speculation.lookup.messages import RequestArgs
from ...speculation.lookup.search import Search
from ..patches.sampled_drafts import draws_of
from ..policy.early_stop import EarlyStopRule

logger = logging.getLogger("vllm.draftgate")


class _StopDrafting(Exception):
    """Breaks out of vLLM's loop over the draft passes, which has no other way out."""


class EarlyStop:
    """The scheduler may be in another process, so this keeps its own search for each request."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        self._searches: dict[str, Search] = {}
        self._ending: set[str] = set()
        self.failure: str | None = None

    def begin(self, rule: EarlyStopRule, sampled: Any) -> bool:
        """Append the step's tokens to the searches. False if no request needs the drafter."""
        req_ids, known = self._runner.input_batch.req_ids, self._searches
        self._searches, self._ending = {}, set()
        # If vLLM passes the tokens as lists, it has already appended them to the requests' output.
        rows = sampled.tolist() if torch.is_tensor(sampled) else [[]] * len(req_ids)
        with self._guarded():
            for req_id, row in zip(req_ids, rows, strict=True):
                if req_id in rule.takeover_lengths:
                    self._extend_search(
                        req_id, known.get(req_id), [token for token in row if token >= 0]
                    )
        return not all(self._is_done(rule, [[]] * len(req_ids)))

    def draft(
        self, rule: EarlyStopRule, propose: Callable[[], Any]
    ) -> tuple[torch.Tensor, list[list[int]]]:
        """The drafts, and the bin of the drafter's probability for each of their tokens."""
        drafter, acceptance = self._runner.drafter, torch.tensor(rule.acceptance_by_bin)
        tokens: list[torch.Tensor] = []
        bins: list[torch.Tensor] = []

        def sample(hidden: torch.Tensor, _: object) -> tuple[torch.Tensor, None]:
            logits, draws = drafter.model.compute_logits(hidden), draws_of(drafter)
            token, logits = draws.next(logits) if draws else (logits.argmax(dim=-1), logits)
            probability = logits.softmax(dim=-1, dtype=torch.float32)[range(len(token)), token]
            tokens.append(token)
            bins.append(
                (probability.nan_to_num() * len(acceptance)).long().clamp(0, len(acceptance) - 1)
            )
            done = torch.tensor(self._is_done(rule, torch.stack(tokens, dim=1).tolist()))
            if (acceptance[torch.stack(bins)].prod(dim=0) * ~done).mean() < rule.min_survival:
                raise _StopDrafting
            return token, None

        drafter._sample_draft_tokens = sample
        try:
            propose()
        except _StopDrafting:
            pass
        finally:
            del drafter._sample_draft_tokens
        if not tokens:
            raise RuntimeError("vLLM's draft model no longer samples in `_sample_draft_tokens`.")
        return torch.stack(tokens, dim=1), torch.stack(bins, dim=1).tolist()

    def _extend_search(self, req_id: str, search: Search | None, sampled: Sequence[int]) -> None:
        request = self._runner.requests[req_id]
        params, prompt = request.sampling_params, request.prompt_token_ids
        search = search or Search(prompt, RequestArgs.of(params).prediction, None)
        seen = len(search.context.tokens) - len(prompt)
        search.extend([*request.output_token_ids[seen:], *sampled])
        self._searches[req_id] = search
        stopped = not (params.ignore_eos or params.all_stop_token_ids.isdisjoint(sampled))
        if stopped or len(search.context.tokens) + 1 >= len(prompt) + params.max_tokens:
            self._ending.add(req_id)

    def _is_done(self, rule: EarlyStopRule, drafts: Sequence[Sequence[int]]) -> list[bool]:
        """For each request, whether its answer ends, or the lookup can go on from its draft."""
        req_ids = self._runner.input_batch.req_ids
        done = [req_id in self._ending for req_id in req_ids]
        with self._guarded():
            for row, req_id in enumerate(req_ids):
                if (search := self._searches.get(req_id)) is not None:
                    match = search.after(drafts[row], 1)
                    done[row] |= match.length >= rule.takeover_lengths[req_id][match.text]
        return done

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.exception("The lookup failed, and is off until the gateway restarts.")
            self.failure, self._searches = type(error).__name__, {}
