"""Rules for a drafter that reads the target's hidden states, and so suits one target only."""

from drafters.checkpoint.checkpoint import Checkpoint
from drafters.fit.pair import Findings, Lengths, Pair, Rule
from drafters.fit.vocabulary import compare_sizes, is_padding


def _cure(pair: Pair) -> str:
    return (
        f"It was trained for another target; `draftgate presets {pair.target}` lists those "
        "known to fit."
    )


def width(pair: Pair) -> Findings:
    expected = pair.drafter.number("backbone_hidden_size", "target_hidden_size")
    expected, actual = expected or pair.drafter.width, pair.target.width
    if not expected or not actual:
        yield "not checked", f"{pair.target if expected else pair.drafter} states no hidden size."
    elif expected in (actual, actual * (pair.target.number("hc_mult", "hc_count") or 1)):
        yield "ok", f"The drafter expects the target's hidden size, {actual}."
    else:
        cause = f"The drafter expects hidden size {expected}, but {pair.target} has {actual}."
        yield "error", f"{cause} {_cure(pair)}"


def tapped_layers(drafter: Checkpoint) -> list[int]:
    """Numbered as vLLM does: 0 is the embedding, and n the output of the n-th layer."""
    for keys, offset in (
        (("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids"), 0),
        (("target_layer_ids", "dspark_target_layer_ids"), 1),
        (("layer_ids",), 0),
    ):
        if ids := [number + offset for number in drafter.items(*keys) if type(number) is int]:
            return ids
    return []


def layers(pair: Pair) -> Findings:
    tapped, depth = tapped_layers(pair.drafter), pair.target.depth
    trained = pair.drafter.number("num_target_layers")
    if not tapped:  # vLLM then chooses them from the target's depth.
        return
    if not depth:
        yield "not checked", f"{pair.target} states no number of layers."
    elif max(tapped) > depth:
        cause = f"The drafter reads layer {max(tapped)}, but {pair.target} has {depth} layers."
        yield "error", f"{cause} {_cure(pair)}"
    elif trained and trained != depth:
        cause = f"The drafter was trained on a target of {trained} layers, and this has {depth}."
        yield "warning", f"{cause} Watch its acceptance rate."
    else:
        yield "ok", f"It reads layers {', '.join(map(str, tapped))} of {depth}."


def vocabulary(pair: Pair) -> Findings:
    return compare_sizes(pair, _sizes_differ)


def _sizes_differ(pair: Pair, ours: int, theirs: int, cause: str) -> Findings:
    if is_padding(ours, theirs):
        yield "warning", f"{cause} That looks like padding, which vLLM does not check here."
    elif ours < theirs and ours == pair.drafter.number("draft_vocab_size"):
        yield "warning", f"{cause} It may be stating only the tokens that it drafts."
    else:
        yield "error", f"{cause} {_cure(pair)}"


def family(pair: Pair) -> Findings:
    """The verifier's name proves nothing: it may be a local path, or a quantized copy."""
    trained = pair.drafter.section("verifier").get("architectures")
    actual = [name for s in pair.target.sections for name in s.get("architectures") or ()]
    if isinstance(trained, list) and trained and actual and trained[0] not in actual:
        cause = f"The drafter was trained for a {trained[0]}, and the target is a {actual[0]}."
        yield "warning", f"{cause} Watch its acceptance rate."


RULES: tuple[Rule, ...] = (width, layers, vocabulary, family)


def suggested_tokens(drafter: Checkpoint) -> int | None:
    """What a `speculators` checkpoint says of itself."""
    for method in drafter.items("proposal_methods"):
        if isinstance(method, dict) and type(tokens := method.get("speculative_tokens")) is int:
            return max(1, tokens)
    return None


def block_lengths(drafter: Checkpoint, from_anchor: bool, usual: int | None) -> Lengths:
    """A block opens with its anchor, the last accepted token. Only some drafters draft there."""
    if not (block := drafter.number("dspark_block_size", "block_size")):
        return Lengths(suggested_tokens(drafter) or usual)
    stated = drafter.get("sample_from_anchor")
    trained = max(1, block if (from_anchor if stated is None else stated) else block - 1)
    return Lengths(min(trained, usual or trained), trained)
