"""YAML within limits. A few lines of aliases can stand for gigabytes."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ...errors import UsageError
from ...utils.files import read_text

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1 << 20, 20_000, 32


class _Size(NamedTuple):
    """Of a node, with its aliases written out."""

    values: int
    characters: int
    depth: int


class Loader(yaml.SafeLoader):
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
                f"{where}: with its aliases written out, the file has over {MAX_VALUES:,} values "
                f"or {MAX_BYTES >> 20} MiB of text. Use fewer."
            )
