"""The declarations for replacing the drafter's weights, and for learning new ones."""

from ...patching.patch import Patch, by_name
from ...patching.targets import Target

_V2 = "vllm.v1.worker.gpu"

PATCHES = by_name(
    Patch(
        "swap",
        "speed",
        [
            Target(
                "vllm.model_executor.model_loader.reload.layerwise",
                [
                    "initialize_layerwise_reload(model)",
                    "finalize_layerwise_reload",
                    "get_layerwise_info(layer)",
                ],
                ["info.can_load()", "info.load_numel ", "info.reset()"],
            ),
            Target(f"{_V2}.model_runner", ["GPUModelRunner.get_draft_model"]),
            Target(
                f"{_V2}.spec_decode.dspark.speculator",
                texts=["self._d2t_scatter_index", "self._draft_scatter_buf"],
            ),
            Target("vllm.v1.engine.core_client", texts=["async def call_utility_all_async("]),
        ],
        hook="worker",
        code="swap.worker.SwappingWorker",
    ),
    Patch(
        "renew_prefixes",
        "speed",
        [
            Target("vllm.sampling_params", ["SamplingParams.skip_reading_prefix_cache"]),
            Target("vllm.v1.core.kv_cache_manager", ["KVCacheManager.get_blocks(request_id)"]),
            Target(
                "vllm.v1.core.block_pool",
                [
                    "BlockHashToBlockMap.get_one_block(key)",
                    "BlockPool.cached_block_hash_to_block",
                    "BlockPool.evict_blocks(block_ids)",
                ],
            ),
        ],
        hook="scheduler",
        code="swap.prefix_cache.RenewingScheduler",
    ),
    Patch(
        "capture",
        "safety",
        [
            Target(
                f"{_V2}.model_runner",
                [
                    "GPUModelRunner.execute_model_state",
                    "ExecuteModelState.input_batch",
                    "ExecuteModelState.hidden_states",
                    "ExecuteModelState.aux_hidden_states",
                ],
            ),
            Target(
                f"{_V2}.input_batch",
                ["InputBatch.query_start_loc_np", "InputBatch.num_computed_tokens_np"],
            ),
            Target("vllm.config.parallel", ["ParallelConfig.data_parallel_index"]),
        ],
        hook="worker",
        code="learning.capture.CapturingWorker",
    ),
)
