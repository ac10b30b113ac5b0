import csv
import gzip
import io
import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow.parquet
import pytest
from fastapi import FastAPI, Response

from app.errors import UsageError
from app.measure.client.spec import LoadSpec
from app.utils.files import PIECE
from app.workloads import built_in, load_workload, read_workload, sample_workload
from app.workloads.answers import is_right
from tests.support import ENVIRON, as_saved, shared_data

PROMPTS = [[{"role": "user", "content": text}] for text in ("Caf\xe9?", "a\u2028b")]
FILES = {
    "w.jsonl": '{"prompt": "Caf\xe9?"}\n{"Question": "a\u2028b", "answer": "4"}\n',
    "w.JSON": '[\n"Caf\xe9?",\n{"messages": [{"Role": "user", "content": "a\u2028b"}]}\n]\n',
    "w.csv": "id,prompt\n1,Caf\xe9?\n2,a\u2028b\n",
    "w.TXT": "Caf\xe9?\na\u2028b\n",
}


def test_four_workloads_ship_each_with_different_prompts():
    assert built_in() == ["chat", "code", "code-edit", "math"]
    for name in built_in():
        prompts = [prompt[0]["content"] for prompt in load_workload(name.upper())]
        assert len(set(prompts)) == len(prompts) >= 8


@pytest.mark.parametrize("way", as_saved(""))
@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_the_same_however_it_was_saved(write, name, way):
    assert load_workload(write(as_saved(FILES[name])[way], name)) == PROMPTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "holds no prompts"),
        ('\n\n{"prompt": "b', "line 3: this is not valid JSON"),
        ('{"text": "a"}', "line 1: there is no prompt"),
        ('["a", 7, 8]', "item 2: there is no prompt.* 2 of 3 records are bad"),
        pytest.param("a\n" * 1000 + '"b"\n' * 2000, "first 1,000 records are bad", id="hopeless"),
        ('[{"prompt": "a"}, {"prompt" "b"}, "c"]', "line 1, item 2: this is not valid JSON"),
        ('{"id": 1, "data": ["Why?", "So."]}', "line 1: there is no prompt"),
        ('{"model": "m", "input": ["a", "b"]}', "line 1: this request generates no text"),
        ('{"messages": ["a"]}', 'line 1: "messages" is wrong'),
    ],
)
def test_a_wrong_file_gets_the_place_and_the_cause(write, text, message):
    with pytest.raises(UsageError, match=message):
        load_workload(write(text, "w.jsonl"))


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


TURNS = [("system", "Be brief."), ("user", "Why?")]
SHAPES = {
    "a logged chat": ({"messages": chat(*TURNS, ("Assistant", "So."))}, chat(*TURNS), None),
    "a batch file": (
        {"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": chat(*TURNS)}},
        chat(*TURNS),
        None,
    ),
    "a batch of completions": ({"body": {"prompt": "Why?"}}, chat(TURNS[1]), None),
    "a batch of responses": (
        {"url": "/v1/responses", "body": {"instructions": "Be brief.", "input": "Why?"}},
        chat(*TURNS),
        None,
    ),
    "ShareGPT": (
        {
            "conversations": [
                {"from": who, "value": text}
                for who, text in [TURNS[0], ("gpt", "Hi"), ("human", "Why?"), ("gpt", "So.")]
            ]
        },
        chat(*TURNS),
        None,
    ),
    "GSM8K": ({"question": "Why?", "answer": "2 + 2\n#### 1,004"}, chat(TURNS[1]), "1,004"),
    "MATH500": (
        {"problem": "Why?", "solution": "So.", "answer": "\\pi"},
        chat(("user", "Why?\n\nPut the final answer in \\boxed{}.")),
        "\\pi",
    ),
    "HumanEval": ({"task_id": "0", "prompt": "def f():\n"}, chat(("user", "def f():\n")), None),
    "MBPP": (
        {"text": "Add.", "code": "...", "test_list": ["assert f(1)"]},
        chat(("user", "Add.\nThe code must pass these tests:\nassert f(1)")),
        None,
    ),
}


