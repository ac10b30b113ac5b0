"""On the PYTHONPATH, this has `auto` change K in every step, in whichever process steers.

A file in the gateway's folder asks for something else.
"""

import itertools
from functools import cache
from pathlib import Path

from draftgate.control import Choice, Steering
from draftgate.control.lookup.prices import Prices
from draftgate.control.lookup.search import Search
from draftgate.control.policy import Policy

# As shares of the ceiling. Rests of one and of two steps, and steps both up and down.
SHARES = itertools.cycle([1, 0, 0.3, 1, 0.6, 0, 0, 0.6, 0.3])


def choose(self, load, real=Policy.choose):
    if Path("fail-policy").exists():
        raise ZeroDivisionError
    if Path("audition").exists():
        return Choice(0, audition=True)
    if Path("real-policy").exists():
        return real(self, load)
    return Choice(round(next(SHARES) * self._choices[-1]))


def break_even(self):
    return 0.6 if Path("dear-tokens").exists() else 0


def with_drafts(self, work, drafts, real=Prices.with_drafts):
    """With free tokens every draft is verified in full, and only the drafter's passes cost."""
    if Path("free-tokens").exists():
        return 0 * drafts + 1.0 + work.passes / 2
    return real(self, work, drafts)


def seconds(self, work, real=Prices.seconds):
    return 1.0 + work.passes / 2 if Path("free-tokens").exists() else real(self, work)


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


def pin(self, tokens, real=Steering.pin):
    if Path("note-layers").exists():
        watch_layers()
    real(self, tokens)


Policy.choose, Policy.break_even, Steering.pin = choose, break_even, pin
Prices.with_drafts, Prices.seconds, Search.after = with_drafts, seconds, after
