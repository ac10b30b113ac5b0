"""Whatever way vLLM logs a request's text, it is withheld."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from app import request_context
from app.engine.patches.frontend.log_redaction import _PrivateRecord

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