def as_parquet(records, **options):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_record_reads_from_each_kind_of_file(write, shape):
    record, messages, answer = SHAPES[shape]
    files = {
        "w.jsonl": json.dumps(record),
        "w.json": json.dumps([record], indent=2),
        "w.jsonl.gz": gzip.compress(json.dumps(record).encode()),
        "w.parquet": as_parquet([record]),
    }
    for name, content in files.items():
        (prompt,) = read_workload(write(content, name))
        assert (prompt.messages, prompt.answer) == (messages, answer)


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
def test_parquet_reads_with_each_codec_and_across_row_groups(write, codec):
    records = [{"prompt": f"Caf\xe9 {n}", "id": n, "note": None} for n in range(2500)]
    path = write(as_parquet(records, compression=codec, row_group_size=1000), "w.parquet")
    assert [prompt.text for prompt in read_workload(path)] == [one["prompt"] for one in records]


def test_a_truncated_parquet_file_gets_its_cause_and_no_rust_panic(write, capfd):
    with pytest.raises(UsageError, match="not a whole Parquet file"):
        read_workload(write(as_parquet([{"prompt": "a"}])[:-9], "w.parquet"))
    os.write(2, b"stderr works again")
    assert capfd.readouterr().err == "stderr works again"


def test_a_cell_may_exceed_the_csv_modules_limit_which_stays_as_it_was(write):
    limit = csv.field_size_limit()
    (prompt,) = read_workload(write(f"prompt\n{'x' * (limit + 1)}\n", "w.csv"))
    assert (len(prompt.text), csv.field_size_limit()) == (limit + 1, limit)


def test_a_batch_requests_tools_go_with_it_and_its_model_does_not(write):
    body = {"model": "theirs", "messages": chat(TURNS[1]), "tools": [{"type": "function"}]}
    (sent,) = LoadSpec("ours", read_workload(write(json.dumps({"body": body}), "w")), 8).bodies(1)
    assert (sent["model"], sent["tools"]) == ("ours", body["tools"])


def test_a_conversation_that_asks_nothing_is_counted(write, caplog):
    records = [{"conversations": []}, SHAPES["ShareGPT"][0]]
    assert len(read_workload(write(json.dumps(records), "w.json"))) == 1
    assert "left out: 1, the first at line 1, item 1" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        'id,Prompt\n1,"a, b; ""c""\nd"\n,\n2,e\n',
        'sep=;\nMy prompts\nprompt;answer\n"a, b; ""c""\nd";1\ne;\n',
        'Prompts,\n,\nid,prompt\n1,"a, b; ""c""\nd"\n2,e\n',
        'Prompts\n"a, b; ""c""\nd"\ne\n',
        'question\tid\n"a, b; ""c""\nd"\t1\ne\t2\n',
        'prompt\n"a, b; ""c""\nd"\nprompt\ne\n',
    ],
)
def test_a_table_reads_with_any_separator(write, text):
    assert [p.text for p in read_workload(write(text, "w.csv"))] == ['a, b; "c"\nd', "e"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("w.csv", "a,b\n1,2\n", 'no column is headed "prompt"'),
        ("w.csv", 'prompt,id\na,1\n"b,2\nc,3\n', "line 3: a quotation mark"),
        ("w.txt", "id\tmy text\n1\ta\n".encode("utf-16"), 'no column is headed "prompt"'),
        ("w.txt", "a\n".encode("utf-16")[:-1], "not whole UTF-16 text"),
        ("w.jsonl.gz", gzip.compress(b'"a"', mtime=0)[:-4], "cannot be unpacked"),
        ("w.jsonl", '{"messages": [{"role": "user"}]}', "line 1: a user's message has no"),
        ("w.parquet", "PAR1", "not a whole Parquet file"),
        ("w.xlsx", b"PK\x03\x04\xff", "Save the prompts as UTF-8 CSV"),
    ],
)
def test_a_bad_record_names_its_line(write, name, content, message):
    with pytest.raises(UsageError, match=message):
        read_workload(write(content, name))


