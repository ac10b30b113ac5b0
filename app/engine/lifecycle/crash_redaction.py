"""Logging filters that keep what callers wrote out of the log of an engine core or a worker.

As one dies, vLLM 0.32 to 0.36 log the whole step, with each request's sampling parameters, media
and drafts. The exception may quote a stop string or a schema too. This module does not import
vLLM, because each of those processes loads it first of all.
"""

import gc
import logging
import re
import sys
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

# These log the exception that ends an engine core or a worker.
CRASH_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
_WITHHELD = "<withheld>"
# Shorter words reveal nothing, and would match almost any text.
_WORD = re.compile(r"\w{3,}")
_GRAMMARS = "vllm.v1.structured_output"


def withhold_callers_text() -> None:
    logging.getLogger("vllm.logging_utils.dump_input").addFilter(_only_sizes)
    logging.getLogger(f"{_GRAMMARS}.backend_guidance").addFilter(_no_parser_error)
    for name in (*CRASH_LOGGERS, _GRAMMARS):
        logging.getLogger(name).addFilter(_no_callers_words)


def _only_sizes(record: logging.LogRecord) -> bool:
    """Replace the dump of a step with its sizes, which are what a kernel's fault depends on."""
    if str(record.msg).startswith("Dumping scheduler output"):
        frames = (frame.f_locals for frame, _ in traceback.walk_stack(None))
        step = next((one["scheduler_output"] for one in frames if "scheduler_output" in one), None)
        record.args = (_WITHHELD if step is None else _sizes(step),)
    return True


def _sizes(step: "SchedulerOutput") -> str:
    scheduled, cached = step.num_scheduled_tokens, step.scheduled_cached_reqs
    computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=False))
    computed |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
    drafts = [len(step.scheduled_spec_decode_tokens.get(one, ())) for one in scheduled]
    return (
        f"num_scheduled_tokens={list(scheduled.values())}, num_draft_tokens={drafts}, "
        f"num_computed_tokens={[computed.get(one) for one in scheduled]}, "
        f"num_new_reqs={len(step.scheduled_new_reqs)}"
    )


def _no_parser_error(record: logging.LogRecord) -> bool:
    """llguidance's error holds the grammar and the answer so far."""
    if str(record.msg).startswith("LLMatcher error"):
        record.args = (_WITHHELD,)
    return True


def _no_callers_words(record: logging.LogRecord) -> bool:
    """Mask each word of an exception's message that a caller wrote. The operator needs the rest.

    The exception itself is changed, because vLLM raises it again and sends it to other logs.
    """
    if record.exc_info and record.exc_info[1] is not None:
        written = "\n".join(f"{value!r} {value!a}" for value in _callers_values())

        def masked(value: Any) -> Any:
            text = _WORD.sub(lambda word: _WITHHELD if word[0] in written else word[0], str(value))
            return value if text == str(value) else text

        for error in _chain(record.exc_info[1]):
            error.args = tuple(map(masked, error.args))
            if hasattr(error, "__notes__"):  # A worker adds the traceback, message included.
                error.__notes__ = list(map(masked, error.__notes__))
            if isinstance(error, OSError) and error.filename is not None:
                error.filename = masked(error.filename)
    return True


def _callers_values() -> Iterator[object]:
    """Every request's sampling parameters. The search is short, as vLLM freezes its own objects."""
    if (module := sys.modules.get("vllm.sampling_params")) is None:
        return
    for params in gc.get_objects():
        if issubclass(type(params), module.SamplingParams):
            values = [getattr(params, name) for name in params.__struct_fields__]
            if params.structured_outputs is not None:
                values += vars(params.structured_outputs).values()
            yield from (value for value in values if isinstance(value, str | list | dict))


def _chain(first: BaseException) -> list[BaseException]:
    errors = [first]
    for error in errors:
        linked = (error.__cause__, error.__context__, *getattr(error, "exceptions", ()))
        errors += [one for one in linked if one is not None and one not in errors]
    return errors
