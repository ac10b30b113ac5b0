"""Check that a release of vLLM has the code for a head's architecture and for its tensors.

Newer kinds of head often call themselves DFlash or EAGLE-3, and add modules of their own.
"""

import contextlib
from collections.abc import Iterator

from drafters.checkpoint.checkpoint import Checkpoint, HfConfig
from drafters.checkpoint.source import Unreadable
from drafters.fit.pair import Findings, Pair
from drafters.releases import RELEASES, Release
from drafters.vllm_names import names_in

_ANY_HEAD = ("layers", "midlayer", "fc", "norm", "embed_tokens", "lm_head", "d2t", "t2d")
_EAGLE3 = (*_ANY_HEAD, "fc_norm", "input_norm", "mask_hidden")
_DFLASH = (*_ANY_HEAD, "hidden_norm", "mask_embedding")
# For each architecture, what the name of a tensor may begin with. vLLM refuses any other.
MODULES = {
    "LlamaForCausalLMEagle3": _EAGLE3,
    "Eagle3LlamaForCausalLM": _EAGLE3,
    "Eagle3Qwen3ForCausalLM": _EAGLE3,
    "PEagleDraftModel": _EAGLE3,
    "DFlashDraftModel": _DFLASH,
    "DFlash2DraftModel": (*_DFLASH, "candidate_selector"),
    "DSpineDraftModel": (*_DFLASH, "injection", "transfer_codebook"),
    "LiLiCorrDraftModel": (*_DFLASH, "lilicorr"),
    "Qwen3DSparkModel": (*_DFLASH, "markov_head", "confidence_head"),
}
# vLLM loads a `speculators` checkpoint by its algorithm, and not by the architecture that it names.
_BY_ALGORITHM = {
    "peagle": "PEagleDraftModel",
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspine": "DSpineDraftModel",
    "dspark": "Qwen3DSparkModel",
}
# vLLM adds these prefixes to an architecture's name if it lacks them.
_PREFIXES = {"eagle3": "Eagle3", "dflash": "DFlash"}
_OTHER_DRAFTER = "Choose another drafter."


def resolved(drafter: HfConfig, vllm_method: str) -> str | None:
    """The architecture that vLLM loads the drafter as, or None if no supported release has it."""
    known = (name for name in _spellings(drafter, vllm_method) if any(_releases_with(name)))
    return next(known, None)


def findings(pair: Pair, vllm_method: str) -> Findings:
    drafter, release = pair.drafter, pair.plan.release
    if (name := resolved(drafter, vllm_method)) is None:
        claimed = next(_spellings(drafter, vllm_method), "head with no architecture")
        cause = f"{drafter} is a {claimed}, which vLLM {RELEASES[0]} to {RELEASES[-1]} do not have."
        yield "not checked", f"{cause} It loads only if a plug-in or a newer vLLM adds it."
    elif release not in (releases := list(_releases_with(name))):
        cure = f"Use vLLM {releases[0]} or later."
        if releases[0].number < release.number:
            cure = f"vLLM {releases[-1]} was the last to serve it. {_OTHER_DRAFTER}"
        yield "error", f"{drafter} is a {name}, which vLLM {release} refuses. {cure}"
    elif str(drafter.get("projector_type")).lower() == "domino":
        cause = f"{drafter} has a Domino head, which vLLM {release} has no code for."
        yield "error", f"{cause} {_OTHER_DRAFTER}"
    elif name == "PEagleDraftModel" and not _drafts_in_parallel(pair):
        cause = f"{drafter} is a P-EAGLE head, which drafts all of its tokens in one pass."
        yield "error", f"{cause} Set `parallel_drafting: true` under `drafter`."
    else:
        yield from _tensors(drafter, name, release)


def _spellings(drafter: HfConfig, vllm_method: str) -> Iterator[str]:
    """The names under which vLLM may look this drafter up."""
    if drafter.is_speculators:
        algorithm = str(drafter.get("speculators_model_type", "algorithm")).lower()
        if algorithm == "eagle3":
            family = str(drafter.sections[0].get("model_type", "llama"))
            yield f"Eagle3{family.capitalize()}ForCausalLM"
        elif "Qwen3OmniDSparkModel" in drafter.items("architectures"):
            yield "Qwen3OmniDSparkModel"
        else:
            yield _BY_ALGORITHM.get(algorithm, f"{algorithm} head")
        return
    if vllm_method == "dspark" and drafter.config.get("model_type") == "deepseek_v4":
        yield "DSparkDraftModel"  # This drafter has its target's config.
    names = drafter.config.get("architectures")
    for name in map(str, names if isinstance(names, list) else ()):
        if name == "DSparkDraftModel" and drafter.config.get("model_type") == "qwen3":
            name = "Qwen3DSparkModel"
        yield from (name, _PREFIXES.get(vllm_method, "") + name)


def _releases_with(architecture: str) -> Iterator[Release]:
    return (release for release in RELEASES if f"architecture.{architecture}" in names_in(release))


def _drafts_in_parallel(pair: Pair) -> bool:
    """vLLM sets the option itself only if the head is served as the model."""
    return pair.plan.drafter is None or bool(pair.plan.options.get("parallel_drafting"))


def _tensors(drafter: Checkpoint, architecture: str, release: Release) -> Findings:
    has_code = f"vLLM {release} has the code for a {architecture}"
    modules = None
    with contextlib.suppress(Unreadable):
        if architecture in MODULES:
            modules = {name.removeprefix("model.").split(".")[0] for name in drafter.tensor_files}
    if modules is None:
        yield "ok", f"{has_code}. The names of its tensors were not compared."
    elif unknown := sorted(modules - set(MODULES[architecture])):
        cause = f"{drafter} has tensors that vLLM's {architecture} lacks: {', '.join(unknown[:5])}."
        yield "error", f"{cause} It is a kind of head that vLLM cannot load. {_OTHER_DRAFTER}"
    else:
        yield "ok", f"{has_code}, and for all of its modules."
