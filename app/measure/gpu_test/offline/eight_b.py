"""The configs of Qwen3-8B and its DSpark drafter. `--load-format dummy` makes up their weights."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from .tiny_models import save_tokenizer

VOCABULARY_SIZE, BLOCK = 151936, 7
TARGET = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": VOCABULARY_SIZE,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
    "eos_token_id": 1,
    "dtype": "bfloat16",
}
DSPARK = TARGET | {
    "architectures": ["Qwen3DSparkModel"],
    "num_hidden_layers": 5,
    "block_size": BLOCK,
    "mask_token_id": 151669,
    "target_layer_ids": [1, 9, 17, 25, 33],
    "markov_rank": 256,
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}


def word(token: int) -> str:
    return f"w{token}"


def write_pair(root: Path) -> tuple[Path, Path]:
    """Each token is a word of its own, so that a random answer is read back as the same tokens."""
    target, drafter = root / "8b", root / "8b-dspark"
    for folder, config in ((target, TARGET), (drafter, DSPARK)):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({word(n): n for n in range(VOCABULARY_SIZE)}, word(0)))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    save_tokenizer(tokenizer, target)
    return target, drafter
