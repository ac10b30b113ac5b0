"""The recording's writer: its format, its cap, and what a bad disk costs."""

import errno
import json
import logging
import os
import random
import shutil
import stat
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest
from starlette.datastructures import Headers

from app.config import load_deployment
from app.config.deployment import Server
from app.errors import UsageError
from app.metrics import Metrics
from app.recording import writer as writing
from app.recording.format import OWN_FILE, Transcript, encode, new_file_name
from app.recording.recorder import HEADER, Recorder, allows_recording
from app.recording.writer import RecordWriter
from app.request_context import RequestContext
from tests.support import ROOT, Scrape


def transcript(text="a"):
    return Transcript(json.dumps({"prompt": text}).encode(), 1.5)


def prompts_in(folder):
    lines = (line for path in sorted(folder.iterdir()) for line in path.read_bytes().splitlines())
    return [json.loads(line)["body"]["prompt"] for line in lines]


def settled(writer, count):
    deadline = time.monotonic() + 30
    while writer.written + writer.dropped.total() < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def start(tmp_path):
    writers = []

    def start(max_bytes=1 << 20):
        writers.append(RecordWriter(tmp_path / "traffic", max_bytes))
        writers[-1].start()
        return writers[-1]

    yield start
    for writer in writers:
        writer.close()


def test_a_record_is_written_as_version_1():
    one = Transcript(b'{\r\n "prompt": "a\\nb",\n "n": 2}', 1.5)
    for tokens in ([5], [6, 7]):
        one.add_answer("x", [1, 2]).token_ids += tokens
    assert encode(one, {"id": "i"}) == (
        b'{"version":1,"arrived_at":1.5,"id":"i","prompts":[{"token_ids":[1,2],"answers":['
        b'{"token_ids":[5],"finish_reason":null},{"token_ids":[6,7],"finish_reason":null}]}],'
        b'"body":{   "prompt": "a\\nb",  "n": 2}}\n'
    )


@given(st.text(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]), st.booleans())
def test_any_body_is_one_line_that_reads_the_same(text, encoding, escaped):
    body = json.dumps({"prompt": text}, indent=1, ensure_ascii=escaped).encode(encoding)
    (line,) = encode(Transcript(body, 0), {}).splitlines()
    assert json.loads(line.decode())["body"] == {"prompt": text}


@pytest.mark.parametrize("name", ["api_key", "cache_salt", "api\\u005fkey"])
def test_a_secret_field_is_not_kept(name):
    assert b"s3cret" not in encode(Transcript(b'{"%s": "s3cret"}' % name.encode(), 0), {})


def recorded(body):
    return json.loads(encode(Transcript(json.dumps(body).encode(), 0), {}))["body"]


MCP = {"type": "mcp", "server_label": "wiki", "allowed_tools": ["find"]}
MCP_ACCESS = {
    "server_url": "https://wiki.example/s3cret/mcp",
    "authorization": "s3cret",
    "headers": {"X-Wiki": "s3cret"},
}
DOMAIN_SECRETS = {"domain_secrets": [{"domain": "a.example", "name": "A", "value": "s3cret"}]}


@pytest.mark.parametrize(
    ("body_with", "credentials"),
    [
        (lambda more: {"input": "a", "tools": [MCP | more]}, MCP_ACCESS),
        (lambda more: {"input": [{"type": "additional_tools", "tools": [MCP | more]}]}, MCP_ACCESS),
        (lambda more: {"messages": [[{"role": "system", "tools": [MCP | more]}]]}, MCP_ACCESS),
        (
            lambda more: {"tool_choice": {"type": "allowed_tools", "tools": [MCP | more]}},
            MCP_ACCESS,
        ),
        (lambda more: {"tools": [{"container": {"network_policy": more}}]}, DOMAIN_SECRETS),
        (
            lambda more: {"mcp_servers": [{"type": "url", "name": "wiki"} | more]},
            {"url": "https://s3cret.example", "authorization_token": "s3cret"},
        ),
        (
            lambda more: {"data_sources": [{"parameters": {"index_name": "a"} | more}]},
            {"authentication": {"key": "s3cret"}, "connection_string": "s3cret"},
        ),
        (lambda more: {"metadata": {"team": "a"} | more}, {"user_api_key": "s3cret"}),
        (lambda more: {"vllm_xargs": {"depth": 2} | more}, {"hf_token": "s3cret"}),
        (
            lambda more: {"prompt": "a"} | more,
            dict.fromkeys(["apiKey", "X-API-Key", "aws_secret_access_key", "api_base"], "s3cret")
            | {"extra_headers": {"a": "s3cret"}},
        ),
    ],
)
def test_a_credential_is_removed_wherever_it_is_and_the_rest_stays(body_with, credentials):
    for name, value in credentials.items():
        assert recorded(body_with({name: value})) == body_with({})


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        ("https://me:s3cret@a.example/a@2x.png?w=2", "https://a.example/a@2x.png?w=2"),
        ("https://a.example/a.png?X-Amz-Date=1&X-Amz-Signature=s3cret", "https://a.example/a.png"),
        ("https://a.example/a.png?sv=1&sig=s3cret", "https://a.example/a.png"),
        ("https://a.example/image?id=monkey", "https://a.example/image?id=monkey"),
        ("data:image/png;base64,a2V5", "data:image/png;base64,a2V5"),
    ],
)
def test_a_mediums_url_loses_only_its_password_and_its_signature(url, kept):
    def bodies(url):
        parts = [{"image_url": {"url": url}}, {"source": {"type": "url", "url": url}}]
        return [{"messages": [{"content": parts}]}, {"input": [{"content": [{"file_url": url}]}]}]

    assert list(map(recorded, bodies(url))) == bodies(kept)


