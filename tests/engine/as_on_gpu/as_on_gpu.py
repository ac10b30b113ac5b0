"""A vLLM plug-in for the V2 runner: a CPU schedules asynchronously if asked, and grammars work.

A file in the gateway's folder turns each of the other changes on.
"""

import itertools
from pathlib import Path

import triton.language as tl
from draftgate.engine.worker.lookup.tables import Tables
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.core.kv_cache_manager import KVCacheManager

ALLOCATIONS = itertools.count(1)


def keep_asynchronous(cls, config, real=CpuPlatform.check_and_update_config.__func__):
    asked = config.scheduler_config.async_scheduling
    real(cls, config)
    config.scheduler_config.async_scheduling = asked


def create_splat(self, kind, scalar, real=InterpreterBuilder.create_splat):
    """The interpreter gives a comparison its operands' type, which breaks vLLM's grammar kernel."""
    if scalar.data.dtype == bool:
        scalar = TensorHandle(scalar.data, tl.int1)
    return real(self, kind, scalar)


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
    Tables.merge = merge
    KVCacheManager.allocate_slots = allocate_slots
