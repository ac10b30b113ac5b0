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

from app.config import load_deployment
from app.config.document import Document, document_of, secrets_among
from app.config.plan import refuse_near_misses
from app.engine.installation import require_vllm
from app.errors import DraftgateError, printable
from app.lab.fit import check_document
from app.lab.launch import Launcher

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
            from app.engine.options import flags_as_options

            model, options = flags_as_options(deployment)
        document["model"] = model or document["model"]
        document["engine"] |= options

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    secrets = secrets_among(document["engine"])
    for name in secrets:
        del document["engine"][name]
    stated = check_document(document, secrets)
    if stated.method not in (None, "none"):
        if stated.drafter == document["model"] != stated.target:  # It names its own target.
            document["model"], document["drafter"]["model"] = stated.target, stated.drafter
        document["drafter"] = {"method": None} | document["drafter"] | {"method": stated.method}
    elif not document["drafter"].get("model"):
        document["drafter"] = {"method": "none"}
    return document, Launcher(secrets, environ, args.start_timeout, args.timeout)


def require_fit(document: Document, launcher: Launcher) -> None:
    if document["server"].get("skip_check"):
        return
    if errors := check_document(document, launcher.secrets).errors:
        causes = "\n".join(printable(finding.message) for finding in errors)
        raise DraftgateError(f"{causes}\nIf this check is wrong, pass --skip-check.")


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
