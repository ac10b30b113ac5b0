"""Have any speculator of the V2 runner draw its drafts with the target's noise."""

from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.states import RequestState

from ..worker.speculator import SpeculatorExtension
from . import TEMPERATURE_SHARE
from .candidates import walk
from .truncation import truncate


class SamplingSpeculator(SpeculatorExtension):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        self._req_indices: dict[str, int] = req_states.req_id_to_index
        self._target_vocab_size: int = req_states.vocab_size
        # By request: its temperature, top-k and top-p, and the temperature of its drafts. The
        # sampler's own copies move between buffers, so a graph could not read them.
        self._sampling = torch.zeros(4, req_states.max_num_reqs, dtype=torch.float32, device=device)
        if hasattr(self, "candidate_sampler"):
            self.candidate_sampler.sample = partial(walk, self._sampling[3])

    def after_forward(self, step: SchedulerOutput) -> None:
        super().after_forward(step)
        if not step.scheduled_new_reqs:
            return
        indices, rows, device = [], [], self._sampling.device
        for new in step.scheduled_new_reqs:
            params = new.sampling_params
            assert params is not None  # Only a pooling request has none.
            # With no seed, vLLM would verify by rejection sampling, which needs a greedy draft.
            temperature = 0 if params.seed is None else params.temperature
            indices.append(self._req_indices[new.req_id])
            top_k = min(max(params.top_k, 0), self._target_vocab_size)
            rows.append([temperature, top_k, params.top_p, temperature * TEMPERATURE_SHARE])
        self._sampling.index_copy_(
            1,
            async_tensor_h2d(indices, dtype=torch.int64, device=device),
            async_tensor_h2d(rows, dtype=torch.float32, device=device).T,
        )

    def sample_draft(
        self,
        hidden_states: torch.Tensor,
        sample_src_positions: torch.Tensor,
        idx_mapping: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        draft_step: torch.Tensor,
        draft_logits: None,
        spec_step_idx: int = 0,
        **_: Any,
    ) -> torch.Tensor:
        logits = self.compute_draft_logits(hidden_states, spec_step_idx)
        truncate(logits, idx_mapping, self._sampling[:3])
        return self._draw(logits, idx_mapping, sample_src_positions)

    def _sample_logits(
        self, logits: torch.Tensor, idx_map: torch.Tensor, sample_pos: torch.Tensor, *_: Any
    ) -> torch.Tensor:
        """DSpark samples here, from logits over its own vocabulary."""
        truncate(logits, idx_map, self._sampling[:3])
        if (offsets := self.model.draft_id_to_target_id) is not None:
            ids = offsets + torch.arange(len(offsets), device=offsets.device)
            whole = logits.new_full((len(logits), self._target_vocab_size), float("-inf"))
            logits = whole.index_copy_(1, ids, logits)
        return self._draw(logits, idx_map, sample_pos - 1)

    def _draw(
        self, logits: torch.Tensor, req_indices: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """`positions` are those of the tokens before the drawn ones, as in the target's draw."""
        tokens = gumbel_sample(
            logits,
            req_indices,
            self._sampling[3],
            self.seeds,
            positions,
            apply_temperature=True,
            is_drafting=False,  # With True, vLLM would keep this noise apart from the target's.
            use_fp64=self.use_fp64_gumbel,
        )
        return tokens.clamp_(max=logits.shape[1] - 1)  # A row of NaN can give any index.
