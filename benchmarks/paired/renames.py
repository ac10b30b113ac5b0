"""More code edits than the built-in eight, which are too few for a narrow interval."""

import ast
import random
import sysconfig
from pathlib import Path

from app.workloads import Conversation

_COUNT = 24
# About the size of the built-in ones.
_CHARACTERS = range(250, 400)


def renames() -> list[Conversation]:
    """Each asks to rename a parameter in a function of Python's own library."""
    tasks = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.args.args:
                code, name = ast.unparse(node), node.args.args[0].arg
                if (
                    len(code) in _CHARACTERS
                    and not ast.get_docstring(node)
                    and code.count(name) > 2
                ):
                    tasks.append(
                        f"Rename the variable `{name}` to `source` in this code, and reply with "
                        f"the whole updated code.\n\n```python\n{code}\n```"
                    )
    return [[{"role": "user", "content": task}] for task in random.Random(0).sample(tasks, _COUNT)]
