"""End a draft model's draft once it is unlikely to be accepted, or a lookup can take over.

For the V1 runner on a CPU. On a GPU the passes are one graph, and a look at their outcome would
make the host wait.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...control.lookup.planner import Stop
from ...control.lookup.search import Search
from ..messages import wire

logger = logging.getLogger("vllm.draftgate")


class _Enough(Exception):
    """vLLM's loop over the passes has no other way out."""


class EarlyStop:
    """The scheduler may be in another process, so this follows the requests' text itself."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._searches: dict[str, Search] = {}
        self._ending: set[str] = set()
        self.failure: str | None = None

    def begin(self, stop: Stop, sampled: Any) -> bool:
        """Take in the step's tokens. False if no request has a use for the drafter."""
        names, known = self._runner.input_batch.req_ids, self._searches
        self._searches, self._ending = {}, set()
        # As lists, they are in the requests' output already.
        rows = sampled.tolist() if torch.is_tensor(sampled) else [[]] * len(names)
        with self._guarded():
            for name, row in zip(names, rows, strict=True):
                if name in stop.takeovers:
                    self._follow(name, known.get(name), [token for token in row if token >= 0])
        return not all(self._needless(stop, [[]] * len(names)))

    def draft(self, stop: Stop, propose: Callable[[], Any]) -> tuple[torch.Tensor, list[list[int]]]:
        """The drafts, and the drafter's probability for each of their tokens, in tenths."""
        drafter, chances = self._runner.drafter, torch.tensor(stop.chances)
        tokens: list[torch.Tensor] = []
        tenths: list[torch.Tensor] = []

        def sample(hidden: torch.Tensor) -> torch.Tensor:
            logits = drafter.model.compute_logits(hidden)
            probability, token = logits.softmax(dim=-1, dtype=torch.float32).max(dim=-1)
            tokens.append(token)
            tenths.append(
                (probability.nan_to_num() * len(chances)).long().clamp(0, len(chances) - 1)
            )
            needless = torch.tensor(self._needless(stop, torch.stack(tokens, dim=1).tolist()))
            if (chances[torch.stack(tenths)].prod(dim=0) * ~needless).mean() < stop.least:
                raise _Enough
            return token

        drafter._greedy_sample = sample
        try:
            propose()
        except _Enough:
            pass
        finally:
            del drafter._greedy_sample
        if not tokens:
            raise RuntimeError("vLLM's draft model no longer samples in `_greedy_sample`.")
        return torch.stack(tokens, dim=1), torch.stack(tenths, dim=1).tolist()

    def _follow(self, name: str, search: Search | None, sampled: Sequence[int]) -> None:
        request = self._runner.requests[name]
        params, prompt = request.sampling_params, request.prompt_token_ids
        search = search or Search(prompt, wire.extra_args(params).get(wire.PREDICTION, ()), None)
        seen = len(search.context.tokens) - len(prompt)
        search.extend([*request.output_token_ids[seen:], *sampled])
        self._searches[name] = search
        stopped = not (params.ignore_eos or params.all_stop_token_ids.isdisjoint(sampled))
        if stopped or len(search.context.tokens) + 1 >= len(prompt) + params.max_tokens:
            self._ending.add(name)

    def _needless(self, stop: Stop, drafts: Sequence[Sequence[int]]) -> list[bool]:
        """For each request, whether its answer ends, or the lookup can go on from its draft."""
        names = self._runner.input_batch.req_ids
        needless = [name in self._ending for name in names]
        with self._guarded():
            for row, name in enumerate(names):
                if (search := self._searches.get(name)) is not None:
                    match = search.after(drafts[row], 1)
                    needless[row] |= match.length >= stop.takeovers[name][match.text]
        return needless

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.exception("The lookup failed, and is off until the gateway restarts.")
            self.failure, self._searches = type(error).__name__, {}
