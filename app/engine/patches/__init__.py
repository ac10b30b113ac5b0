"""The patches of vLLM's front end and processes, which every deployment gets."""

from ...patching.patch import Patch, by_name
from ...patching.targets import Target

_ASYNC_LLM = "vllm.v1.engine.async_llm"
_OUTPUT_PROCESSOR = "vllm.v1.engine.output_processor"
_OPENAI = "vllm.entrypoints.openai"
_SERVE = "vllm.entrypoints.serve"
_RESPONSES = "OpenAIServingResponses"

PATCHES = by_name(
    Patch(
        "argument_parser",
        "safety",
        [
            Target("vllm.utils.argparse_utils", ["FlexibleArgumentParser.parse_args"]),
            Target("argparse", ["_AppendAction", "_ActionsContainer._option_string_actions"]),
        ],
    ),
    Patch(
        "routes",
        "safety",
        [
            Target(f"{_SERVE}.exception_handling.register", texts=["exception_handler(Exception)"]),
            Target(
                f"{_SERVE}.middleware.register",
                ["init_entrypoints_middleware(args app)"],
                ["args.api_key", "args.enable_request_id_headers"],
            ),
        ],
    ),
    Patch(
        "request_validation",
        "safety",
        [
            Target("fastapi._compat.v2", ["ModelField._type_adapter"]),
            Target("fastapi.routing", texts=["body_field"]),
            Target(f"{_SERVE}.exception_handling.handlers.validation", ["clean_loc_for_param"]),
        ],
    ),
    Patch(
        "prompt_limit",
        "safety",
        [
            Target(
                "vllm.renderers.base",
                ["BaseRenderer._tokenize_singleton_prompt_async(prompt params)"],
                ["await self._tokenize_singleton_prompt_async("],
            )
        ],
    ),
    Patch(
        "media",
        "safety",
        [
            Target(
                "vllm.multimodal.media.connector",
                ["MediaConnector.load_from_url_async(url)"],
                ['MEDIA_CONNECTOR_REGISTRY.register("http")', "self.allowed_media_domains"],
            ),
            Target("vllm.envs", ["VLLM_MEDIA_URL_ALLOW_REDIRECTS"]),
        ],
    ),
    Patch(
        "log_redaction",
        "safety",
        [Target("vllm.logger", ["init_logger(name)"], ["logging.getLogger(name)", '"vllm": {'])],
    ),
    Patch(
        "engine_client",
        "safety",
        [
            Target(
                _ASYNC_LLM,
                [
                    "AsyncLLM.add_request(request_id prompt params *lora_request *priority)",
                    "AsyncLLM._add_request(request)",
                    "AsyncLLM.abort(request_id *internal)",
                ],
                ["await self.add_request(", "await self._add_request("],
            ),
            Target(
                _OUTPUT_PROCESSOR,
                [
                    "OutputProcessor.propagate_error",
                    "OutputProcessor.abort_requests(request_ids *internal)",
                ],
            ),
        ],
    ),
    Patch(
        "admission",
        "safety",
        [
            Target("vllm.config.scheduler", ["SchedulerConfig.max_num_queued_reqs"]),
            Target(f"{_SERVE}.exception_handling.handlers.vllm_error", texts=["state.server"]),
        ],
    ),
    Patch(
        "usage",
        "safety",
        [
            Target(
                _OUTPUT_PROCESSOR,
                [
                    "OutputProcessor.add_request(request)",
                    "OutputProcessor.process_outputs(engine_core_outputs engine_core_timestamp "
                    "iteration_stats)",
                    "OutputProcessor.request_states",
                    "RequestState.is_prefilling",
                    "RequestState.prompt_len",
                    "RequestState.request_index",
                ],
            ),
            Target("vllm.v1.engine", ["EngineCoreOutput.spec_decode_metrics"]),
            Target(
                "vllm.config.observability", ["ObservabilityConfig.per_request_spec_decode_metrics"]
            ),
            Target("vllm.entrypoints.generate.beam_search.online", texts=['["prompt_token_ids"]']),
            Target(f"{_OPENAI}.chat_completion.serving", texts=["self.beam_search("]),
            Target(f"{_OPENAI}.completion.serving", texts=["self.beam_search("]),
        ],
    ),
    Patch(
        "background_responses",
        "safety",
        [
            Target(
                f"{_OPENAI}.responses.serving",
                [f"{_RESPONSES}.responses_background_stream_generator(response_id starting_after)"],
                [
                    "self.background_tasks[response",
                    "self.event_store[request.request_id] = (event_deque, new_event_signal)",
                ],
            )
        ],
    ),
    Patch(
        "team_responses",
        "safety",
        [
            Target(
                f"{_OPENAI}.responses.serving",
                [
                    f"{_RESPONSES}.{name}"
                    for name in (
                        *("response_store", "msg_store", "event_store", "background_tasks"),
                        "_initialize_tool_sessions(request)",
                    )
                ],
            )
        ],
    ),
    Patch(
        "team_caches",
        "safety",
        [
            Target(_ASYNC_LLM, texts=["self.input_processor.assign_request_id(request)"]),
            Target("vllm.v1.engine", ["EngineCoreRequest.cache_salt"]),
            Target(
                "vllm.renderers.base",
                ["BaseRenderer._mm_executor", "BaseRenderer._process_multimodal"],
                ["await self._process_multimodal_async("],
            ),
            Target(
                "vllm.multimodal.processing.inputs",
                ["ProcessorInputs.get_mm_hashes", "ProcessorInputs.mm_uuid_items"],
            ),
            Target("vllm.multimodal.processing.processor", texts=["inputs.get_mm_hashes("]),
        ],
    ),
    Patch(
        "prediction",
        "safety",
        [
            Target(
                f"{_OPENAI}.chat_completion.serving",
                ["OpenAIServingChat.create_chat_completion(request)"],
            ),
            Target(
                f"{_OPENAI}.completion.serving",
                ["OpenAIServingCompletion.create_completion(request)"],
            ),
            Target("vllm.renderers.base", ["BaseRenderer._executor"]),
        ],
    ),
    Patch(
        "sampling_checks",
        "safety",
        [
            Target("vllm.sampling_params", ["SamplingParams._validate_spec_decode"], until=(0, 34)),
            Target("vllm.sampling_params", ["BeamSearchParams.configure_logprobs"], since=(0, 33)),
        ],
    ),
    Patch(
        "warm_up",
        "safety",
        [
            Target(_ASYNC_LLM, ["AsyncLLM.logger_manager"]),
            Target("vllm.v1.metrics.loggers", ["StatLoggerManager.stat_loggers"]),
            Target("vllm.config.scheduler", ["SchedulerConfig.max_num_queued_tokens"]),
        ],
    ),
    Patch(
        "token_by_token",
        "safety",
        [
            Target(
                "vllm.v1.engine.output_processor",
                [
                    "OutputProcessor.add_request(request)",
                    "OutputProcessor.request_states",
                    "RequestState.detokenizer",
                    "RequestState.request_index",
                ],
            ),
            Target(
                "vllm.v1.engine.detokenizer",
                ["BaseIncrementalDetokenizer.decode_next(next_token_id)"],
                ["self.output_text += self.decode_next("],
            ),
            Target("vllm.outputs", ["CompletionOutput.finished", "RequestOutput.finished"]),
            Target(
                f"{_OPENAI}.chat_completion.serving",
                ["OpenAIServingChat.parser_cls"],
                ["self.engine_client.generate("],
            ),
            Target(
                f"{_OPENAI}.responses.serving",
                ["OpenAIServingResponses.parser"],
                ["self.engine_client.generate("],
            ),
            Target(
                "vllm.entrypoints.anthropic.serving",
                texts=["class AnthropicServingMessages(OpenAIServingChat)"],
            ),
        ],
    ),
    Patch(
        "process_start",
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
    ),
    Patch(
        "crash_redaction",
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
)
