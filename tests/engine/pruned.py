"""A quick drafter for a real model: the model itself, without some of its middle layers."""

import json
import re
import shutil


def write_pruned(source, folder, dropped):
    from safetensors.torch import load_file, save_file  # Importing torch takes seconds.

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((source / "config.json").read_text())
    kept = [str(n) for n in range(config["num_hidden_layers"]) if n not in dropped]
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": len(kept)}))
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if not (layer := re.fullmatch(r"model\.layers\.(\d+)(\..*)", name)):
            tensors[name] = tensor
        elif layer[1] in kept:
            tensors[f"model.layers.{kept.index(layer[1])}{layer[2]}"] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