INDENTED = json.dumps([{"prompt": text, "tags": ["x"]} for text in "abc"], indent=2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("w.csv", 'prompt,id\na,"1\n1"\nb,d,2\nc,3', "line 4: this row has more cells"),
        ("w.csv", "prompt,id\na,1\n,2\nc,3", "line 3: there is no prompt"),
        ("w.csv", 'prompt,id\na,1\n"b"b,2\nc,3', "line 3: a quotation mark"),
        ("w.csv", "prompt\na\nCaf\xe9\nc".encode("cp1252"), "line 3: this is not UTF-8"),
        ("w.json", '[\n"a",\n{"conversations": [1]},\n"c"]', 'line 3, item 2: "conversations" is'),
        ("w.json", '[\n"a",\n"c",\n', "line 4, item 3: this is not valid JSON"),
        ("w.json", '["a", "c", {"prompt": "d', "line 1, item 3: this is not valid JSON"),
        ("w.json", INDENTED.replace('"b",', '"b"'), "line 8, item 2: this is not valid JSON"),
        ("w.json", '[{\n "prompt": "a"\n}, {\n "prompt": "c"\n}, {\n "tags": [\n  "x"', "item 3"),
        ("w.jsonl", '"a"\n{"prompt":\n{"prompt": "c"}\n', "line 2: this is not valid JSON"),
        ("w.jsonl", '"a"\n[INFO] "started"\n"c"', "line 2: this is not valid JSON"),
        ("w.jsonl", '"a"\n2026-01-01 "started"\n"c"', "line 2: this is not valid JSON"),
        ("w.jsonl", '"a"\n"\\ud83d"\n"c"', "line 2: this is not UTF-8"),
        ("w.jsonl", '"a"\n{"prompt": "b", "logit_bias": {"1": NaN}}\n"c"', "line 2: this request"),
        ("w.jsonl", '"a"\n{"url": "/v1/embeddings", "body": {"input": "b"}}\n"c"', "line 2: this"),
    ],
)
def test_one_bad_record_is_skipped_counted_and_named(write, caplog, name, content, message):
    workload = sample_workload(write(content, name), 9, in_order=True)
    assert ([prompt.text for prompt in workload.prompts], workload.skipped) == (["a", "c"], 1)
    assert message in caplog.text


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('id\tprompt\r\n1\ta, b\r\n2\t"c\nd"\r\n'.encode("utf-16"), ["a, b", "c\nd"]),
        ('Prompt\r\na, b\r\n"c\nd"\r\n'.encode("utf-16"), ["a, b", "c\nd"]),
        ("a\nb\n".encode("utf-16-le"), ["a", "b"]),
        ("My prompts\t\nid\tprompt\n1\ta\n", ["a"]),
        ('{"prompt": "a"}\n{"prompt": "b"}\n', ["a", "b"]),
        ('pt": "z"}\n{"prompt": "a"}\n{"prompt": "b"}\n', ["a", "b"]),
        ('[\n  "a",\n  "b"\n]', ["a", "b"]),
        ('{"a": 1} as YAML\n[1] cites what?', ['{"a": 1} as YAML', "[1] cites what?"]),
        ("Question, then answer.\nb", ["Question, then answer.", "b"]),
        ("Translate this:\tchat\nb", ["Translate this:\tchat", "b"]),
    ],
)
def test_a_txt_file_is_read_as_what_it_holds(write, content, texts):
    assert [prompt.text for prompt in read_workload(write(content, "w.txt"))] == texts


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("size", [3, 3000])
def test_records_are_found_in_a_list_and_in_an_object_of_any_size(write, size, indent):
    records = [{"prompt": f'{number} \U0001f600"' + "x" * (number % 999)} for number in range(size)]
    for whole in (records, {"object": "list", "data": records, "meta": {"page": [1]}}):
        workload = sample_workload(
            write(json.dumps(whole, indent=indent), "w"), size, in_order=True
        )
        assert [{"prompt": prompt.text} for prompt in workload.prompts] == records
        assert (workload.total, workload.skipped) == (size, 0)


@pytest.mark.parametrize(
    "content",
    [
        '[\n  "a",\n  "b",\n]',
        '[{"author": "user", "text": "z", "prompt": "a"}, {"prompt": "b"}]',
        '[\n  {"prompt": "a"}\n  {"prompt": "b"}]',
        '{"prompt": "a",\n "id": 1}\n{"prompt": "b"}',
        '{\n "prompt": "a"\n}{\n "prompt": "b"\n}',
        '[\n "a"\n][\n "b"\n]\n\ufeff[]',
        '{\n "examples": [{"prompt": "z"}],\n "prompt": "a"\n}\n"b"',
    ],
)
def test_json_that_was_edited_by_hand_or_joined_reads_whole(write, caplog, content):
    assert [prompt.text for prompt in read_workload(write(content, "w.json"))] == ["a", "b"]
    assert "bad" not in caplog.text


