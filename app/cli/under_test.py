"""What `tune` and `verify` share: the deployment under test, from the arguments of `serve`."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Sequence

from ..config import Deployment, load_deployment
from ..config.export import drafter_settings, secrets_among, standalone, without_learning
from ..config.fit import refuse_near_misses
from ..errors import UsageError
from ..measure.launch.fit import with_method
from ..measure.launch.launcher import Launcher
from ..patching.installation import require_vllm


def read_deployment(argv: Sequence[str], args: argparse.Namespace) -> tuple[Deployment, Launcher]:
    """The secrets move to the launcher, so that the deployment is safe to write to a file."""
    environ = dict(os.environ)  # Importing vLLM changes os.environ.
    if (seed := getattr(args, "seed", None)) is not None:  # It is a flag of `serve` too.
        argv = [*argv, f"--seed={seed}"]
    given = load_deployment(argv, environ)
    refuse_near_misses(given.engine_flags, [name for name in vars(args) if name != "seed"])
    require_vllm()
    deployment = standalone(given)
    model, engine = deployment.model, deployment.engine
    if given.engine_flags:
        with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to stdout.
            from ..engine.config.arguments import flags_as_options

            among_flags, options = flags_as_options(without_learning(given))
        model, engine = among_flags or model, engine | options

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    secrets = secrets_among(engine)
    if secrets_among({"model": model, **drafter_settings(deployment)}):
        raise UsageError(
            "The model or the drafter has a secret in it, which would end up in a file. "
            "Give it in the environment instead."
        )
    public = {name: value for name, value in engine.items() if name not in secrets}
    deployment = deployment.model_copy(update={"model": model, "engine": public})
    launcher = Launcher(secrets, environ, args.start_timeout, args.timeout)
    return with_method(deployment, secrets), launcher
