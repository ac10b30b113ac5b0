"""Resolve deployments as on eight MI300X, and give the graphs that vLLM would capture.

It changes vLLM's platform, so it is a process of its own: `python -m tests.engine.mi300x IN OUT`.
Nothing can run on these GPUs, and only `config.json` files are read.
"""

import contextlib
import copy
import json
import logging
import os
import pickle
import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

CARD = SimpleNamespace(
    name="AMD Instinct MI300X",
    gcnArchName="gfx942",
    total_memory=192 << 30,
    multi_processor_count=304,
)


def pretend():
    import torch

    torch.cuda.get_device_properties = lambda *_: CARD
    torch.cuda.get_device_capability = lambda *_: (9, 4)

    # ROCm's platform imports this name, which in the CPU build ends a process without AVX-512.
    sys.modules["vllm._C"] = None

    from vllm import platforms

    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.rocm.RocmPlatform"
    from vllm.platforms.rocm import RocmPlatform

    RocmPlatform.device_count = classmethod(lambda _: 8)
    RocmPlatform.get_device_name = classmethod(lambda *_: CARD.name)
    RocmPlatform.get_device_total_memory = classmethod(lambda *_: CARD.total_memory)
    RocmPlatform.get_global_graph_pool = lambda _: None
    platforms.current_platform = RocmPlatform()

    from vllm.model_executor.models import registry

    from drafters import releases

    registry._run_in_subprocess = lambda inspect: inspect()  # A new process would see a CPU.
    # The multimodal targets import torchvision, which is not installed, and use it only on images.
    for name in ("", ".transforms", ".transforms.v2"):
        sys.modules[f"torchvision{name}"] = mock.MagicMock()
    releases.installed_platform = lambda: "rocm"


def as_in_the_engine_core(config):
    config = pickle.loads(pickle.dumps(config))
    if config.parallel_config.data_parallel_size > 1 and not config.model_config.is_moe:
        config.parallel_config.reconfigure_for_independent_dp_rank()
    config.__post_init__()
    return config


def captured(config):
    """The target's graphs, and the values of K that an autoregressive drafter has graphs for."""
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.gpu import cudagraph_utils as utils
    from vllm.v1.worker.gpu.lora_utils import get_lora_capture_cases

    from app.speculation.config.graphs import SIZED_BY_REQUESTS
    from app.speculation.settings import HookSettings
    from app.speculation.worker import graph_capture

    settings, speculative = config.compilation_config, config.speculative_config
    readers = [import_module(f"vllm.v1.worker.gpu.{name}") for name in graph_capture._READERS]
    lengths, later, options = config.uniform_decode_query_len, 1, {}
    if SIZED_BY_REQUESTS:
        lengths = config.get_decode_cudagraph_query_lens(lengths)
        later = {1: config.scheduler_config.max_num_seqs}
        options = {"decode_request_sizes": config.get_draft_decode_cudagraph_request_sizes()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(utils, "get_pp_group"))
        stack.enter_context(mock.patch.object(utils.CudaGraphManager, "capture"))
        for module in readers:
            stack.enter_context(mock.patch.dict(vars(module)))
        if "graph_widths" in HookSettings.of(config).worker_patches:
            graph_capture.capture_every_width()
        target = utils.CudaGraphManager(
            config,
            "cpu",
            settings.cudagraph_mode,
            lengths,
            get_lora_capture_cases(config.lora_config, settings),
            varlen_decode=speculative.enable_adaptive_verification,
        )
        drafter = readers[-1].SpeculatorCudaGraphManager(
            config, "cpu", CUDAGraphMode.FULL_DECODE_ONLY, later, **options
        )
        steered = speculative.uses_dynamic_speculative_decoding()
        drafter.capture(*[None] * 6, specialize_spec_tokens=steered)
    full = target._capture_descs.get(CUDAGraphMode.FULL, [])
    passes = drafter._capture_descs.get(CUDAGraphMode.FULL, [])
    return {
        "decode": [(graph.num_reqs, graph.uniform_token_count, graph.num_tokens) for graph in full],
        "piecewise": [g.num_tokens for g in target._capture_descs.get(CUDAGraphMode.PIECEWISE, [])],
        "drafter_k_values": sorted({getattr(g, "num_speculative_tokens", 0) for g in passes}),
    }


def resolve(words, admin):
    import vllm
    from vllm.config.utils import replace

    from app.cli.preflight import preflight
    from app.config import load_deployment
    from app.engine.engine import Engine
    from app.patching.compat import uses_v1_runner
    from app.speculation.config import graphs

    deployment = preflight(load_deployment(words, {}))
    with contextlib.closing(Engine(deployment, admin, listens=False)) as engine:
        first = engine._config
    config = as_in_the_engine_core(first)
    replace(copy.deepcopy(config))  # As a worker does, to load the drafter.
    sizes = [one.compilation_config.cudagraph_capture_sizes for one in (first, config)]
    return captured(config) | {
        "vllm": vllm.__version__,
        "same_sizes": sizes[0] == sizes[1],
        "v2": not uses_v1_runner(config),
        "asynchronous": config.scheduler_config.async_scheduling,
        "scheduler": str(config.scheduler_config.scheduler_cls).rpartition(".")[2],
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "max_active_seqs": getattr(config.scheduler_config, "max_num_active_seqs", None),
        "backends": [
            getattr(settings, name).name if getattr(settings, name) else None
            for settings, name in (
                (config.attention_config, "backend"),
                (config.speculative_config, "attention_backend"),
            )
        ],
        "widths": engine.speculation.widths or [engine.drafter.tokens],
        "max_k": engine.drafter.max_k,
        "banner": str(engine.graphs),
        "total": engine.graphs.total,
        "counted": engine.graphs.copies * (len(engine.graphs.decode) + len(engine.graphs.mixed)),
        "all_reduce": graphs.all_reduce_entries(config, engine.graphs),
    }


def main(cases, results):
    pretend()
    answers, warnings = {}, mock.Mock(level=logging.WARNING)
    logging.getLogger("app").addHandler(warnings)
    for name, (words, admin) in json.loads(Path(cases).read_text()).items():
        warnings.reset_mock()
        try:
            with mock.patch.dict(os.environ):
                answers[name] = resolve(words, admin)
        except Exception:
            answers[name] = {"error": traceback.format_exc()}
        answers[name]["warnings"] = [c.args[0].getMessage() for c in warnings.handle.mock_calls]
    Path(results).write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
