"""On the PYTHONPATH, this has `auto` change K in every step, in whichever process steers.

So the real policy does not run in the tests that use it, unless the gateway's folder has a file
named `real-policy`. The other file names below each turn on another fault or observation.
"""

import itertools
import json
import zlib
from functools import cache
from pathlib import Path

from draftgate.cpu.policy.low_acceptance import LowAcceptanceFilter
from draftgate.patching import tools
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
    if hasattr(module, "attention_conv"):  # A layer of DFlash2.
        Path("block-size").write_text(str(module.attention_conv.block_size))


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


def describe_tensors(worker):
    """Checksums of the target and of the drafter's own weights, and where the latter lie."""
    import torch

    def tensors(model):
        for prefix, module in model.named_modules():
            derived = {k: v for k, v in vars(module).items() if "weight" in k or "_bias" in k}
            for name, tensor in (module._parameters | derived).items():
                if torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.numel():
                    yield f"{prefix}.{name}", tensor

    def checksum(tensor):
        return zlib.crc32(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy())

    def is_stale(layer):
        """On a CPU, a layer multiplies by a packed copy of its weight."""
        ones = layer.weight.new_ones(1, layer.weight.shape[1])
        product = layer.cpu_linear(ones, layer.weight, None)
        return not torch.allclose(product, ones @ layer.weight.T, rtol=0.02, atol=0.02)

    drafter = worker.model_runner.get_draft_model()
    target = dict(tensors(worker.get_model()))
    theirs = {tensor.data_ptr() for tensor in target.values()}
    # vLLM makes some tensors of zeros, which no checkpoint fills.
    own = {n: t for n, t in tensors(drafter) if t.data_ptr() not in theirs and t.any()}
    layers = [(n, m) for n, m in drafter.named_modules() if getattr(m, "cpu_linear", None)]
    notes = {
        "target": {name: checksum(tensor) for name, tensor in target.items()},
        "drafter": {name: checksum(tensor) for name, tensor in own.items()},
        "addresses": {name: tensor.data_ptr() for name, tensor in own.items()},
        "stale": [name for name, layer in layers if layer.weight.numel() and is_stale(layer)],
    }
    if quick := getattr(drafter, "quick_llama", None):
        notes["drafter"]["8 bits"] = zlib.crc32(quick.weights.layers[0].qkv[0])
    return notes


def watch_swaps(worker_class):
    before, save, end = {}, worker_class.draftgate_save_drafter, worker_class.draftgate_end_swap
    load = worker_class._load_drafter

    def save_and_note(self):
        if Path("note-tensors").exists():
            before[self] = describe_tensors(self)
        return save(self)

    def end_and_note(self, keep):
        error = end(self, keep)
        if Path("note-tensors").exists():
            notes = {"before": before[self], "after": describe_tensors(self)}
            name = f"tensors-{self.parallel_config.data_parallel_index}-{self.rank}.json"
            Path(name).write_text(json.dumps(notes))
        return error

    def load_or_fail(self, weights, tensors):
        if Path(f"fail-swap-on-rank-{self.rank}").exists():
            last = max(name for name in tensors if "down_proj" in name)
            tensors = tensors | {last: tensors[last][:3, :3]}
        load(self, weights, tensors)

    worker_class.draftgate_save_drafter, worker_class.draftgate_end_swap = (
        save_and_note,
        end_and_note,
    )
    worker_class._load_drafter = load_or_fail


def extend(theirs, *ours, real=tools.extend):
    """The worker's module imports vLLM, so it is changed only once it is in use."""
    for one in ours:
        if one.__name__ == "SwappingWorker":
            watch_swaps(one)
    return real(theirs, *ours)


tools.extend = extend
