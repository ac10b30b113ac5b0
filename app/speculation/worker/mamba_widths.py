"""vLLM 0.32 to 0.36 assert that a Mamba or short-convolution layer is captured at the full K.

So a steered engine could not capture its narrower widths. The layers' metadata and kernels take
drafts of any length up to K, as they must in a step with no full graph.
"""

from typing import Any

from vllm.config import VllmConfig

from ..config.graphs import has_decode_graphs


def is_needed(config: VllmConfig) -> bool:
    model = config.model_config
    return has_decode_graphs(config) and bool(model.is_hybrid or model.is_attention_free)


def apply() -> None:
    # Not at the top: `selection` imports this module in the API process too.
    from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder

    original = BaseMambaAttentionMetadataBuilder.build_for_cudagraph_capture

    def build_for_cudagraph_capture(self: Any, common_attn_metadata: Any) -> Any:
        batch = common_attn_metadata
        if batch.max_query_len > self.num_spec_tokens:
            return original(self, batch)
        return self.build(0, batch, num_accepted_tokens=batch.query_start_loc.diff())

    BaseMambaAttentionMetadataBuilder.build_for_cudagraph_capture = build_for_cudagraph_capture
