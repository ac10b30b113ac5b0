"""A tiny random PaliGemma. A text model would refuse an image before its URL mattered."""

import json

import torch
from safetensors.numpy import load_file, save_file
from transformers import PaliGemmaConfig, PaliGemmaForConditionalGeneration

from app.measure.gpu_test.offline.tiny_models import VOCABULARY, write_tokenizer

SIDE = 8
# vLLM imports Pixtral's image code for any vision model. It needs torchvision, which we leave out.
WITHOUT_PIXTRAL = """\
import sys, types
sys.modules["transformers.models.pixtral.image_processing_pixtral"] = types.SimpleNamespace(
    _num_image_tokens=None
)
"""


def write_vision_model(folder):
    """The folder must also be on PYTHONPATH."""
    layer = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    layer |= {"num_attention_heads": 1}
    text = {"model_type": "gemma", "num_key_value_heads": 1, "head_dim": 64, "eos_token_id": 1}
    text |= {"vocab_size": len(VOCABULARY) + 1, "max_position_embeddings": 512}
    vision = {"model_type": "siglip_vision_model", "image_size": SIDE, "patch_size": SIDE // 2}
    config = PaliGemmaConfig(
        text_config=layer | text | {"initializer_range": 0.3},
        vision_config=layer | vision | {"vision_use_head": False},
        image_token_index=len(VOCABULARY),
        projection_dim=64,
        hidden_size=64,
    )
    torch.manual_seed(0)
    PaliGemmaForConditionalGeneration(config).save_pretrained(folder)
    weights = load_file(
        folder / "model.safetensors"
    )  # vLLM wants the published checkpoints' names.
    renamed = {
        k.replace("vision_tower", "vision_tower.vision_model"): v for k, v in weights.items()
    }
    save_file(renamed, folder / "model.safetensors")

    write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    files = {
        "tokenizer_config.json": tokenizer | {"bos_token": "<unk>", "pad_token": "<unk>"},
        "preprocessor_config.json": {
            "processor_class": "PaliGemmaProcessor",
            "image_processor_type": "SiglipImageProcessor",
            "image_seq_length": 4,
            "size": {"height": SIDE, "width": SIDE},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "sitecustomize.py").write_text(WITHOUT_PIXTRAL)
    return folder
