"""Swap a running engine's drafter, and look at every rank's tensors. It needs `moving`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import torch
from safetensors.torch import load_file, save_file

from tests.engine.gateway import ADMIN_KEY


def put(gateway, **body):
    return gateway.http.put("/admin/drafter", json=body, headers={"x-api-key": ADMIN_KEY})


def shown(gateway):
    return gateway.http.get("/admin/drafter", headers={"x-api-key": ADMIN_KEY}).json()


def edited(checkpoint, folder, edit):
    """A copy of the checkpoint, after `edit` has changed its dictionary of tensors."""
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    edit(tensors := load_file(checkpoint / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def scrambled(checkpoint, folder, kept=()):
    """Every weight differs, except those with one of the words of `kept` in their names."""

    def scramble(tensors):
        random = torch.Generator().manual_seed(0)
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not any(word in name for word in kept):
                noise = torch.randn(tensor.shape, generator=random) * tensor.abs().mean()
                tensors[name] = (tensor + noise).to(tensor.dtype)

    return edited(checkpoint, folder, scramble)


def noted(gateway):
    """By rank, what `moving` noted at the end of the last swap."""
    files = sorted(gateway.server.log.parent.glob("tensors-*.json"))
    return [json.loads(file.read_text()) for file in files]


def assert_swaps_change_only_the_drafter(gateway, original, other, ask):
    """`ask` gives answers that must not change. The original weights serve again afterwards."""
    expected, first, ended = ask(), shown(gateway)["checkpoint"], Event()

    def swap(**body):
        response = put(gateway, **body)
        assert response.status_code == 200, response.text
        checkpoint = response.json()["checkpoint"]
        assert gateway.total("draftgate_drafter_info", checkpoint=checkpoint) == 1
        assert f"The drafter's checkpoint is now {checkpoint}" in gateway.log
        return checkpoint, noted(gateway)

    def keep_asking():
        answers = [ask()]
        while not ended.is_set():
            answers.append(ask())
        return answers

    with gateway.fault("note-tensors"), ThreadPoolExecutor(1) as client:
        during = client.submit(keep_asking)
        try:
            changed, undone = swap(model=str(other)), swap(undo=True)
            redone = swap(undo=True)
            assert ask() == expected
            reloaded = swap(model=str(original))
        finally:
            ended.set()
    assert all(answers == expected for answers in [*during.result(), ask()])
    assert (undone[0], reloaded[0], redone[0]) == (first, first, changed[0]) != (first,) * 3

    assert changed[1]
    for rank, ours in enumerate(changed[1]):
        at_start = ours["before"]
        after = [notes[rank]["after"] for _, notes in (changed, undone, redone, reloaded)]
        assert after[1] == after[3] == at_start
        assert after[2] == after[0]
        # A CUDA graph would go on reading the old address, and the target must not be touched.
        for part in ("addresses", "target"):
            assert after[0][part] == at_start[part] != {}
        same = [
            name for name, sum in at_start["drafter"].items() if after[0]["drafter"][name] == sum
        ]
        assert same == []
        assert [notes["stale"] for notes in after] == [[]] * 4
    return changed[1]
