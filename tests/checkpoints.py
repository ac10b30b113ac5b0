"""The tiny checkpoints of `gpu-test --offline`, and those of the kinds that only tests need."""

import numpy as np

from app.measure.gpu_test.offline import tiny_models
from app.measure.gpu_test.offline.tiny_models import (
    HEAD,
    QWEN3,
    RANK,
    TOKENS,
    WIDTH,
    Tensors,
    dflash,
    save_checkpoint,
)


def qwen3_5(tensors):
    """`speculators` trains its MTP layer. With no linear attention, it runs on any CPU."""
    tensors.ends(embedding_gain=8)
    for prefix in ("model.layers.0.", "model.layers.1.", "mtp.layers.0."):
        tensors.layer(prefix, normed="qk")
        tensors.matrix(f"{prefix}self_attn.q_proj", 4 * HEAD, WIDTH)  # With a gate for each head.
    tensors.matrix("mtp.fc", WIDTH, 2 * WIDTH)
    tensors.norms("mtp.", "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    for name in [name for name in tensors if "norm" in name]:
        tensors[name] -= 1  # These norms scale by one plus their weight.
    return QWEN3 | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 2,
        "layer_types": ["full_attention"] * 2,
        "mtp_num_hidden_layers": 1,
    }


def dflash2(tensors):
    config, taps, group = dflash(tensors), 2, 16
    for name in (f"layers.{n}.{part}_conv" for n in range(2) for part in ("attention", "mlp")):
        # Each convolution passes its own position on, and a little of the one before.
        tensors[f"{name}.base_kernel"] = np.ones((2, taps, WIDTH)) * [[1], [0.1]]
        tensors.matrix(f"{name}.kernel_projection", 2 * taps * WIDTH // group, WIDTH, gain=0.1)
    for name in ("predecessor", "successor"):
        codebook = tensors.random.normal(0, 0.1, (TOKENS, RANK))
        tensors[f"candidate_selector.{name}_codebook"] = codebook
    tensors.matrix("candidate_selector.hidden_projection", RANK, WIDTH)
    own = {"conv_kernel_size": taps, "conv_group_size": group}
    own |= {"selector_rank": RANK, "selector_top_k": 16}
    return config | {
        "architectures": ["DFlash2DraftModel"],
        "dflash_config": config["dflash_config"] | own,
    }


def eagle(tensors):
    tensors.layer("layers.0.")
    del tensors["layers.0.input_layernorm.weight"]
    tensors.matrix("fc", WIDTH, 2 * WIDTH)
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    return QWEN3 | llama | {"num_hidden_layers": 1}


def write_checkpoints(root):
    tiny_models.write_checkpoints(root)
    for seed, build in enumerate((qwen3_5, dflash2, eagle), 7):
        tensors = Tensors(seed)
        save_checkpoint(root / build.__name__, build(tensors), tensors, build is qwen3_5)
    return root
