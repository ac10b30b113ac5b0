"""Compare a drafter's vocabulary with its target's. vLLM itself compares only their sizes."""

from collections.abc import Callable, Mapping

from drafters.checkpoint.source import Source, Unreadable, read_json
from drafters.fit.pair import Findings, Pair

_CURE = "Choose a drafter from the target's own family."


def is_padding(one: int, other: int) -> bool:
    """Embedding tables are rounded up, by a few hundred rows at most."""
    return abs(one - other) <= max(one, other) // 100


def compare_sizes(pair: Pair, differ: Callable[[Pair, int, int, str], Findings]) -> Findings:
    """`differ` judges unequal sizes, which a head may survive and a draft model may not."""
    ours, theirs = pair.drafter.number("vocab_size"), pair.target.number("vocab_size")
    cause = f"The drafter's vocabulary has {ours} tokens, and that of {pair.target} has {theirs}."
    if not ours or not theirs:
        yield "not checked", f"{pair.target if ours else pair.drafter} gives no vocabulary size."
    elif ours == theirs:
        yield "ok", f"Both vocabularies have {ours} tokens."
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
        yield "ok", f"{cause} use_heterogeneous_vocab maps one to the other."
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
        raise Unreadable("The tokenizers were not compared, because --tokenizer is set.")
    share = _differing_share(pair.target.source, pair.drafter.source)
    cause = f"{share:.2%} of the ids stand for other text in the drafter's tokenizer."
    if share > 0.5:
        yield "error", f"{cause} Its drafts would be noise. {_CURE}"
    elif share:
        yield "warning", f"{cause} Drafts near those tokens will be rejected."
    else:
        yield "ok", "Every id stands for the same text in both."


def _differing_share(ours: Source, theirs: Source) -> float:
    """The share of the token ids in both tokenizers that stand for different text."""
    for file in ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model"):
        if (data := ours.read(file)) is not None:
            if data == theirs.read(file) and not data.startswith(b"version https://git-lfs"):
                return 0
            break
    one, other = _tokens(ours), _tokens(theirs)
    common = one.keys() & other.keys()
    return sum(one[number] != other[number] for number in common) / len(common) if common else 1


def _tokens(source: Source) -> Mapping[int, str]:
    try:
        if tokenizer := read_json(source, "tokenizer.json"):
            vocabulary = tokenizer["model"]["vocab"]
            added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens", ())}
        else:
            vocabulary, added = read_json(source, "vocab.json"), {}
        if isinstance(vocabulary, list):  # Unigram: pairs of text and score.
            return dict(enumerate(text for text, _ in vocabulary)) | added
        return {number: text for text, number in vocabulary.items()} | added
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise Unreadable(f"{source.name} has no tokenizer.json or vocab.json to read.") from error