def test_what_the_model_is_shown_stays_whatever_its_names_are():
    login = {"password": "a", "url": "https://me:a@a.example/?key=a", "headers": {"a": "b"}}
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in login}}
    body = {
        "messages": [
            {"role": "user", "content": login["url"]},
            {"content": [{"type": "tool_use", "name": "log_in", "input": login}]},
            {"tool_calls": [{"function": {"name": "log_in", "arguments": login}}]},
        ],
        "tools": [
            {"type": "function", "function": {"name": "log_in", "parameters": schema}},
            {"type": "function", "name": "log_in", "parameters": schema},
            {"name": "log_in", "input_schema": schema, "input_examples": [login]},
        ],
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "text": {"format": {"type": "json_schema", "schema": schema}},
        "structured_outputs": {"json": schema},
        "chat_template_kwargs": login,
        "documents": [login],
        "prompt_cache_key": "a",
        "include_stop_token": True,
    }
    assert recorded(body) == body


def test_a_repeated_name_hides_no_credential():
    body = b'{"tools": [{"authorization": "s3cret"}], "tools": []}'
    assert encode(Transcript(body, 0), {}).endswith(b'"body":{"tools":[]}}\n')


def test_the_files_are_private_and_the_newest_records_stay_within_the_cap(start):
    writer, texts = start(8000), [f"{number:0100}" for number in range(300)]
    for text in texts:
        writer.put(transcript(text), {})
    writer.put(transcript("x" * 8000), {})
    writer.close()
    kept, files = prompts_in(writer.folder), list(writer.folder.iterdir())
    assert kept == texts[-len(kept) :]
    assert 6000 < sum(path.stat().st_size for path in files) <= 8000
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert stat.S_IMODE(writer.folder.stat().st_mode) == 0o700
    assert (writer.written, writer.dropped) == (300, {"size": 1})


def test_records_that_are_written_together_keep_their_order_and_the_cap(start):
    writer, texts = start(100_000), [f"{number:0100}" for number in range(2000)]
    for text in texts:
        writer.put(transcript(text), {})
    writer.close()
    kept = prompts_in(writer.folder)
    assert (kept, writer.written) == (texts[-len(kept) :], 2000)
    assert 70_000 < sum(path.stat().st_size for path in writer.folder.iterdir()) <= 100_000


def test_rotation_neither_deletes_nor_counts_a_file_that_no_gateway_wrote(start, tmp_path):
    (folder := tmp_path / "traffic").mkdir()
    own = new_file_name()
    names = ["notes.jsonl", "requests-2025.jsonl", "requests-zzz.jsonl", f"{own}.gz"]
    names.append(own.replace(".jsonl", " (copy).jsonl"))
    for name in names:
        (folder / name).write_text("x" * 5000)
    (link := folder / new_file_name()).symlink_to("notes.jsonl")
    (subfolder := folder / new_file_name()).mkdir()
    writer = start(2000)
    for _ in range(100):
        writer.put(transcript(), {})
    writer.close()
    others = {link, subfolder, *(folder / name for name in names)}
    assert all(path.exists() for path in others)
    assert 1500 < sum(path.stat().st_size for path in set(folder.iterdir()) - others) <= 2000


def earlier_recording(folder, files):
    folder.mkdir()
    for _ in range(files):
        (folder / new_file_name()).write_text("x" * 1000)
    return sorted(folder.iterdir())


