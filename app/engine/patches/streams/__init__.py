"""The patch that makes a parsed stream independent of how its tokens were grouped."""

from ..patch import Patch
from ..targets import Target

_OPENAI = "vllm.entrypoints.openai"

PATCHES = (
    Patch(
        "token_by_token",
        "API",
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
        module="patches.streams.token_by_token",
    ),
)
