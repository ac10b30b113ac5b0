"""`draftgate serve`: load the deployment, check it, and start the gateway."""

import contextlib
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import drafters
from drafters.fit.lookup import CPU_WIDTH, GPU_WIDTH

from .. import defaults
from ..errors import UsageError
from ..patching.installation import require_vllm
from ..utils import log_queue

if TYPE_CHECKING:
    from ..config.fallback import Fallback

logger = logging.getLogger(__name__)

_METHODS = "\n".join(f"  {method.name:<12} {method.summary}" for method in drafters.methods())
HELP = f"""\
usage: draftgate serve [MODEL] [--config FILE] [--preset NAME] [any `vllm serve` flag]

Serve a model, with a drafter, behind an OpenAI-compatible API.

options:
  MODEL                      a Hugging Face model or a folder
  --config FILE              a deployment file, or vLLM's flat YAML
  --preset NAME              a whole deployment; `draftgate presets` lists them.
                             Its K is fixed: add --spec-tokens auto to steer it
  --spec-method METHOD       one below, or any that vLLM knows; default: from the checkpoint
  --spec-model MODEL         the drafter's checkpoint
  --spec-tokens K|auto       tokens drafted in each step; default auto, which follows the load
  --max-spec-tokens K        the highest K that auto or the admin route may choose
  --spec-lookup MODE         copy drafts from earlier text, beside the drafter: request (its own
                             text), shared (other answers too) or off. The default is request
                             with auto, and off with a fixed K
  --max-lookup-tokens N      the most tokens in such a draft; \
default {CPU_WIDTH} on a CPU and {GPU_WIDTH} on a GPU
  --draft-vocab-size N       how many of the traffic's tokens a draft model or MTP drafts from;
                             0 is all. The default is 32768 on a GPU, if its head is large
  --speculative-config JSON  the drafter, written as for vLLM
  --host HOST                default {defaults.HOST} (`vllm serve` listens on every interface)
  --port PORT                default {defaults.PORT}
  --metrics-window SECONDS   what the gauges cover; default {defaults.METRICS_WINDOW}
  --skip-check               start without running `draftgate check`
  --help=all, --help=WORD    vLLM's own flags: all, or those that match

access, limits and the log:
  --api-key KEY ...          require a key on every route but /health, /ready and /metrics
  --api-key-file FILE        more keys, with names and limits; read again when it changes
  --no-auth                  let a container that is open to the network start with no key
  --close-metrics            require a key for all of /metrics, not only for its per-key series
  --close-adapters           only the admin key may load and unload LoRA adapters
  --share-cache              keys of different names share the prefix cache
  --max-body-bytes SIZE      default {defaults.MAX_BODY_BYTES >> 20}MiB
  --max-total-body-bytes SIZE  for all requests together; \
default {defaults.MAX_TOTAL_BODY_BYTES >> 20}MiB
  --max-json-depth N         default {defaults.MAX_JSON_DEPTH}
  --max-json-items N         strings, objects and arrays in a body; \
default {defaults.MAX_JSON_ITEMS}
  --max-json-numbers N       token ids and other numbers in a body; \
default {defaults.MAX_JSON_NUMBERS}
  --max-n N                  answers to one prompt; default {defaults.MAX_N}
  --max-prompts N            prompts in one request; default {defaults.MAX_PROMPTS}
  --max-prompt-chars N       default {defaults.PROMPT_CHARS_PER_TOKEN} for each token of context, \
and at least {defaults.MIN_PROMPT_CHARS}
  --max-num-queued-reqs N    sequences, waiting or running; default {defaults.MAX_QUEUE}
  --client-timeout SECONDS   to send a request, or to go on reading; \
default {defaults.CLIENT_TIMEOUT}
  --stall-timeout SECONDS    for one step of the engine; default {defaults.STALL_TIMEOUT}
  --shutdown-timeout SECONDS for running requests after SIGTERM; default {defaults.SHUTDOWN_TIMEOUT}
  --log-format text|json     the format of the line that is logged for each request

recording, for `tune --workload DIR`:
  --record DIR               keep the requests and their answers' tokens; default off
  --record-sample-rate SHARE the share of requests to keep; default 1
  --record-max-bytes SIZE    the folder's size; the oldest files go first; \
default {defaults.RECORD_MAX_BYTES >> 30}GiB

learning, from the traffic that it serves:
  --learn DIR                train the drafter, or a new one, and keep its checkpoints here
  --learn-share SHARE        the most of the device's time that the trainer takes; \
default {defaults.LEARN_SHARE}.
                             At 0, follow the checkpoints that another replica writes to DIR
  --learn-min-gain SHARE     the least gain in acceptance length to promote; \
default {defaults.LEARN_MIN_GAIN}
  --learn-buffer-bytes SIZE  host memory for captured requests; default 256K tokens, up to 4GiB

methods:
{_METHODS}

Flags beat DRAFTGATE_* variables (DRAFTGATE_SPEC_TOKENS and so on), which beat the file,
which beats the preset. DRAFTGATE_ADMIN_KEY turns on /admin/speculation and /admin/drafter.

example:
  draftgate serve Qwen/Qwen3-8B --spec-method ngram"""


def run(argv: Sequence[str]) -> int:
    if "--help" in argv or "-h" in argv:
        print(HELP)
        return 0
    if topics := [word for word in argv if word.startswith("--help=")]:
        require_vllm()
        from ..engine.config.arguments import make_parser

        make_parser().parse_args(topics)  # Prints, and exits.

    log_queue.install()

    from ..config import load_deployment
    from ..config.fallback import NO_FALLBACK_VARIABLE, DefaultsFailed
    from ..config.keys import KEY_NEEDED, lacks_required_key, read_admin_key
    from ..engine.lifecycle.subprocesses import EngineProcesses
    from ..keys.file import read_key_file
    from ..keys.metrics_key import MetricsKeyFile
    from ..learning.plan import begin, plan_learning
    from ..server.signals import Signals
    from .preflight import preflight

    with contextlib.closing(Signals()) as signals:
        deployment = load_deployment(argv, os.environ)
        if lacks_required_key(deployment, os.environ):
            raise UsageError(KEY_NEEDED)
        key_file = read_key_file(deployment.server.api_key_file)
        admin_key = read_admin_key(os.environ)
        if metrics_key := MetricsKeyFile.named_in(os.environ):
            metrics_key.create()
            metrics_key.read()  # A mistake in it is reported now, and not at each scrape.
        require_vllm()
        if learning := plan_learning(deployment):
            learning = begin(learning)
        deployment = preflight(learning.deployment if learning else deployment)

        def start(fallback: "Fallback | None") -> None:
            # Closing this ends every process of the engine, so a second start has their memory.
            with contextlib.closing(EngineProcesses()) as processes:
                signals.before_exit = processes.close
                logger.info("Loading vLLM.")
                from ..server.server import serve

                serve(deployment, key_file, admin_key, processes, signals, fallback, learning)

        try:
            start(None)
            return 0
        except DefaultsFailed as failure:
            if NO_FALLBACK_VARIABLE in os.environ:
                raise
            fallback = failure.fallback
        logger.warning("The gateway starts once more. %s", fallback)
        start(fallback)
    return 0
