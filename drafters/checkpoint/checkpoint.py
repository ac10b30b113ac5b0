"""Read a checkpoint's config and tensor names, in any of the usual layouts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from drafters.checkpoint.source import Broken, Source, Unreadable, read_json

# Where the language model's own dimensions are, if not at the top level.
_LANGUAGE_MODEL = (
    "thinker_config",
    "text_config",
    "llm_config",
    "language_config",
    "transformer_layer_config",
)
# Where a drafter keeps its method's settings, if not at the top level.
_METHOD = ("dflash_config", "eagle_config", "dspark_config", "mtp_config", "speculators_config")
_INDEX = "model.safetensors.index.json"
# Mistral's params.json has names of its own for these. vLLM renames them in the same way.
_MISTRAL_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "quantization": "quantization_config",
}


def _merged(base: Any, overrides: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(overrides, Mapping)):
        return overrides
    return {**base, **{key: _merged(base.get(key), value) for key, value in overrides.items()}}


def _mistral_config(source: Source) -> dict[str, Any] | None:
    params = read_json(source, "params.json")
    if not params or type(params.get("dim")) is not int:
        return None
    config = {_MISTRAL_KEYS.get(key, key): value for key, value in params.items()}
    return config | ({"rope_parameters": {"rope_type": "yarn"}} if params.get("yarn") else {})


def load_checkpoint(
    source: Source, overrides: Mapping[str, Any] | None = None, *, mistral_format: bool = False
) -> "Checkpoint":
    config = read_json(source, "config.json")
    if config is None and mistral_format:
        config = _mistral_config(source)
    if config is None:
        if any(name == "params.json" or name.endswith(".gguf") for name in source.names()):
            raise Unreadable(f"{source.name} is in a format that has no config.json.")
        raise Broken(f"{source.name} has no config.json. Name the folder that holds one.")
    checkpoint = Checkpoint(_merged(config, overrides or {}), source)
    for key in ("hidden_size", "vocab_size", "num_hidden_layers"):
        if not isinstance(value := checkpoint.get(key), int | None):
            raise Broken(f"config.json of {source.name} gives {key} as {value!r}. Write a number.")
    return checkpoint


@dataclass(frozen=True)
class HfConfig:
    """A model's config: the contents of its config.json, or vLLM's `hf_config.to_dict()`."""

    config: Mapping[str, Any]

    @cached_property
    def sections(self) -> list[Mapping[str, Any]]:
        """The language model's section is first, since a multimodal top level may repeat keys."""
        sections = [self.config]
        for name in _LANGUAGE_MODEL:
            if isinstance(inner := sections[0].get(name), Mapping):
                sections.insert(0, inner)
        return sections + [s for name in _METHOD if isinstance(s := self.config.get(name), Mapping)]

    def get(self, *keys: str) -> Any:
        """The value of the first of `keys` that any section sets."""
        values = (section.get(key) for key in keys for section in self.sections)
        return next((value for value in values if value is not None), None)

    def number(self, *keys: str) -> int | None:
        value = self.get(*keys)
        return value if type(value) is int and 0 <= value < 2**40 else None

    def section(self, *keys: str) -> Mapping[str, Any]:
        value = self.get(*keys)
        return value if isinstance(value, Mapping) else {}

    def items(self, *keys: str) -> list[Any]:
        value = self.get(*keys)
        return value if isinstance(value, list) else []

    @property
    def kind(self) -> str:
        """Every name that the config gives itself, in lower case."""
        keys = ("speculators_model_type", "algorithm", "architectures", "model_type")
        names = (section.get(key) for section in self.sections for key in keys)
        return " ".join(str(name) for name in names if name).lower()

    @property
    def marks(self) -> str:
        """`kind` and the config's keys, which often identify a model when its names do not."""
        return " ".join([self.kind, *(key for section in self.sections for key in section)])

    @property
    def hidden_size(self) -> int | None:
        return self.number("hidden_size", "n_embd", "d_model")

    @property
    def num_layers(self) -> int | None:
        return self.number("num_hidden_layers", "n_layer", "num_layers")

    @property
    def head_size(self) -> int:
        heads = self.number("num_attention_heads") or 1
        return self.number("head_dim") or (self.hidden_size or 0) // heads

    @property
    def is_speculators(self) -> bool:
        """Whether it is in the format of vLLM's `speculators` library."""
        return "speculators_config" in self.config


@dataclass(frozen=True)
class Checkpoint(HfConfig):
    source: Source

    def __str__(self) -> str:
        return self.source.name

    @cached_property
    def tensor_files(self) -> Mapping[str, str]:
        """The file that holds each tensor. As in vLLM, an index decides which files count."""
        names = self.source.names()
        index = read_json(self.source, _INDEX) if _INDEX in names else None
        if index and isinstance(files := index.get("weight_map"), Mapping):
            return {name: str(file) for name, file in files.items()}
        shards = [name for name in names if name.endswith(".safetensors") and "/" not in name]
        if not shards:
            raise Unreadable(f"{self} has no safetensors files here.")
        return {name: file for file in shards for name in self.source.tensor_bytes(file)}

    def weight_bytes(self, wanted: Callable[[str], bool] = lambda _: True) -> int:
        files = {file for name, file in self.tensor_files.items() if wanted(name)}
        sizes = (item for file in files for item in self.source.tensor_bytes(file).items())
        return sum(size for name, size in sizes if wanted(name))
