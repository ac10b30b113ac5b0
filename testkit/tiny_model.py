"""A random Llama of 0.2 MB, so quick that the HTTP front end limits the server."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from app.measure.gpu_test.offline.tiny_models import SPECIAL, VOCABULARY, write_tokenizer

WIDTH = 64


def write_tiny_model(folder: Path, seed: int = 0, heads: int = 1) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": len(VOCABULARY),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "max_position_embeddings": 512,
        "eos_token_id": SPECIAL.index("<eos>"),
    }
    (folder / "config.json").write_text(json.dumps(config))

    random = np.random.default_rng(seed)
    layer = "model.layers.0"
    rows = {f"{layer}.self_attn.{name}_proj": WIDTH for name in "qkvo"}
    rows |= {f"{layer}.mlp.{name}_proj": WIDTH for name in ("gate", "up", "down")}
    rows |= {"model.embed_tokens": len(VOCABULARY), "lm_head": len(VOCABULARY)}
    weights = {name: random.normal(0, WIDTH**-0.5, (n, WIDTH)) for name, n in rows.items()}
    weights["lm_head"][: len(SPECIAL)] = 0  # So a greedy answer runs to its full length.
    for name in (f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", "model.norm"):
        weights[name] = np.ones(WIDTH)
    tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
