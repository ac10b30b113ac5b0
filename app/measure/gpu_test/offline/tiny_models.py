"""Tiny random targets and drafters for the five trained methods, in their published layouts.

Only four tokens can win in any output head. So a random drafter is right about one time in four,
and both acceptance and rejection happen.
"""

import json
import string
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

Config = dict[str, Any]

SPECIAL = ["<unk>", "<eos>"]
VOCABULARY = [*SPECIAL, *string.printable]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
WIDTH, HEAD, DEPTH, RANK = 128, 64, 4, 16
TOKENS = 128
LIVE = [VOCABULARY.index(letter) for letter in "abcd"]
MASK = TOKENS - 1
DECODER: Config = {
    "vocab_size": TOKENS,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": HEAD,
    "num_hidden_layers": DEPTH,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "dtype": "float32",
}
QWEN3 = DECODER | {"model_type": "qwen3", "hidden_act": "silu"}
GEMMA_LAYERS = {"sliding_attention": HEAD, "full_attention": 2 * HEAD}
GEMMA: Config = DECODER | {
    "model_type": "gemma4_text",
    "layer_types": [*GEMMA_LAYERS] * 2,
    "sliding_window": 32,
    "global_head_dim": GEMMA_LAYERS["full_attention"],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}


class Tensors(dict[str, np.ndarray]):
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def matrix(self, name: str, rows: int, columns: int, gain: float = 1) -> None:
        self[f"{name}.weight"] = self.random.normal(0, gain * columns**-0.5, (rows, columns))

    def norms(self, prefix: str, *names: str, size: int = WIDTH, gain: float = 1) -> None:
        for name in names:
            self[f"{prefix}{name}.weight"] = gain * self.random.normal(1, 0.1, size)

    def output_head(self, name: str, width: int = WIDTH, tokens: int = TOKENS) -> None:
        """Two directions and their opposites, so that a live token always beats the others."""
        directions = self.random.normal(0, 2 * width**-0.5, (2, width))
        self[f"{name}.weight"] = np.zeros((tokens, width))
        self[f"{name}.weight"][LIVE] = [*directions, *-directions]

    def layer(
        self,
        prefix: str,
        width: int = WIDTH,
        inputs: int | None = None,
        head: int = HEAD,
        projections: str = "qkv",
        normed: str = "",
    ) -> None:
        self.norms(prefix, "input_layernorm", "post_attention_layernorm", size=width)
        for name in projections:
            rows = head * (2 if name == "q" else 1)
            self.matrix(f"{prefix}self_attn.{name}_proj", rows, inputs or width, gain=2)
        self.norms(f"{prefix}self_attn.", *(f"{name}_norm" for name in normed), size=head, gain=2)
        self.matrix(f"{prefix}self_attn.o_proj", width, 2 * head)
        self.matrix(f"{prefix}mlp.gate_proj", WIDTH, width)
        self.matrix(f"{prefix}mlp.up_proj", WIDTH, width)
        self.matrix(f"{prefix}mlp.down_proj", width, WIDTH)

    def biased_layer(self, prefix: str) -> None:
        self.layer(prefix)
        for name, rows in zip("qkv", (2 * HEAD, HEAD, HEAD), strict=True):
            self[f"{prefix}self_attn.{name}_proj.bias"] = self.random.normal(0, 0.02, rows)

    def gemma_layer(
        self, prefix: str, kind: str, width: int = WIDTH, projections: str = "qkv"
    ) -> None:
        head = GEMMA_LAYERS[kind]
        self.layer(prefix, width, head=head, projections=projections)
        normed = [f"{name}_norm" for name in projections[:2]]
        self.norms(f"{prefix}self_attn.", *normed, size=head, gain=0.6)  # Gemma does not scale.
        self.norms(prefix, "pre_feedforward_layernorm", "post_feedforward_layernorm", size=width)
        self[f"{prefix}layer_scalar"] = np.ones(1)

    def ends(self, embedding_gain: float) -> None:
        self.matrix("model.embed_tokens", TOKENS, WIDTH, embedding_gain)
        self.norms("model.", "norm")
        self.output_head("lm_head")

    def block_drafter(self) -> None:
        for number in range(2):
            self.layer(f"layers.{number}.", normed="qk")
        self.matrix("fc", WIDTH, 2 * WIDTH)
        self.norms("", "hidden_norm", "norm")


def qwen3(tensors: Tensors) -> Config:
    tensors.ends(embedding_gain=4)
    for number in range(DEPTH):
        tensors.layer(f"model.layers.{number}.", normed="qk")
    return QWEN3 | {"architectures": ["Qwen3ForCausalLM"]}


