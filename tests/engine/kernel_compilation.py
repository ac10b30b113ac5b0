"""Compile our kernels for a GPU that need not be here, and print each binary's size.

The arguments are those that `Tables` passes, at the sizes of a real deployment.
"""

import inspect
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from app.speculation.lookup.kernels import tables
from app.speculation.sampled import candidates, truncation

TARGETS = {"gfx942": GPUTarget("hip", "gfx942", 64), "sm90": GPUTarget("cuda", 90, 32)}


class Compiling:
    """Stands in for a kernel, and compiles it where it would be launched."""

    def __init__(self, kernel, target, sizes):
        self.kernel, self.target, self.sizes = kernel, target, sizes

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **options):
        values = inspect.signature(self.kernel.fn).bind(*args).arguments
        constants = {p.name: values[p.name] for p in self.kernel.params if p.is_constexpr}
        signature = {
            name: "constexpr" if name in constants else mangle_type(value)
            for name, value in values.items()
        }
        source = ASTSource(self.kernel, signature, constants)
        self.sizes[source.name] = len(triton.compile(source, self.target, options).kernel)


if __name__ == "__main__":
    sizes = {}
    for name in ("index_requests", "share_answer", "merge_drafts"):
        setattr(tables, name, Compiling(getattr(tables, name), TARGETS[sys.argv[1]], sizes))
    histories = torch.zeros(2, 131072, dtype=torch.int32)
    tables.Tables(histories, histories[:, 0], 151936, 24, tables.Ring()).warm_up()
    truncation.truncate_rows = Compiling(truncation.truncate_rows, TARGETS[sys.argv[1]], sizes)
    logits = torch.zeros(2, 151936, dtype=torch.bfloat16)
    truncation.truncate(logits, torch.arange(2), torch.zeros(3, 2))
    candidates.walk_rows = Compiling(candidates.walk_rows, TARGETS[sys.argv[1]], sizes)
    ids, floats = torch.zeros(2, 7, 16, dtype=torch.int64), torch.zeros(2)
    candidates.walk(floats, ids, floats, 2, ids, ids.int(), floats, ids, ids, None, False)
    print(json.dumps(sizes))
