"""A vLLM plug-in for the V2 runner: a CPU schedules asynchronously if asked, and grammars work.

A file in the gateway's folder turns each of the other changes on.
"""

import dataclasses
import itertools
from pathlib import Path
from unittest import mock

import triton.language as tl
from draftgate.speculation.lookup.kernels.tables import Tables
from draftgate.speculation.lookup.merger import DraftMerger
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle
from vllm.distributed import get_tensor_model_parallel_rank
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
    rank = get_tensor_model_parallel_rank()
    if Path("fail-lookup").exists() or Path(f"fail-lookup-on-rank-{rank}").exists():
        raise ZeroDivisionError
    return real(self, *args)


def note(name, line):
    with Path(name).open("a") as notes:
        print(line, file=notes)


def merge_and_note(self, *args, real=DraftMerger.merge):
    drafts = real(self, *args)
    if Path("note-drafts").exists():
        note(f"drafts-{get_tensor_model_parallel_rank()}", drafts.tolist())
    return drafts


def add_kv_checksums(self, output):
    """As a KV connector with checksums does, from vLLM 0.36."""
    if not Path("checksums").exists():
        return output
    from vllm.v1.worker.gpu.async_utils import AsyncKVChecksumOutput

    return AsyncKVChecksumOutput(output, mock.Mock())


def allocate_slots(self, *args, real=KVCacheManager.allocate_slots, **kwargs):
    """Now and then the cache is full, so the scheduler preempts a request."""
    if Path("no-room").exists() and next(ALLOCATIONS) % 11 == 0:
        return None
    return real(self, *args, **kwargs)


class NotingPlugin:
    """An endpoint plug-in, which loads only if VLLM_PLUGINS names it."""

    name, required_tasks = "notes", None

    def attach_router(self, app):
        pass

    async def init_state(self, *_):
        pass

    async def start(self, state):
        note("plugin-notes", "start")

    async def stop(self, state):
        note("plugin-notes", "stop")


def register():
    from vllm.v1.worker.gpu.kv_connector import KVConnector

    CpuPlatform.check_and_update_config = classmethod(keep_asynchronous)
    InterpreterBuilder.create_splat = create_splat
    GridExecutor.__call__, interpreter._patch_lang = launch, patch_lang
    # It computes an overflow check for all integer arithmetic, and reads it only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    Tables.merge, DraftMerger.merge = merge, merge_and_note
    KVConnector.add_kv_checksums = add_kv_checksums
    KVCacheManager.allocate_slots = allocate_slots
