"""`draftgate swap`, against a server that answers as `/admin/drafter` does."""

import asyncio
import json
import socket
import subprocess
import sys

import httpx
import pytest
from fastapi import FastAPI, Request, Response

from tests.support import DRAFTGATE, ENVIRON

ANSWER = {
    "version": 1,
    "method": "eagle3",
    "model": "new\x1b[2J",
    "checkpoint": "0123456789ab",
    "previous": {"model": "old", "checkpoint": "ba9876543210"},
}


class Admin:
    def __init__(self, serve):
        self.status, self.body, self.delay, self.seen = 200, json.dumps(ANSWER), 0, []
        app = FastAPI()
        app.put("/admin/drafter")(self.answer)
        self.flag = f"--url={serve(app)}"

    async def answer(self, request: Request):
        self.seen.append((request.headers["x-api-key"], await request.json()))
        await asyncio.sleep(self.delay)
        return Response(self.body, self.status)


@pytest.fixture
def admin(serve, monkeypatch):
    monkeypatch.setenv("DRAFTGATE_ADMIN_KEY", "s3cret")
    return Admin(serve)


def test_only_a_local_checkpoint_is_made_absolute(draftgate, admin, tmp_path, monkeypatch):
    (tmp_path / "head").mkdir()
    monkeypatch.chdir(tmp_path)
    for words in (["head"], ["owner/name"], ["--undo", "--admin-key=other"]):
        assert draftgate("swap", *words, admin.flag).code == 0
    assert admin.seen == [
        ("s3cret", {"model": str(tmp_path / "head")}),
        ("s3cret", {"model": "owner/name"}),
        ("other", {"undo": True}),
    ]


def test_the_answer_is_shown_as_text_or_passed_on(draftgate, admin):
    running, previous = draftgate("swap", "new", admin.flag).out.splitlines()
    assert running == "Running:  eagle3 from new [2J, checkpoint 0123456789ab"
    assert previous.startswith("Previous: old, checkpoint ba9876543210.")
    admin.body = json.dumps(answer := ANSWER | {"previous": None, "later": 1})
    assert json.loads(draftgate("swap", "new", admin.flag, "--json").out) == answer
    assert "Previous" not in draftgate("swap", "new", admin.flag).out


@pytest.mark.parametrize(
    ("status", "message", "words"),
    [
        (400, "Its hidden\x1b size is 8.", "keep serving. Its hidden  size is 8."),
        (409, "There is nothing to undo.", "Nothing was swapped. There is nothing to undo."),
        (401, "No.", "refused the admin key"),
        (404, None, "Start the gateway with DRAFTGATE_ADMIN_KEY"),
        (503, "Starting.", "not ready"),
        (504, None, "draftgate status"),
        (400, None, "Point --url at the gateway itself"),
        (200, None, "Point --url at the gateway itself"),
    ],
)
def test_a_refusal_is_one_line_and_exit_1(draftgate, admin, status, message, words):
    admin.status = status
    admin.body = json.dumps({"error": {"message": message}}) if message else "<html>"
    outcome = draftgate("swap", "new", admin.flag)
    assert (outcome.code, outcome.out) == (1, "")
    assert words in outcome.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ([], "k"),
        (["new", "--undo"], "k"),
        ([" "], "k"),
        (["new"], ""),
        (["new"], "k\u00e9y"),
        (["new"], f"sha256:{'0f' * 32}"),
    ],
)
def test_wrong_usage_sends_nothing_and_exits_2(draftgate, admin, monkeypatch, words, key):
    monkeypatch.setenv("DRAFTGATE_ADMIN_KEY", key)
    assert (draftgate("swap", *words, admin.flag).code, admin.seen) == (2, [])


def test_a_lost_answer_is_told_from_a_gateway_that_is_not_there(draftgate, admin, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        outcome = draftgate("swap", "new", f"--url=127.0.0.1:{closed.getsockname()[1]}")
    assert (outcome.code, "Cannot reach" in outcome.err) == (1, True)
    admin.delay = 0.5
    monkeypatch.setattr("app.measure.swap._TIMEOUT", httpx.Timeout(10, read=0.05))
    outcome = draftgate("swap", "new", admin.flag)
    assert (outcome.code, "may still happen" in outcome.err) == (1, True)


def test_a_swap_imports_no_vllm(admin):
    argv = [sys.executable, "-X", "importtime", DRAFTGATE, "swap", "--undo", admin.flag]
    environ = {**ENVIRON, "DRAFTGATE_ADMIN_KEY": "s3cret"}
    result = subprocess.run(argv, env=environ, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"httpx", "vllm", "torch"} == {"httpx"}