def mimo(tensors: Tensors) -> Config:
    """Qwen2 with an MTP layer."""
    tensors.ends(embedding_gain=60)
    for number in range(DEPTH):
        tensors.biased_layer(f"model.layers.{number}.")
    prefix = "model.mtp_layers.0."
    tensors.biased_layer(prefix)
    tensors.norms(prefix, "token_layernorm", "hidden_layernorm", "final_layernorm")
    # It passes the last token's embedding on, which here decides much of the next token.
    tensors[f"{prefix}input_proj.weight"] = 3 * np.eye(WIDTH, 2 * WIDTH, k=WIDTH)
    config = {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    return QWEN3 | config | {"model_type": "qwen2"}


def gemma4(tensors: Tensors) -> Config:
    tensors.ends(embedding_gain=1)
    for number, kind in enumerate(GEMMA["layer_types"]):
        tensors.gemma_layer(f"model.layers.{number}.", kind)
    return GEMMA | {"architectures": ["Gemma4ForCausalLM"]}


def gemma4_assistant(tensors: Tensors) -> Config:
    width = WIDTH // 2
    tensors.output_head("model.embed_tokens", width)
    tensors.norms("model.", "norm", size=width)
    tensors.matrix("pre_projection", width, 2 * WIDTH)
    tensors.matrix("post_projection", WIDTH, width)
    for number, kind in enumerate(GEMMA_LAYERS):  # Keys and values are the target's.
        tensors.gemma_layer(f"model.layers.{number}.", kind, width, projections="q")
    tied = {"tie_word_embeddings": True, "dtype": "float32"}
    own = {"hidden_size": width, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    return tied | {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": WIDTH,
        "text_config": GEMMA | tied | own | {"layer_types": [*GEMMA_LAYERS]},
    }


def eagle3(tensors: Tensors) -> Config:
    drafted = TOKENS // 2
    tensors.layer("midlayer.", inputs=2 * WIDTH)
    tensors.norms("", "midlayer.hidden_norm", "norm")
    tensors.matrix("fc", WIDTH, 3 * WIDTH)
    # A smaller vocabulary, whose ids are one below the target's.
    tensors.output_head("lm_head", tokens=drafted)
    tensors["lm_head.weight"] = np.roll(tensors["lm_head.weight"], -1, axis=0)
    tensors["d2t"] = np.ones(drafted, np.int64)
    return QWEN3 | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": drafted,
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
    }


def dflash(tensors: Tensors) -> Config:
    tensors.block_drafter()
    return QWEN3 | {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 2,
        "block_size": 4,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 2]},
    }


def dspark(tensors: Tensors) -> Config:
    tensors.block_drafter()
    tensors.matrix("markov_head.markov_w1", TOKENS, RANK, gain=4)
    tensors.output_head("markov_head.markov_w2", RANK)
    tensors.matrix("confidence_head.proj", 1, WIDTH + RANK)
    tensors["confidence_head.proj.bias"] = np.zeros(1)
    return QWEN3 | {
        "architectures": ["Qwen3DSparkModel"],
        "num_hidden_layers": 2,
        "block_size": 3,
        "mask_token_id": MASK,
        "target_layer_ids": [0, 2],
        "markov_rank": RANK,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }


TARGETS = (qwen3, mimo, gemma4)
DRAFTERS = (gemma4_assistant, eagle3, dflash, dspark)
# Each method's target and drafter, by folder.
PAIRS = {
    "mtp": ("mimo", None),
    "gemma4-mtp": ("gemma4", "gemma4_assistant"),
    "eagle3": ("qwen3", "eagle3"),
    "dflash": ("qwen3", "dflash"),
    "dspark": ("qwen3", "dspark"),
}


def write_checkpoints(root: Path) -> Path:
    for seed, build in enumerate((*TARGETS, *DRAFTERS)):
        tensors = Tensors(seed)
        save_checkpoint(root / build.__name__, build(tensors), tensors, build in TARGETS)
    return root


def save_checkpoint(folder: Path, config: Config, tensors: Tensors, is_target: bool) -> None:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    stored = {n: t.astype(np.float32) if t.dtype.kind == "f" else t for n, t in tensors.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    if is_target:
        write_tokenizer(folder)


def write_tokenizer(folder: Path) -> None:
    """One token for each character."""
    ids = {token: number for number, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.BPE(ids, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL)
    save_tokenizer(tokenizer, folder, unk_token="<unk>", eos_token="<eos>")


def save_tokenizer(tokenizer: Tokenizer, folder: Path, **special: str) -> None:
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE, **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
