"""Whether an engine's drafter gets a draft vocabulary, and of what size."""

from vllm.config import VllmConfig

from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit.memory import layer_values

from ...config import Deployment
from ...errors import UsageError
from ..config.drafter import config_of
from ..settings import VocabularySettings

DEFAULT_SIZE = 32768
# Missed tokens cost a few percent. To earn that back in three passes, the rows that a pass no
# longer reads must be this share of the target's weights.
_MIN_SPARED_SHARE = 0.02


def plan_vocabulary(
    deployment: Deployment, config: VllmConfig, method: str, by_default: bool
) -> VocabularySettings | None:
    """Under tensor parallelism each rank keeps this many of its own rows, so none waits."""
    given = deployment.drafter.draft_vocab_size
    if given == 0 or not (given or by_default):
        return None
    if why := _obstacle(config, method):
        if given:
            raise UsageError(
                f"{deployment.origin('drafter', 'draft_vocab_size')}: there can be no draft "
                f"vocabulary, because {why}. Remove that setting."
            )
        return None
    speculative = config.speculative_config
    ranks = speculative.draft_parallel_config.tensor_parallel_size
    rows = speculative.draft_model_config.get_vocab_size() // ranks
    if given:
        return VocabularySettings(given) if given < rows else None
    spared = ranks * (rows - DEFAULT_SIZE) * speculative.draft_model_config.get_hidden_size()
    return (
        VocabularySettings(DEFAULT_SIZE) if pays(spared, config_of(config.model_config)) else None
    )


def pays(spared_values: int, target: HfConfig) -> bool:
    """A GPU's decode step takes about as long as reading its weights does."""
    return spared_values > _MIN_SPARED_SHARE * (target.num_layers or 1) * layer_values(target)


def _obstacle(config: VllmConfig, method: str) -> str | None:
    speculative = config.speculative_config
    if method not in ("draft-model", "mtp"):
        return "only a draft model or MTP takes one from the traffic"
    if getattr(speculative, "use_heterogeneous_vocab", False):
        return "the drafter's token ids are not the target's"
    if speculative.enable_adaptive_verification:
        return "adaptive verification predicts acceptance from all of the drafter's logits"
    return None
