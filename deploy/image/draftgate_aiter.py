"""Keeps the kernels that AMD's AITER builds in the cache volume.

`install.py` has every Python in the image call `use` as it starts, whatever the entry point is.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path


def use(jit: str, cache: str) -> None:
    """Point AITER at `cache` instead of `jit`, the folder in its own package."""
    if os.environ.get("AITER_JIT_DIR"):
        return
    try:
        if not os.path.isdir(cache):
            _seed(Path(jit), Path(cache))
        usable = os.access(cache, os.W_OK)
    except OSError:
        usable = False
    if not usable:
        os.environ.pop("AITER_JIT_DIR", None)  # AITER fails on an empty value.
        cause = f"Cannot write to {cache}, so AITER builds its kernels again in each container."
        print(f"{cause} Give this user write access to the volume.", file=sys.stderr)
        return
    os.environ["AITER_JIT_DIR"] = cache
    # AITER keeps its FlyDSL kernels in its package whatever AITER_JIT_DIR is.
    if os.path.isdir(flydsl := f"{cache}/flydsl_cache"):
        os.environ.setdefault("FLYDSL_RUNTIME_CACHE_DIR", flydsl)


def _seed(jit: Path, cache: Path) -> None:
    """Link the prebuilt modules into `cache`: AITER looks only there, and would rebuild them."""
    with tempfile.TemporaryDirectory(prefix=".seeding-", dir=cache.parent) as scratch:
        seeded = Path(scratch, "jit")
        seeded.mkdir()
        seeded.chmod(0o775)
        for module in jit.glob("*.so"):
            (seeded / module.name).symlink_to(module)
        if (flydsl := jit / "flydsl_cache").is_dir():
            locks = shutil.ignore_patterns("*.lock")
            shutil.copytree(flydsl, seeded / flydsl.name, ignore=locks, copy_function=os.symlink)
        # AITER's locks are in `build`, and it never breaks a lock from another host name. So
        # `build` stays out of the volume, where a killed container's lock would hang later ones.
        (seeded / "build").symlink_to(jit / "build")
        try:
            seeded.rename(cache)  # Atomic, so no container sees a half-filled cache.
        except OSError:
            if not cache.is_dir():  # Otherwise another container was first.
                raise
