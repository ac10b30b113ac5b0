"""Read a deployment file, or the flat YAML of `vllm serve --config`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from drafters import vllm_names

from ...errors import UsageError
from ...utils.text import nearest, suggest
from ..deployment import Deployment, Server
from .bounded_yaml import Loader
from .layer import METHOD, Layer, flag_of, option_name

_SECTIONS = ("drafter", "engine", "server")
# No vLLM option is named anything like these, so even a misspelt one tells the formats apart.
_MARKS = ("version", *_SECTIONS)
_OWN_TEXTS = ("preset", "method", "api_key_file", "record")


@dataclass(frozen=True)
class _Entry:
    name: str
    value: Any
    origin: str
    node: yaml.Node


class _Document:
    """YAML that keeps the line of each key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.loader = Loader(path)
        self.root = self.loader.get_single_node()

    def entries(self, node: yaml.MappingNode) -> Iterator[_Entry]:
        own = [pair for pair in node.value if pair[0].value != "<<"]
        own_names = {option_name(key.value) for key, _ in own}
        self.loader.flatten_mapping(node)
        for pair in node.value:
            key, value = pair
            name = option_name(key.value)
            if pair in own or name not in own_names:  # A key beats one merged in with `<<`.
                origin = f"{self.path}, line {key.start_mark.line + 1}"
                yield _Entry(name, self._value(name, value), origin, value)

    def _value(self, name: str, node: yaml.Node) -> Any:
        """A text option keeps its text. To YAML, 0123456 is octal, 3.10 is 3.1 and `no` false."""
        if isinstance(node, yaml.SequenceNode) and _is_text(name):
            return [self._value(name, item) for item in node.value]
        if isinstance(node, yaml.ScalarNode) and _is_text(name):
            kind = node.tag.rpartition(":")[2]
            # A key that a template left blank is a mistake, where any other blank is not set.
            blank_key = name.startswith("api_key") and not node.value
            # vLLM takes `hf_token: true` for the stored token.
            switch = kind == "bool" and name == "hf_token"
            if blank_key or (kind in ("int", "float", "bool", "timestamp") and not switch):
                return node.value
        return self.loader.construct_object(node, deep=True)


def _is_text(name: str) -> bool:
    spellings = (flag_of(name), f"drafter.{name}")
    return name in _OWN_TEXTS or any(map(vllm_names.is_text, spellings))


def read_file(path: Path) -> Layer:
    try:
        return _read(_Document(path))
    except (yaml.YAMLError, ValueError) as error:  # ValueError: a date such as 2026-13-01.
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UsageError(
            f"{where}: this is not valid YAML ({problem}). "
            "Check the quotes and colons, and indent with spaces."
        ) from error


def _read(document: _Document) -> Layer:
    if not isinstance(document.root, yaml.MappingNode):
        raise UsageError(
            f"{document.path} holds no settings. "
            "Write one `key: value` to a line, such as `model: Qwen/Qwen3-8B`."
        )
    # As in Compose, a key that begins with `x-` is only a place for anchors.
    entries = [one for one in document.entries(document.root) if not one.name.startswith("x_")]
    layer = Layer()
    if not any(nearest(entry.name, _MARKS, cutoff=0.8) for entry in entries):
        # As in vLLM, the last of a repeated key wins.
        for entry in {entry.name: entry for entry in entries}.values():
            _set_option(document, layer, entry)
        return layer

    for entry in entries:  # First, because a later format's keys would all look misspelt.
        if entry.name == "version" and str(entry.value) not in ("1", "1.0"):
            raise UsageError(
                f"{entry.origin}: this Draftgate reads format version 1, not {entry.value!r}. "
                "Upgrade Draftgate, or write `version: 1`."
            )
    for entry in entries:
        if entry.name in ("model", "preset"):
            layer.set((entry.name,), entry.value, entry.origin)
        elif entry.name in _SECTIONS:
            _set_section(document, layer, entry)
        elif entry.name != "version":
            raise UsageError(f"{entry.origin}: unknown key {entry.name!r}. {_place(entry.name)}")
    return layer


def _set_section(document: _Document, layer: Layer, section: _Entry) -> None:
    if section.name == "drafter" and (isinstance(section.value, str) or section.value is False):
        layer.set(METHOD, section.node.value, section.origin)  # YAML reads `off` as false.
    elif isinstance(section.node, yaml.MappingNode):
        for entry in document.entries(section.node):
            if section.name == "engine":
                _set_option(document, layer, entry)
            else:
                layer.set((section.name, entry.name), entry.value, entry.origin)
    elif section.value is not None:
        raise UsageError(
            f"{section.origin}: `{section.name}` is a section. "
            "Put its `key: value` settings on indented lines below it."
        )


def _set_option(document: _Document, layer: Layer, entry: _Entry) -> None:
    if entry.name == "speculative_config" and isinstance(entry.node, yaml.MappingNode):
        for inner in document.entries(entry.node):
            layer.set(("drafter", inner.name), inner.value, inner.origin)
    else:
        layer.set_option(entry.name, entry.value, entry.origin)


def _place(name: str) -> str:
    if name in Server.model_fields:
        return "It belongs under `server`."
    if name in ("method", "num_speculative_tokens", "lookup", "max_lookup_tokens"):
        return "It belongs under `drafter`."
    otherwise = "An option of `vllm serve` belongs under `engine`."
    return suggest(name, Deployment.model_fields, otherwise)
