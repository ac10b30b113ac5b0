"""On the PYTHONPATH, this has `auto` change K in every step, in whichever process steers.

So the real policy does not run in the tests that use it, unless the gateway's folder has a file
named `real-policy`. The other file names below each turn on another fault or observation.
"""

import itertools
from functools import cache
from pathlib import Path

from draftgate.cpu.policy.low_acceptance import LowAcceptanceFilter
from draftgate.speculation.lookup.planning.cost_model import StepCostModel
from draftgate.speculation.lookup.search import Search
from draftgate.speculation.policy import Steering
from draftgate.speculation.policy.policy import Policy

# K as a share of max K: one and two steps at K=0, and changes both up and down.
SHARES = itertools.cycle([1, 0, 0.3, 1, 0.6, 0, 0, 0.6, 0.3])


def choose(self, batch, real=Policy.choose):
    if Path("fail-policy").exists():
        raise ZeroDivisionError
    if Path("real-policy").exists():
        return real(self, batch)
    self._exploration = None  # The real policy may have been cut off in a shadow draft.
    if Path("shadow-draft").exists():
        self._drafter.request_shadow_draft()
        return 0
    return round(next(SHARES) * self._k_values[-1])


def break_even(self):
    return 0.6 if Path("costly-tokens").exists() else 0


def seconds_with_drafts(self, shape, drafts, real=StepCostModel.seconds_with_drafts):
    """With free tokens every draft is verified in full, and only the drafter's passes cost."""
    if Path("free-tokens").exists():
        return 0 * drafts + 1.0 + shape.passes / 2
    return real(self, shape, drafts)


def seconds(self, shape, real=StepCostModel.seconds):
    return 1.0 + shape.passes / 2 if Path("free-tokens").exists() else real(self, shape)


def after(self, *args, real=Search.after):
    if Path("fail-lookup").exists():
        raise ZeroDivisionError
    return real(self, *args)


def note_layer(module, _):
    if hasattr(module, "layer_name") and (file := Path("note-layers")).exists():
        with file.open("a") as notes:
            print(module.layer_name, file=notes)


@cache
def watch_layers():
    import torch

    torch.nn.modules.module.register_module_forward_pre_hook(note_layer)


def pin(self, k, real=Steering.pin):
    if Path("note-layers").exists():
        watch_layers()
    real(self, k)


Policy.choose, LowAcceptanceFilter.break_even, Steering.pin = choose, break_even, pin
StepCostModel.seconds_with_drafts, StepCostModel.seconds, Search.after = (
    seconds_with_drafts,
    seconds,
    after,
)
