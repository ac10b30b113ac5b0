"""Look for what a patch relies on in a package's source, which is read and not imported."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

Version = tuple[int, int]
OLDEST, NEWEST = (0, 0), (99, 0)


@dataclass(frozen=True)
class Target:
    module: str
    # What the module must define or import, as `name`, `Class.attribute` or `Class.method(a b *c)`.
    # There `a` and `b` are the first parameters after `self`, and `c` may stand anywhere.
    names: Sequence[str] = ()
    # What its source must hold, such as a call of a method that the patch replaces.
    texts: Sequence[str] = ()
    since: Version = OLDEST
    until: Version = NEWEST

    def missing(self, vllm: Path | None = None) -> list[str]:
        """What is not there. `vllm` is the folder of a release other than the installed one."""
        if (path := _find(self.module, vllm)) is None:
            return [self.module]
        source, definitions = _read(path)
        names = [name for name in self.names if not _is_defined(name, definitions)]
        texts = [repr(text) for text in self.texts if text not in source]
        return [f"{what} in {self.module}" for what in (*names, *texts)]


def _find(module: str, vllm: Path | None) -> Path | None:
    package, *parts = module.split(".")
    if package != "vllm" or vllm is None:
        if (spec := find_spec(package)) is None or spec.origin is None:
            return None
        if not parts:
            return Path(spec.origin)
        stem = Path(spec.origin).parent.joinpath(*parts)
    else:
        stem = vllm.joinpath(*parts)
    return next((p for p in (stem / "__init__.py", stem.with_suffix(".py")) if p.is_file()), None)


@cache
def _read(path: Path) -> tuple[str, dict[str, list[str]]]:
    source = path.read_text(encoding="utf-8")
    return source, dict(_definitions(ast.parse(source), ""))


def _definitions(scope: ast.AST, prefix: str) -> Iterator[tuple[str, list[str]]]:
    """Each dotted name, with its parameters if it is a function."""
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.ClassDef(name):
                yield prefix + name, []
                yield from _definitions(node, f"{prefix}{name}.")
            case ast.FunctionDef(name, args) | ast.AsyncFunctionDef(name, args):
                yield from ((prefix + one, []) for one in _instance_attributes(node) if prefix)
                parameters = [one.arg for one in (*args.posonlyargs, *args.args, *args.kwonlyargs)]
                yield prefix + name, [one for one in parameters if one not in ("self", "cls")]
            case ast.Name(name, ast.Store()) | ast.alias(name, None) | ast.alias(_, str(name)):
                yield prefix + name, []
            case _:
                yield from _definitions(node, prefix)


def _instance_attributes(method: ast.AST) -> Iterator[str]:
    for node in ast.walk(method):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def _is_defined(declared: str, definitions: dict[str, list[str]]) -> bool:
    name, _, listed = declared.removesuffix(")").partition("(")
    if (parameters := definitions.get(name)) is None:
        return False
    first = [word for word in listed.split() if not word.startswith("*")]
    anywhere = {word[1:] for word in listed.split() if word.startswith("*")}
    return parameters[: len(first)] == first and anywhere <= set(parameters)
