"""`check` refuses whatever `serve` would refuse before it loads weights, and nothing else."""

import csv
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from app.config.flags import read_flags
from app.config.layers import option_name
from app.config.refused import _GONE, _REPLACED
from app.engine.config import arguments
from app.errors import UsageError
from app.patching import compat
from app.server import server
from drafters import vllm_names
from tests.checkpoints import write_checkpoints
from tests.engine import names, same_facts
from tests.engine.releases import on_v2
from tests.support import ENVIRON, ROOT, shared_data

GOOD = [
    "--max-model-len 64",
    "--max_num_seqs=8",
    "--no-enable-prefix-caching",
    "--served-model 3.10",
    "--dtype float32",
    "--api-key a b",
    "--spec-method ngram",
    "--spec-method ngram --spec-tokens 2 -sc.prompt_lookup_max 3",
    "--spec-method draft-model --spec-model {model} --max-spec-tokens 2",
]
BAD = [
    "--speculative-model {model} --num-speculative-tokens 5",
    "--max-model-len many",
    "--max-model-len 9999999",
    "--dtype float33",
    "--max-num 8",
    "--enable-auto-tool-choice",
    "--enable-auto-tool-choice --tool-call-parser nobody",
    "--chat-template missing.jinja",
    "--middleware missing.Class",
    "--ssl-certfile missing.pem",
    "--api-key-file missing",
    "--close-metrics --api-key=",
    "--runner pooling",
    "--grpc-port 9",
    "-tp 2",
    "-sc.method ngram -sc.prompt_lookup_min 5 -sc.prompt_lookup_max 2",
    "-sc.model {model} -sc.draft_tensor_parallel_size 2",
]


def generated_lines():
    """Each piece once, beside two good ones."""
    chance = random.Random(0)
    plain = [piece for piece in GOOD if "spec" not in piece]
    return [" ".join([*chance.sample(plain, 2), piece]) for piece in [*GOOD[-4:], *BAD]]


@pytest.mark.parametrize("line", generated_lines())
def test_the_two_agree_on(draftgate, tiny_model, monkeypatch, line):
    async def stop_before_the_weights(*_):
        pass

    monkeypatch.setattr(server._Gateway, "run", stop_before_the_weights)
    argv = [tiny_model, "--port=0", *shlex.split(line.format(model=tiny_model))]
    with mock.patch.dict(os.environ):
        checked = draftgate("check", *argv, "--json")
    served = draftgate("serve", *argv)
    assert bool(checked.code) == bool(served.code) == line.endswith(tuple(BAD)), checked
    assert checked.code == 2 or json.loads(checked.out)["findings"]


@pytest.mark.parametrize(
    "line",
    [
        "qwen3 --spec-model=eagle3",
        "qwen3 --spec-model=eagle3 --enable-lora --max-num-seqs=256",
        "qwen3 --spec-model=dflash",
        "qwen3 --spec-method=ngram --spec-tokens=2 --spec-lookup=request",
        "mimo --spec-method=mtp",
    ],
)
def test_the_two_have_the_same_facts_and_features_on_a_cpu(tmp_path, monkeypatch, line):
    monkeypatch.chdir(write_checkpoints(tmp_path))
    checked, served = same_facts.both_views([*line.split(), "--dtype=float32"])
    assert checked == served


def test_the_two_have_the_same_facts_and_features_for_each_published_pair(tmp_path):
    root = shared_data("checkpoints")
    with (root / "pairs.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    cases = [
        [
            str(root / row["target"]),
            f"--spec-model={root / row['drafter']}" if row["drafter"] else "--spec-method=mtp",
            "--language-model-only",
            "--skip-tokenizer-init",
        ]
        for row in rows
    ]
    files = tmp_path / "cases.json", tmp_path / "results.json"
    files[0].write_text(json.dumps(cases))
    command = [sys.executable, "-m", "tests.engine.same_facts", *files]
    subprocess.run(command, env=ENVIRON | on_v2(), cwd=ROOT, check=True)
    checked, served = zip(*json.loads(files[1].read_text()), strict=True)
    assert checked == served
    assert {view["recurrent"] for view in served} == {True, False}


def test_without_vllm_a_flag_is_read_as_its_parser_reads_it():
    parser, chance = arguments.make_parser(), random.Random(0)
    real = [flag for flag in parser.actions if flag not in ("-h", "--help", "--config")]
    cut = [flag[: chance.randrange(4, len(flag))] for flag in real if len(flag) > 7]
    spelt = ["--" + flag[2:].replace("-", "_") for flag in real if flag.startswith("--")]
    for flag in {*real, *cut, *spelt, *(f"{flag}x" for flag in real if len(flag) > 7)}:
        dashed = flag.replace("_", "-")
        known = dashed in parser.actions or len(parser._get_option_tuples(dashed)) == 1
        (ours,) = read_flags([flag], compat.RELEASE)
        assert (ours.name is not None) == known, flag


def test_the_table_of_names_is_that_of_this_vllm():
    listed = [list(one[:4]) for one in vllm_names.all_names() if one.is_in(compat.RELEASE)]
    assert listed == sorted(names.here()), "Run `make vllm-names`."


def test_a_dropped_flag_is_gone_from_some_release_and_serve_names_its_successor():
    everywhere = {option_name(n.name) for n in vllm_names.all_names() if not (n.first or n.last)}
    assert not everywhere & {*_REPLACED, *_GONE}
    with pytest.raises(UsageError, match="Use --spec-tokens"):
        arguments.make_parser().parse_args(["--num-speculative-tokens", "5"])


def test_it_runs_no_code_of_a_checkpoint_and_says_what_that_leaves(draftgate, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    own = {"auto_map": {"AutoConfig": "own.Config"}}
    (model / "config.json").write_text(json.dumps(config | own))
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    outcome = draftgate("check", model, "--trust-remote")
    assert (outcome.code, "not built its config" in outcome.out) == (0, True)
    assert not (tmp_path / "ran").exists()


def test_it_leaves_a_running_gateway_its_socket(draftgate, tiny_model, tmp_path):
    (tmp_path / "socket").touch()
    assert draftgate("check", tiny_model, "--uds", tmp_path / "socket").code == 0
    assert (tmp_path / "socket").exists()
