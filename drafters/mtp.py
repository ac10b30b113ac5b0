"""Native multi-token prediction, as in DeepSeek-V3, Qwen3.5 and MiMo."""

from drafters.base import Method, fold


class Mtp(Method):
    def answers_to(self, spelling: str) -> bool:
        # vLLM also has a name for each family, such as `deepseek_mtp`.
        return fold(spelling).rpartition("-")[2] == "mtp"


METHOD = Mtp(
    name="mtp",
    vllm_name="mtp",
    summary="Extra layers in the target's own checkpoint draft the next tokens.",
    checkpoint="optional",
    default_tokens=2,  # Above the head's depth K must be a multiple of it; 2 suits every depth.
)
