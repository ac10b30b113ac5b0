"""From a `Deployment` to all that the engine starts with. No weights load here."""

import argparse
import copy
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from vllm.config import VllmConfig
from vllm.logger import configure_logging_from_args

from drafters.fit.switches import Switch

from ...config import Deployment
from ...config.fallback import Default, DefaultsFailed
from ...config.flags import engine_options
from ...config.layers import VLLM_LIMITS
from ...errors import DraftgateError, UsageError
from ...patching.compat import RELEASE, cli_args, cli_env_setup
from ...speculation import platform as platforms
from ...speculation.config import rocm
from ...speculation.config.drafter import RunningDrafter, running_drafter
from ...speculation.config.graphs import Graphs, announce, count_graphs
from ...speculation.config.plan import NoLookup, Unsteered, plan_speculation
from ...speculation.config.vllm_config import steered_config
from ...speculation.sampled.requests import can_sample_drafts
from ...speculation.settings import (
    LookupSettings,
    SampledDraftSettings,
    SteeringSettings,
    SwapSettings,
)
from ...speculation.vocabulary.plan import plan_vocabulary
from ..lifecycle.socket_bind import listen
from ..lifecycle.startup_errors import explained
from ..patches.request_checks import restrict_media
from .arguments import make_parser, parse_arguments
from .http import FrontEnd, read_front_end


@dataclass(frozen=True)
class ResolvedConfig:
    args: argparse.Namespace
    # The caller closes it. It is bound here, because vLLM loads its parser plug-ins as it binds.
    socket: socket.socket
    vllm_config: VllmConfig
    drafter: RunningDrafter
    steering: SteeringSettings | Unsteered
    lookup: LookupSettings | NoLookup
    graphs: Graphs
    front_end: FrontEnd
    # What the speed-up estimate compares with: a label of its metric.
    baseline: str
    # What is on although the deployment does not ask for it.
    defaults: Sequence[Default]
    switches: Mapping[str, Switch]
    can_be_auto: bool


def resolve_config(
    deployment: Deployment,
    create_config: Callable[[argparse.Namespace], VllmConfig],
    *,
    admin: bool,
    listens: bool,
    dropped: Sequence[Default],
) -> ResolvedConfig:
    """`dropped` are the defaults with which a first start failed."""
    args = parse_arguments(deployment, make_parser())
    backend = None if "attention_backend" in dropped else deployment.attention_backend
    chose_backend = backend is not None and rocm.use_backend(args, backend)
    platform = platforms.current()
    variables = platform.choose_options(args, explicit=engine_options(deployment, RELEASE))
    configure_process(deployment, args, variables)
    if not listens:  # vLLM checks some options only as it takes a port, so it gets a spare one.
        args.host, args.port, args.uds = "127.0.0.1", 0, None
    with explained():
        configure_logging_from_args(args)
        cli_args.validate_parsed_serve_args(args)
        listener = listen(args)
        untouched = copy.deepcopy(args)  # vLLM writes into its options as it reads them.
        config = create_config(args)
    if config.model_config.runner_type != "generate":
        raise UsageError(
            f"{args.model} would run as a pooling model (--runner, --convert), and Draftgate "
            "only generates text. Serve it with `vllm serve`."
        )

    drafter = running_drafter(deployment, config)
    steering, lookup, switches, can_be_auto = plan_speculation(
        deployment, config, drafter, admin, dropped
    )
    settings = lookup if isinstance(lookup, LookupSettings) else None
    defaults = _defaults(deployment, steering, settings is not None, chose_backend)
    if isinstance(steering, SteeringSettings):
        config_class = platform.steered_config_class(config)
        try:
            with explained():
                config = steered_config(untouched, create_config, config_class, steering, settings)
        except DraftgateError as error:
            listener.close()
            if not defaults:
                raise
            raise DefaultsFailed(error, defaults) from error
        max_k = steering.k_values[-1]
        drafter = replace(drafter, tokens=steering.fixed_k, max_k=max_k, auto=steering.auto)
    graphs = count_graphs(config, drafter.max_k)
    if settings is not None:
        lookup = replace(settings, graph_tokens=graphs.max_tokens)
        lookup.store(config)
        mode = "shared" if lookup.shared else "request"
        drafter = replace(drafter, lookup=mode, max_width=lookup.widths[-1])
    announce(config, graphs)

    front_end = read_front_end(args, config)
    # `server` enforces this limit, because it can refuse a request before reading the body.
    config.scheduler_config.max_num_queued_reqs = None
    swaps = admin or deployment.server.learn is not None
    if swaps and platforms.has_drafter_weights(config):
        SwapSettings(deployment.trainer_bytes).store(config)
    defaults += _store_shortcuts(deployment, config, drafter.method, platform, dropped)
    platform.install(config)
    baseline = "unmeasured"
    if isinstance(steering, SteeringSettings):
        baseline = "k0_drafter_off" if platform.skips_drafter(config) else "k0_drafter_running"
    return ResolvedConfig(
        args,
        listener,
        config,
        drafter,
        steering,
        lookup,
        graphs,
        front_end,
        baseline,
        defaults,
        switches,
        can_be_auto,
    )


def configure_process(
    deployment: Deployment, args: argparse.Namespace, variables: Mapping[str, str]
) -> None:
    """The engine's processes are spawned later, and inherit all of this, even LD_PRELOAD."""
    cli_env_setup()
    restrict_media(args)
    for name, variable in VLLM_LIMITS.items():  # vLLM enforces these limits too.
        os.environ[variable] = str(getattr(deployment.server, name))
    os.environ.update(variables)


def _store_shortcuts(
    deployment: Deployment,
    config: VllmConfig,
    method: str,
    platform: platforms.Platform,
    dropped: Sequence[Default],
) -> list[Default]:
    """Turn on sampled drafts and the draft vocabulary. Returns those that are on by default."""
    defaults: list[Default] = []
    can_sample = can_sample_drafts(config, method, deployment.drafter.options)
    if "sampled_drafts" not in dropped and can_sample and platform.can_sample_drafts(config):
        SampledDraftSettings().store(config)
        defaults.append("sampled_drafts")
    vocabulary = plan_vocabulary(deployment, config, method, platform.has_default_vocabulary())
    if vocabulary and "draft_vocabulary" not in dropped:
        vocabulary.store(config)
        if deployment.drafter.draft_vocab_size is None:
            defaults.append("draft_vocabulary")
    return defaults


def _defaults(
    deployment: Deployment,
    steering: SteeringSettings | Unsteered,
    has_lookup: bool,
    chose_backend: bool,
) -> list[Default]:
    given, steered = deployment.drafter, isinstance(steering, SteeringSettings)
    is_on: dict[Default, bool] = {
        "auto": steered and given.num_speculative_tokens is None,
        "lookup": has_lookup and not given.asks_for_lookup,
        "admin": steered and given.fixed_tokens is not None and not given.asks_for_lookup,
        "attention_backend": chose_backend,
    }
    return [name for name, on in is_on.items() if on]
