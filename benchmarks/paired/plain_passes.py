"""As a `--worker-extension-cls`, this takes the 8-bit draft pass from a gateway on a CPU."""

from importlib import import_module


class Extension:
    pass


# A running gateway has the package under its installed name.
vars(import_module("draftgate.cpu.draft_model.quick"))["apply"] = lambda: None
