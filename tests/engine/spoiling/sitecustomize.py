"""On the PYTHONPATH, this makes the gateway's first promotions go wrong, each in its own way."""

import errno
import os

from draftgate.learning.folder import LearningFolder

FAULTS = ["full disk", "bad weights"]


def take(self, index, written, real=LearningFolder.take):
    from safetensors.torch import load_file, save_file

    fault = FAULTS.pop(0) if FAULTS else None
    if fault == "full disk":
        with self._explained():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if fault == "bad weights":  # As if the engine ran the drafter otherwise than the trainer does.
        tensors = load_file(written / "model.safetensors")
        tensors["norm.weight"] *= 0
        save_file(tensors, written / "spoilt")
        (written / "spoilt").replace(written / "model.safetensors")
    return real(self, index, written)


LearningFolder.take = take
