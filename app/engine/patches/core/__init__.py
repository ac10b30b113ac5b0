"""The patches of the engine core. docs/patches.md says what each is for."""

from ..patch import Patch
from ..targets import Target

_CONFIG = "vllm.config.vllm"

PATCHES = (
    Patch(
        "process_start",
        "core",
        "safety",
        [
            Target("multiprocessing.popen_spawn_posix", texts=["spawn.get_preparation_data("]),
            Target(
                "vllm.v1.engine.core",
                texts=['"EngineCore failed', '"EngineCore encountered', "init_logger(__name__)"],
            ),
            Target(
                "vllm.v1.executor.multiproc_executor",
                texts=['"WorkerProc failed', '"WorkerProc hit', "init_logger(__name__)"],
            ),
            Target("vllm.v1.engine.utils", texts=["core initialization failed"]),
        ],
        module="lifecycle.subprocesses",
    ),
    Patch(
        "crash_redaction",
        "core",
        "safety",
        [
            Target(
                "vllm.logging_utils.dump_input",
                ["_dump_engine_exception(*scheduler_output)"],
                ['"Dumping scheduler output for model execution: %s"', "init_logger(__name__)"],
            ),
            Target(
                "vllm.v1.core.sched.output",
                [
                    "SchedulerOutput.num_scheduled_tokens",
                    "SchedulerOutput.scheduled_spec_decode_tokens",
                    "CachedRequestData.num_computed_tokens",
                    "NewRequestData.num_computed_tokens",
                ],
            ),
            Target("vllm.sampling_params", ["SamplingParams.structured_outputs"]),
            Target("vllm.v1.structured_output", texts=["init_logger(__name__)"]),
            Target("vllm.v1.structured_output.backend_guidance", texts=['"LLMatcher error: %s"']),
        ],
    ),
    Patch(
        "aborted_drafts",
        "core",
        "safety",
        [
            Target("vllm.config.scheduler", ["SchedulerConfig.get_scheduler_cls"]),
            Target("vllm.v1.engine.core", texts=[".get_scheduler_cls()"]),
            Target(
                "vllm.v1.core.sched.scheduler",
                ["Scheduler._free_request(request)", "Scheduler.update_from_output"],
            ),
            Target(
                "vllm.v1.request",
                [
                    "Request.spec_decode_metrics",
                    "Request.client_index",
                    "RequestStatus.FINISHED_ABORTED",
                ],
            ),
            Target(
                "vllm.v1.engine",
                ["EngineCoreOutput.spec_decode_metrics", "EngineCoreOutputs.outputs"],
            ),
        ],
    ),
    Patch(
        "steering",
        "core",
        "speed",
        [
            Target(
                "vllm.v1.core.sched.scheduler",
                [
                    "Scheduler.schedule",
                    "Scheduler._update_after_schedule(scheduler_output)",
                    "Scheduler.update_from_output(scheduler_output model_runner_output)",
                    "Scheduler.update_draft_token_ids(draft_token_ids)",
                    "Scheduler._free_request(request)",
                    "Scheduler.num_spec_tokens",
                ],
                ["self._update_after_schedule(", "self._free_request("],
            ),
            Target(
                "vllm.v1.core.sched.async_scheduler",
                ["AsyncScheduler._update_after_schedule(scheduler_output)"],
                ["scheduler_output.num_spec_tokens_to_schedule"],
            ),
            Target("vllm.v1.core.sched.output", ["SchedulerOutput.num_spec_tokens_to_schedule"]),
            Target("vllm.v1.worker.gpu.model_runner", texts=[".num_spec_tokens_to_schedule"]),
            Target("vllm.v1.engine.core", ["EngineCore.scheduler"], ["getattr(self, method_name)"]),
            Target("vllm.v1.engine.core_client", texts=["async def call_utility_all_async("]),
        ],
        module="core.scheduler",
    ),
    Patch(
        "steered_config",
        "core",
        "speed",
        [
            Target(
                _CONFIG,
                [
                    "VllmConfig._set_cudagraph_sizes",
                    "VllmConfig._set_max_num_scheduled_tokens",
                    "VllmConfig.num_lookahead_tokens",
                ],
            ),
            Target(
                _CONFIG, ["VllmConfig._maybe_override_dynamic_sd_cudagraph_mode"], until=(0, 33)
            ),
            Target(
                _CONFIG,
                [
                    "VllmConfig.get_decode_cudagraph_query_lens(decode_query_len)",
                    "VllmConfig.get_draft_decode_cudagraph_request_sizes",
                ],
                since=(0, 34),
            ),
            Target(
                "vllm.v1.worker.gpu.model_runner",
                texts=[".get_decode_cudagraph_query_lens("],
                since=(0, 34),
            ),
            Target(
                "vllm.config.speculative",
                ["SpeculativeConfig.num_speculative_tokens_per_batch_size"],
            ),
        ],
        module="config.steered",
    ),
)
