"""`draftgate verify`"""

import argparse
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..measure.verify.cases import VerifyOptions, fields_used
from ..utils.text import printable
from ..workloads import Prompt
from .load_options import COUNT, add_verification, add_workload, read_prompts, sample_json

if TYPE_CHECKING:
    from ..measure.verify.verifier import VerifyOutcome

# A question with a known answer is graded, so the model needs room to finish.
_GRADED_TOKENS = 256


def run(argv: Sequence[str]) -> int:
    args, rest = _parser().parse_known_args(argv)
    workload = read_prompts(args, args.requests)
    prompts = workload.prompts
    graded = any(prompt.answer for prompt in prompts[: args.requests])
    default_tokens = _GRADED_TOKENS if graded else VerifyOptions.max_tokens
    options = VerifyOptions(
        requests=args.requests,
        concurrency=args.concurrency,
        max_tokens=args.max_tokens or default_tokens,
        samples=args.samples,
        tie_margin=args.tie_margin,
        chat=args.endpoint == "chat",
        assume_drafting=args.assume_drafting,
        show_prompts=args.show_prompts,
    )
    compare = _servers if args.url or args.reference_url else _deployment
    verification, too_long = compare(args, rest, prompts, options)

    from ..measure.bench.render import describe_sample
    from ..measure.client.context_filter import describe_too_long
    from ..measure.verify.render import lines

    used = [prompt for prompt in prompts if prompt.where not in too_long][: args.requests]
    from_records, overridden = fields_used(used, options)
    about = {
        "version": 1,
        "workload": args.workload,
        "sample": sample_json(args, workload, len(used)),
        "from_records": from_records,
        "overridden": overridden,
        "too_long": too_long,
    }
    if args.json:
        print(json.dumps(about | verification.model_dump(), indent=2))
    else:
        notes = [*describe_sample(about), *([describe_too_long(too_long)] if too_long else [])]
        print("\n".join(map(printable, [*notes, *lines(verification)])))
    return int(verification.verdict != "passes")


def _deployment(
    args: argparse.Namespace, rest: Sequence[str], prompts: list[Prompt], options: VerifyOptions
) -> "VerifyOutcome":
    from ..measure.launch.fit import require_fit
    from ..measure.launch.launcher import run_to_end
    from ..measure.verify.verifier import verify_deployment
    from .under_test import read_deployment

    deployment, launcher = read_deployment(rest, args)
    if deployment.drafter.method == "none":
        raise UsageError(
            "This deployment has no drafter to verify. "
            "Give one, or compare two servers with --url and --reference-url."
        )
    require_fit(deployment, launcher.secrets)
    logs = Path(tempfile.mkdtemp(prefix="draftgate-verify-"))
    outcome = run_to_end(verify_deployment(deployment, launcher, logs, prompts, options))
    if outcome[0].verdict == "passes":
        shutil.rmtree(logs)
    return outcome


def _servers(
    args: argparse.Namespace, rest: Sequence[str], prompts: list[Prompt], options: VerifyOptions
) -> "VerifyOutcome":
    import asyncio

    from ..measure.client.endpoint import Endpoint
    from ..measure.verify.verifier import verify_servers

    # With a deployment, these two are flags of `serve`.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model")
    parser.add_argument("--api-key", default=os.environ.get("DRAFTGATE_API_KEY", ""))
    access, others = parser.parse_known_args(rest)
    if others or not (args.url and args.reference_url):
        raise UsageError("Give either a deployment, or both --url and --reference-url.")
    candidate = Endpoint(args.url, access.api_key.strip(), args.timeout)
    key = access.api_key if args.reference_api_key is None else args.reference_api_key
    flags = ("--reference-url", "--reference-api-key")
    reference = Endpoint(args.reference_url, key.strip(), args.timeout, flags=flags)
    if candidate.url == reference.url:
        raise UsageError("Both URLs are the same server. Give a reference with no drafter.")

    async def compare() -> "VerifyOutcome":
        model = await candidate.find_model(access.model)
        reference_model = await reference.find_model(args.reference_model or access.model)
        servers = (candidate, model), (reference, reference_model)
        return await verify_servers(*servers, prompts, options)

    return asyncio.run(compare())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="draftgate verify",
        usage="%(prog)s (the arguments of `draftgate serve` | --url URL --reference-url URL) "
        "[options]",
        description="Check that a drafter does not change the output, and exit 0 only if so.",
        epilog="example: draftgate verify --preset qwen3-8b-dspark --workload gsm8k",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add_workload(parser, default="code")
    add("--requests", type=COUNT, default=16, metavar="N", help="prompts compared (default 16)")
    add("--concurrency", type=COUNT, default=16, metavar="N", help="in a batch (default 16)")
    add("--max-tokens", type=COUNT, metavar="N", help="(default 64, or 256 if there are answers)")
    add_verification(parser)
    add = parser.add_argument_group(
        "servers that are running", "--model and --api-key are then as for `bench`."
    ).add_argument
    add("--url", help="the server with the drafter")
    add("--reference-url", metavar="URL", help="the server without a drafter")
    add("--reference-model", metavar="NAME", help="(default: --model, or the first that it lists)")
    add("--reference-api-key", metavar="KEY", help="(default: --api-key)")
    add("--assume-drafting", action="store_true", help="for a server with no counters of drafts")
    return parser
