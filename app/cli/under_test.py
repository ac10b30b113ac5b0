"""What `tune` and `verify` share: the deployment under test, from the arguments of `serve`."""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

import drafters
from drafters.fit.check import Report

from ..config import load_deployment
from ..config.export import Document, document_of, secrets_among
from ..config.fit import refuse_misfit, refuse_near_misses
from ..engine.installation import require_vllm
from ..errors import UsageError
from ..lab.launch.fit import check_document
from ..lab.launch.launcher import Launcher

T = TypeVar("T")


def read_subject(argv: Sequence[str], args: argparse.Namespace) -> tuple[Document, Launcher]:
    """The document has no secret. The launcher keeps them."""
    environ = dict(os.environ)  # Importing vLLM changes it.
    deployment = load_deployment(argv, environ)
    refuse_near_misses(deployment.engine_flags, list(vars(args)))
    require_vllm()
    document = document_of(deployment)
    if deployment.engine_flags:
        with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to stdout.
            from ..engine.config.to_file import flags_as_options

            model, options = flags_as_options(deployment)
        document["model"] = model or document["model"]
        document["engine"] |= options

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    secrets = secrets_among(document["engine"])
    for name in secrets:
        del document["engine"][name]
    if secrets_among({"model": document["model"], **document["drafter"]}):
        raise UsageError(
            "The model or the drafter has a secret in it, which would end up in a file. "
            "Give it in the environment instead."
        )
    _name_the_method(document, check_document(document, secrets))
    return document, Launcher(secrets, environ, args.start_timeout, args.timeout)


def _name_the_method(document: Document, report: Report) -> None:
    """It stays unnamed only for a checkpoint that does not show it."""
    drafter = document["drafter"]
    if report.drafter == document["model"] != report.target:  # A drafter that names its target.
        document["model"], drafter["model"] = report.target, report.drafter
    method = drafter.get("method") or report.method or (None if "model" in drafter else "none")
    if method:
        rest = {key: value for key, value in drafter.items() if key != "method"}
        document["drafter"] = {"method": drafters.find(method).name, **rest}


def require_fit(document: Document, launcher: Launcher) -> None:
    if not document["server"].get("skip_check"):
        refuse_misfit(check_document(document, launcher.secrets))


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """SIGTERM unwinds it as Ctrl-C does, so that its engine is stopped in order."""

    def interrupt(*_: object) -> None:
        handler = signal.getsignal(signal.SIGINT)  # A background job has none.
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        return asyncio.run(work)
    finally:
        signal.signal(signal.SIGTERM, previous)
