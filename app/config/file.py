"""Read a deployment file, or the flat YAML of `vllm serve --config`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from drafters import vllm_names

from ..errors import UsageError
from ..utils.files import read_text
from ..utils.text import nearest, suggest
from .deployment import Server
from .layers import METHOD, Layer, flag_of, option_name

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1 << 20, 20_000, 32
_SECTIONS = ("drafter", "engine", "server")
# No vLLM option has a name like these, so even a misspelt one tells the two formats apart.
_MARKS = ("version", *_SECTIONS)
_OWN_TEXTS = ("preset", "method", "api_key_file", "record")


class _Entry(NamedTuple):
    name: str
    value: Any
    origin: str
    node: yaml.Node


class _Size(NamedTuple):
    """The size of a node with its aliases expanded."""

    values: int
    characters: int
    depth: int


class _Document(yaml.SafeLoader):
    """YAML that keeps each key's line. It is bounded, since aliases can expand to gigabytes."""

    def __init__(self, path: Path) -> None:
        super().__init__(read_text(path, "config file", MAX_BYTES))
        self._path = path
        self._sizes: dict[yaml.Node, _Size] = {}
        self._depth = self._values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        line = self.peek_event().start_mark.line + 1  # type: ignore[no-untyped-call]
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        self._values += 1
        self._check(_Size(self._values, 0, self._depth), line)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if not is_alias:
            self._sizes[node] = self._size(node)
        elif node not in self._sizes:
            raise UsageError(f"{self._path}, line {line}: this alias contains itself. Remove it.")
        self._check(self._sizes[node], line)
        return node

    def _size(self, node: yaml.Node) -> _Size:
        if isinstance(node, yaml.ScalarNode):
            return _Size(1, len(node.value), 1)
        pairs = node.value if isinstance(node, yaml.MappingNode) else [node.value]
        parts = [self._sizes[part] for pair in pairs for part in pair]
        return _Size(
            1 + sum(part.values for part in parts),
            sum(part.characters for part in parts),
            1 + max((part.depth for part in parts), default=0),
        )

    def _check(self, size: _Size, line: int) -> None:
        where = f"{self._path}, line {line}"
        if size.depth > MAX_DEPTH:
            raise UsageError(f"{where}: this is nested more than {MAX_DEPTH} deep. Flatten it.")
        if size.values > MAX_VALUES or size.characters > MAX_BYTES:
            raise UsageError(
                f"{where}: with its aliases expanded, the file has over {MAX_VALUES:,} values "
                f"or {MAX_BYTES >> 20} MiB of text. Make it smaller."
            )

    def entries(self, node: yaml.MappingNode) -> Iterator[_Entry]:
        own = [pair for pair in node.value if pair[0].value != "<<"]
        own_names = {option_name(key.value) for key, _ in own}
        self.flatten_mapping(node)
        for pair in node.value:
            key, value = pair
            name = option_name(key.value)
            if pair in own or name not in own_names:  # A mapping's own key beats a `<<` merge.
                origin = f"{self._path}, line {key.start_mark.line + 1}"
                yield _Entry(name, self._value(name, value), origin, value)

    def _value(self, name: str, node: yaml.Node) -> Any:
        """A text option keeps its text. To YAML, 0123456 is octal, 3.10 is 3.1 and `no` false."""
        if isinstance(node, yaml.SequenceNode) and _is_text(name):
            return [self._value(name, item) for item in node.value]
        if isinstance(node, yaml.ScalarNode) and _is_text(name):
            kind = node.tag.rpartition(":")[2]
            # A key that a template left blank is a mistake, while other blanks mean unset.
            blank_key = name.startswith("api_key") and not node.value
            # vLLM takes `hf_token: true` for the stored token.
            switch = kind == "bool" and name == "hf_token"
            if blank_key or (kind in ("int", "float", "bool", "timestamp") and not switch):
                return node.value
        return self.construct_object(node, deep=True)


def _is_text(name: str) -> bool:
    spellings = (flag_of(name), f"drafter.{name}")
    return name in _OWN_TEXTS or any(map(vllm_names.is_text, spellings))


def read_file(path: Path) -> Layer:
    try:
        return _read(path)
    except (yaml.YAMLError, ValueError) as error:  # ValueError: a date such as 2026-13-01.
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UsageError(
            f"{where}: this is not valid YAML ({problem}). "
            "Check the quotes and colons, and indent with spaces."
        ) from error


def _read(path: Path) -> Layer:
    document = _Document(path)
    if not isinstance(root := document.get_single_node(), yaml.MappingNode):
        raise UsageError(
            f"{path} holds no settings. "
            "Write one `key: value` to a line, such as `model: Qwen/Qwen3-8B`."
        )
    # As in Compose, a key that begins with `x-` is only a place for anchors.
    entries = [one for one in document.entries(root) if not one.name.startswith("x_")]
    layer = Layer()
    if not any(nearest(entry.name, _MARKS, cutoff=0.8) for entry in entries):
        # As in vLLM, the last of a repeated key wins.
        for entry in {entry.name: entry for entry in entries}.values():
            _set_option(document, layer, entry)
        return layer

    # The version is checked first, because a later format's keys would all look misspelt.
    for entry in entries:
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
    return suggest(name, ("model", "preset", *_MARKS), otherwise)
