"""A preset, as the weakest source of settings."""

from drafters.base import fold
from drafters.presets import presets

from ...errors import UsageError
from ...utils.text import suggest
from .layer import Layer, Setting


def read_preset(setting: Setting) -> Layer:
    name = fold(str(setting.value))
    if name not in presets():
        advice = suggest(name, presets(), "`draftgate presets` lists them.")
        raise UsageError(f"{setting.origin}: there is no preset called {name!r}. {advice}")
    preset, origin, layer = presets()[name], f"preset {name}", Layer()
    layer.set(("model",), preset.model, origin)
    for section, settings in (("drafter", preset.drafter), ("engine", preset.engine)):
        for key, value in settings.items():
            layer.set((section, key), value, origin)
    return layer
