"""Compare two tokenizers by what each id stands for."""

from collections.abc import Mapping

from drafters.checkpoint.source import Source, Unreadable, read_json


def differing_share(ours: Source, theirs: Source) -> float:
    """Of the ids that both have, the share that stand for different text."""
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
