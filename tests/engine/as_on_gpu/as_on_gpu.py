"""A vLLM plug-in for the V2 runner: a CPU schedules asynchronously if asked, and grammars work.

A file in the gateway's folder turns each of the other changes on.
"""

import dataclasses
import itertools
from pathlib import Path

import triton.language as tl
from draftgate.engine.worker.lookup.tables import Tables
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.core.kv_cache_manager import KVCacheManager

ALLOCATIONS = itertools.count(1)
PATCHED_MODULES = set()


def keep_asynchronous(cls, config, real=CpuPlatform.check_and_update_config.__func__):
    asked = config.scheduler_config.async_scheduling
    real(cls, config)
    config.scheduler_config.async_scheduling = asked


def create_splat(self, kind, scalar, real=InterpreterBuilder.create_splat):
    """The interpreter gives a comparison its operands' type, which breaks vLLM's grammar kernel."""
    if scalar.data.dtype == bool:
        scalar = TensorHandle(scalar.data, tl.int1)
    return real(self, kind, scalar)


def launch(self, *args, real=GridExecutor.__call__, **kwargs):
    PATCHED_MODULES.clear()
    return real(self, *args, **kwargs)


def patch_lang(function, real=interpreter._patch_lang):
    """The interpreter patches triton.language anew for every call in a kernel. Once is enough."""
    if function.__module__ in PATCHED_MODULES:
        return None
    PATCHED_MODULES.add(function.__module__)
    return real(function)


def merge(self, *args, real=Tables.merge):
    if Path("fail-lookup").exists():
        raise ZeroDivisionError
    return real(self, *args)


def allocate_slots(self, *args, real=KVCacheManager.allocate_slots, **kwargs):
    """Now and then the cache is full, so the scheduler preempts a request."""
    if Path("no-room").exists() and next(ALLOCATIONS) % 11 == 0:
        return None
    return real(self, *args, **kwargs)


def register():
    CpuPlatform.check_and_update_config = classmethod(keep_asynchronous)
    InterpreterBuilder.create_splat = create_splat
    GridExecutor.__call__, interpreter._patch_lang = launch, patch_lang
    # It computes an overflow check for all integer arithmetic, and reads it only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    Tables.merge = merge
    KVCacheManager.allocate_slots = allocate_slots