@pytest.mark.parametrize("padding", range(PIECE - 32, PIECE - 18))
def test_pythons_nan_is_a_number_in_a_streamed_list_and_a_word_in_a_prompt(write, padding):
    records = [{"prompt": "x" * padding, "id": float("nan")}]
    records += [{"prompt": "[NaN, -Infinity]", "id": -float("inf"), "seed": 10**30, "top_p": 0.1}]
    _, last = read_workload(write(json.dumps(records), "w.json"))
    assert (last.text, last.extra) == ("[NaN, -Infinity]", {"seed": 10**30, "top_p": 0.1})


def test_an_integer_too_long_for_python_costs_only_its_record(write):
    digits = "9" * 5000
    workload = sample_workload(write(f'[\n{{"id": {digits}}},\n"a"]\n[\n"{digits}"]', "w.json"), 9)
    assert (sorted(one.text for one in workload.prompts), workload.skipped) == ([digits, "a"], 1)


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [("w.txt", "a\n", "x"), ("w.jsonl", '"a"\n"', "x"), ("w.csv", 'prompt\n"', "x" * 999 + "\n")],
    ids=["txt", "jsonl", "csv"],
)
def test_a_huge_record_is_refused(write, name, start, piece):
    with pytest.raises(UsageError, match="line 2: this record is over the limit of 16 MiB"):
        read_workload(write(start + piece * ((17 << 20) // len(piece)), name))


def test_parquets_other_types_read_as_json_would_give_them(write):
    when = datetime(2026, 1, 1, tzinfo=UTC)
    table = {
        "messages": [[{"role": "user", "content": b"Why?", "name": None, "sent_at": when}]],
        "timestamp": pyarrow.array([when], pyarrow.timestamp("ns", "Europe/Oslo")),
        "expires_at": pyarrow.array([2**60], pyarrow.timestamp("us")),
        "temperature": [Decimal("0.5")],
        "logit_bias": pyarrow.array([[(7, 1)]], pyarrow.map_(pyarrow.int8(), pyarrow.int8())),
        "latency": [timedelta(1)],
    }
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(table), buffer)
    for content in (buffer.getvalue(), gzip.compress(buffer.getvalue())):
        (prompt,) = read_workload(write(content, "w"))
        assert (prompt.messages, prompt.arrived_at) == (chat(TURNS[1]), when.timestamp())
        assert prompt.extra == {"temperature": 0.5, "logit_bias": {"7": 1}}


@pytest.mark.parametrize(
    ("output", "answer", "right"),
    [
        ("9 * 2 = $18.", "18", True),
        ("18 eggs, so 36", "18", False),
        ("That is 1004.00 in all", "1,004", True),
        ("It is 10-3", "3", True),
        ("It is -3", "3", False),
        ("So \\boxed{\\dfrac{1}{2}} after 3 steps", "\\frac{1}{2}", True),
        ("\\boxed{(3, \\pi)}", "\\left( 3, \\pi \\right)", True),
        ("\\boxed{90}", "90^\\circ", True),
        ("\\boxed{\\frac{1}{2", "\\frac{1}{2}", False),
        ("Paris.", "paris", True),
        ("", "0", False),
    ],
)
def test_marking(output, answer, right):
    assert is_right(output, answer) == right


def test_a_data_set_comes_from_the_hub_by_name(serve, tmp_path):
    hub, data = FastAPI(), as_parquet([SHAPES["GSM8K"][0]])

    @hub.api_route("/datasets/openai/gsm8k/resolve/{_}/main/{__}", methods=["GET", "HEAD"])
    def file():
        return Response(data, headers={"ETag": "a" * 40, "X-Repo-Commit": "1" * 40})

    environ = {name: value for name, value in ENVIRON.items() if not name.startswith("HF_")}
    environ |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": serve(hub), "no_proxy": "*"}
    environ |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
    code = "from app.workloads import *; print(read_workload('GSM8K')[0].answer, flush=True); "
    command = [sys.executable, "-c", f"{code}read_workload('MATH-500')"]
    result = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert result.stdout == "1,004\n"
    assert "copy test.jsonl from the data set HuggingFaceH4/MATH-500" in result.stderr


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(UsageError, match="Did you mean 'math'"):
        load_workload("maths")


def test_gsm8k_and_humaneval_read_as_they_are():
    paths = [shared_data("workloads") / f"{name}.jsonl" for name in ("gsm8k", "humaneval")]
    gsm8k, humaneval = (read_workload(str(path)) for path in paths)
    assert (len(gsm8k), len(humaneval), gsm8k[0].answer) == (64, 64, "18")
    assert all(prompt.answer for prompt in gsm8k)
