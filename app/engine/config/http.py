"""The flags of `vllm serve` that concern the HTTP server, as plain values for `app.server`."""

import argparse
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ... import defaults
from ...config.keys import checked_key

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@dataclass(frozen=True)
class FrontEnd:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    max_headers: int = 256
    max_queue: int = defaults.MAX_QUEUE
    has_priorities: bool = False
    shutdown_timeout: int = 0
    log_requests: bool = True
    log_format: str = "text"
    unlogged_routes: frozenset[str] = frozenset()
    # The keyword arguments of `FastAPI` and of `uvicorn.Config`.
    app_options: dict[str, Any] = field(default_factory=dict)
    server_options: dict[str, Any] = field(default_factory=dict)


def read_front_end(args: argparse.Namespace, config: "VllmConfig") -> FrontEnd:
    from vllm import envs  # This module must import without vLLM, for `FrontEnd`.

    keys = [checked_key(key, "--api-key") for key in args.api_key or ()]
    if not keys and envs.VLLM_API_KEY:
        keys = [checked_key(envs.VLLM_API_KEY, "VLLM_API_KEY")]
    scheduler = config.scheduler_config
    concurrency = scheduler.max_num_seqs * config.parallel_config.data_parallel_size
    quiet = args.uvicorn_log_level in ("critical", "error", "warning")
    unlogged = (args.disable_access_log_for_endpoints or "").split(",")
    return FrontEnd(
        api_keys=tuple(keys),
        max_headers=args.h11_max_header_count,
        max_queue=scheduler.max_num_queued_reqs or max(defaults.MAX_QUEUE, 2 * concurrency),
        has_priorities=scheduler.policy == "priority",
        shutdown_timeout=config.shutdown_timeout,
        log_requests=not (quiet or args.disable_uvicorn_access_log),
        log_format=config.logging_config.formatter,
        unlogged_routes=frozenset(route.strip() for route in unlogged),
        app_options=_app_options(args),
        server_options=_server_options(args),
    )


def _app_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {"root_path": args.root_path or ""}
    if args.disable_fastapi_docs:
        return options | {"openapi_url": None}
    if args.enable_offline_docs:
        return options | {"docs_url": None, "redoc_url": None}
    return options


def _server_options(args: argparse.Namespace) -> dict[str, Any]:
    from vllm import envs
    from vllm.entrypoints.launchers.utils.server_utils import get_uvicorn_log_config

    same = ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
    options = {name: getattr(args, name) for name in same} | {
        "log_level": args.uvicorn_log_level,
        "timeout_keep_alive": envs.VLLM_HTTP_TIMEOUT_KEEP_ALIVE,
        "h11_max_incomplete_event_size": args.h11_max_incomplete_event_size,
    }
    if (log_config := get_uvicorn_log_config(args)) is not None:
        options["log_config"] = log_config
    return options
