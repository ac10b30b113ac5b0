"""Rules for a drafter that reads the target's hidden states, and so suits one target only."""

from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit.pair import Findings, Lengths, Pair, Rule
from drafters.fit.vocabulary import compare_sizes, is_padding


def _cure(pair: Pair) -> str:
    return (
        f"It was trained for another target; `draftgate presets {pair.target}` lists those "
        "known to fit."
    )


def width(pair: Pair) -> Findings:
    expected = pair.drafter.number("backbone_hidden_size", "target_hidden_size")
    expected, actual = expected or pair.drafter.hidden_size, pair.target.hidden_size
    if not expected or not actual:
        yield "not checked", f"{pair.target if expected else pair.drafter} gives no hidden size."
    elif expected in (actual, actual * (pair.target.number("hc_mult", "hc_count") or 1)):
        yield "ok", f"The drafter expects the target's hidden size, {actual}."
    else:
        cause = f"The drafter expects hidden size {expected}, but {pair.target} has {actual}."
        yield "error", f"{cause} {_cure(pair)}"


def tapped_layers(drafter: HfConfig) -> list[int]:
    """The target's layers that a head reads. As in vLLM, 0 is the embedding's output."""
    for keys, offset in (
        (("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids"), 0),
        (("target_layer_ids", "dspark_target_layer_ids"), 1),
        (("layer_ids",), 0),
    ):
        if ids := [number + offset for number in drafter.items(*keys) if type(number) is int]:
            return ids
    return []


def layers(pair: Pair) -> Findings:
    tapped, count = tapped_layers(pair.drafter), pair.target.num_layers
    trained = pair.drafter.number("num_target_layers")
    if not tapped:  # vLLM then chooses layers that the target has.
        return
    if not count:
        yield "not checked", f"{pair.target} gives no number of layers."
    elif max(tapped) > count:
        cause = f"The drafter reads layer {max(tapped)}, but {pair.target} has {count} layers."
        yield "error", f"{cause} {_cure(pair)}"
    elif trained and trained != count:
        cause = (
            f"The drafter was trained on a target of {trained} layers, but this one has {count}."
        )
        yield "warning", f"{cause} Watch its acceptance rate."
    else:
        yield "ok", f"The drafter reads layers {', '.join(map(str, tapped))} of {count}."


def vocabulary(pair: Pair) -> Findings:
    return compare_sizes(pair, _sizes_differ)


def _sizes_differ(pair: Pair, ours: int, theirs: int, cause: str) -> Findings:
    if is_padding(ours, theirs):
        yield "warning", f"{cause} That looks like padding, which vLLM does not check here."
    elif ours < theirs and ours == pair.drafter.number("draft_vocab_size"):
        yield "warning", f"{cause} Its config may count only the tokens that it drafts."
    else:
        yield "error", f"{cause} {_cure(pair)}"


def family(pair: Pair) -> Findings:
    """Compare architectures, since the target's name may be a local path or a quantized copy."""
    trained = pair.drafter.section("verifier").get("architectures")
    actual = [name for s in pair.target.sections for name in s.get("architectures") or ()]
    if isinstance(trained, list) and trained and actual and trained[0] not in actual:
        cause = f"The drafter was trained for a {trained[0]}, and the target is a {actual[0]}."
        yield "warning", f"{cause} Watch its acceptance rate."


RULES: tuple[Rule, ...] = (width, layers, vocabulary, family)


def suggested_tokens(drafter: HfConfig) -> int | None:
    """The K that a `speculators` checkpoint recommends."""
    for method in drafter.items("proposal_methods"):
        if isinstance(method, dict) and type(tokens := method.get("speculative_tokens")) is int:
            return max(1, tokens)
    return None


def block_lengths(drafter: HfConfig, from_anchor: bool, usual: int | None) -> Lengths:
    """A block starts with the last accepted token, its anchor. Only some heads sample there."""
    if not (block := drafter.number("dspark_block_size", "block_size")):
        return Lengths(suggested_tokens(drafter) or usual)
    explicit = drafter.get("sample_from_anchor")
    trained = max(1, block if (from_anchor if explicit is None else explicit) else block - 1)
    return Lengths(min(trained, usual or trained), trained)