def test_each_file_that_is_deleted_is_logged(start, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    files = earlier_recording(tmp_path / "traffic", 6)
    writer = start(4000)
    writer.put(transcript(), {})
    writer.close()
    assert [path.exists() for path in files] == [False] * 3 + [True] * 3
    assert [path.name in caplog.text for path in files] == [True] * 3 + [False] * 3


def test_a_folder_far_over_the_cap_refuses_the_start_and_loses_nothing(start, tmp_path):
    files = earlier_recording(tmp_path / "traffic", 6)
    with pytest.raises(UsageError, match=r"holds 6,000 bytes.*is 1,000.*Raise it to 6000"):
        start(1000)
    assert sorted((tmp_path / "traffic").iterdir()) == files


def test_the_files_of_a_stored_recording_are_a_gateways_own():
    (path,) = (ROOT / "tests/fast/stored/recording-1").iterdir()
    assert OWN_FILE.fullmatch(path.name)


def test_a_full_disk_costs_its_records_and_leaves_whole_lines(start, monkeypatch, caplog):
    writer, room = start(), [10**6]

    def write(descriptor, data, real=os.write):
        if not room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room[0] -= (written := real(descriptor, data[: room[0]]))
        return written

    monkeypatch.setattr(writing, "os", type("Os", (), vars(os) | {"write": staticmethod(write)}))
    for count, (text, free) in enumerate([("a", 10**6), ("b", 20), ("c", 0), ("d", 10**6)], 1):
        room[0] = free
        writer.put(transcript(text), {})
        settled(writer, count)
    assert prompts_in(writer.folder) == ["a", "d"]
    assert writer.dropped == {"error": 2}
    assert caplog.text.count("No space left") == 1


def test_a_disk_that_hangs_blocks_no_request_and_holds_bounded_memory(start, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(writing, "_MAX_BACKLOG_BYTES", 10 * transcript("x" * 86).size)
    monkeypatch.setattr(writing, "encode", lambda *given: release.wait() and encode(*given))
    writer = start()
    for _ in range(20):
        writer.put(transcript("x" * 86), {})
    assert writer.dropped == {"backlog": 10}
    release.set()
    writer.close()
    assert len(prompts_in(writer.folder)) == 10


def test_the_records_that_are_written_and_dropped_are_exported(tmp_path):
    metrics = Metrics("m", "none", 0, 60)
    assert Recorder.from_settings(Server(), metrics) is None
    settings = Server(record=str(tmp_path), record_max_bytes=1 << 20)
    writer = Recorder.from_settings(settings, metrics).writer
    writer.start()
    for text in ("a", "b", "x" * (2 << 20)):
        writer.put(transcript(text), {})
    writer.close()
    seen = Scrape(generate_latest(metrics.registry).decode())
    assert seen.value("draftgate_records_total", model="m") == 2
    assert seen.values("draftgate_records_dropped_total") == [0, 1, 0]


def test_recording_goes_on_after_its_folder_is_deleted(start):
    writer = start()
    writer.put(transcript("a"), {})
    settled(writer, 1)
    shutil.rmtree(writer.folder)
    writer.put(transcript("b"), {})
    writer.close()
    assert prompts_in(writer.folder) == ["b"]


def test_a_folder_that_cannot_be_made_is_refused(tmp_path, start):
    (tmp_path / "traffic").touch()
    with pytest.raises(UsageError, match=r"Cannot record in .*traffic: File exists"):
        start()


@pytest.mark.parametrize(
    ("header", "rate", "least", "most"),
    [([], 1, 400, 400), ([], 0.25, 70, 130), (["on"], 1, 400, 400), (["on", "of"], 1, 0, 0)],
)
def test_the_rate_and_the_header_choose_the_requests(header, rate, least, most):
    random.seed(0)
    recorder, contexts = Recorder(None, rate, "m", None), [RequestContext("id") for _ in range(400)]
    for ctx in contexts:
        ctx.may_record = allows_recording(
            Headers(raw=[(HEADER.encode(), v.encode()) for v in header])
        )
        recorder.begin(ctx, b"{}")
    assert least <= sum(ctx.transcript is not None for ctx in contexts) <= most


@pytest.mark.parametrize(("text", "folder"), [("off", None), ("No", None), ("2026", "2026")])
def test_off_is_not_a_folder(write, text, folder):
    config = write(f"model: m\nserver:\n  record: {text}\n", "deployment.yaml")
    assert load_deployment([f"--config={config}"], {}).server.record == folder


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--record=true", "name a folder"), ("--record-sample-rate=10", "record-sample-rate")],
)
def test_a_wrong_setting_is_refused(flag, message):
    with pytest.raises(UsageError, match=message):
        load_deployment(["m", flag], {})
