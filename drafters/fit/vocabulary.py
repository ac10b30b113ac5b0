"""Rules for a draft model. vLLM compares the vocabularies' sizes, and never the tokenizers."""

from collections.abc import Callable

from drafters.checkpoint.source import Unreadable
from drafters.checkpoint.tokenizer import differing_share
from drafters.fit.pair import Findings, Pair

_CURE = "Choose a drafter from the target's own family."


def is_padding(one: int, other: int) -> bool:
    """Embedding tables are rounded up, by a few hundred rows at most."""
    return abs(one - other) <= max(one, other) // 100


def compare_sizes(pair: Pair, differ: Callable[[Pair, int, int, str], Findings]) -> Findings:
    """`differ` judges two different sizes, which mean one thing to a head and another here."""
    ours, theirs = pair.drafter.number("vocab_size"), pair.target.number("vocab_size")
    cause = f"The drafter's vocabulary has {ours} tokens, and that of {pair.target} has {theirs}."
    if not ours or not theirs:
        yield "not checked", f"{pair.target if ours else pair.drafter} states no vocabulary size."
    elif ours == theirs:
        yield "ok", f"Both have {ours} tokens."
    else:
        yield from differ(pair, ours, theirs, cause)


def _bridged(pair: Pair) -> bool:
    plan = pair.plan
    return plan.release.has_heterogeneous_vocab and bool(
        plan.options.get("use_heterogeneous_vocab")
    )


def vocabulary(pair: Pair) -> Findings:
    return compare_sizes(pair, _sizes_differ)


def _sizes_differ(pair: Pair, ours: int, theirs: int, cause: str) -> Findings:
    release = pair.plan.release
    if _bridged(pair):
        yield "ok", f"{cause} use_heterogeneous_vocab bridges them."
    elif is_padding(ours, theirs):
        hint = "Resize the drafter's embeddings to the target's size."
        if release.has_heterogeneous_vocab:
            hint = (
                "Set use_heterogeneous_vocab under `drafter`, or resize the drafter's embeddings."
            )
        yield "error", f"{cause} That looks like padding, but vLLM {release} refuses it. {hint}"
    else:
        yield "error", f"{cause} vLLM {release} refuses that. {_CURE}"


def tokenizer(pair: Pair) -> Findings:
    if _bridged(pair):
        return
    if pair.plan.engine.get("tokenizer"):
        raise Unreadable("--tokenizer replaces the target's own.")
    share = differing_share(pair.target.source, pair.drafter.source)
    cause = f"{share:.2%} of the ids stand for other text in the drafter's tokenizer."
    if share > 0.5:
        yield "error", f"{cause} Its drafts would be noise. {_CURE}"
    elif share:
        yield "warning", f"{cause} Drafts near those tokens will be rejected."
    else:
        yield "ok", "Every id stands for the same text in both."
