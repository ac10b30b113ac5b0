"""Whatever way vLLM logs a request's text, it is withheld."""

import logging
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from app import request_context
from app.engine.lifecycle import crash_redaction
from app.engine.patches.log_redaction import _PrivateRecord

TEXT = "".join(["s3", "cret"])
WAYS = {
    "argument": lambda log: log.error("It was %s, in %d.", TEXT, 3),
    "mapping": lambda log: log.warning("It was %(text)s.", {"text": TEXT}),
    "f-string": lambda log: log.error(f"It was {TEXT}."),
    "f-string, as information": lambda log: log.info(f"It was {TEXT}."),
    "f-string with an argument": lambda log: log.error(f"{TEXT} in %d.", 3),
    "exception as the message": lambda log: log.error(ValueError(TEXT)),
    "exception": lambda log: log.error("It failed.", exc_info=RuntimeError(TEXT)),
    "wrong format": lambda log: log.error("It was %d.", [TEXT]),
}


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO)
    log = logging.getLogger("a_part_of_vllm")
    log.filters = [_PrivateRecord()]
    return log


def in_a_request(write, log):
    token = request_context.current.set(request_context.RequestContext("id-1"))
    write(log)
    request_context.current.reset(token)


@pytest.mark.parametrize("way", WAYS)
def test_it_is_withheld_in_a_request_and_in_a_pool_of_threads(log, caplog, way):
    in_a_request(WAYS[way], log)
    with ThreadPoolExecutor() as pool:
        pool.submit(WAYS[way], log).result()
    assert len(caplog.records) == 2
    assert TEXT not in caplog.text


def test_fixed_words_and_numbers_stay_and_so_does_all_outside_a_request(log, caplog):
    in_a_request(WAYS["argument"], log)
    WAYS["f-string"](log)
    assert caplog.messages == ["Request id-1: It was <withheld>, in 3.", f"It was {TEXT}."]


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": [f"\n{TEXT}"]},
        {"bad_words": [f"a {TEXT}ive word"]},
        {"extra_args": {"name": {TEXT: 1}}},
        {"structured_outputs": StructuredOutputsParams(json={"description": TEXT})},
        {"structured_outputs": StructuredOutputsParams(regex=f"({TEXT})+")},
    ],
)
def test_an_exception_in_the_engine_keeps_all_but_a_callers_words(log, caplog, fields):
    log.filters = [crash_redaction._no_callers_words]
    params = SamplingParams(**fields)
    error = RuntimeError(f"Rank 0 failed near {TEXT[:5]}")
    error.__context__ = FileNotFoundError(2, "Not there", TEXT)
    error.__context__.__cause__ = KeyError(params)
    error.add_note(f"It was {TEXT}.")
    log.error("It failed.", exc_info=error)
    assert "Rank 0 failed near <withheld>" in caplog.text
    assert TEXT[:5] not in caplog.text + "".join(traceback.format_exception(error))


def test_the_error_of_a_grammars_parser_is_withheld(log, caplog):
    log.filters = [crash_redaction._no_parser_error]
    log.warning("LLMatcher error: %s", TEXT)
    assert caplog.messages == ["LLMatcher error: <withheld>"]
