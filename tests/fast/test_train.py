"""`draftgate train` with a made-up trainer and target: its data, its folder and its comparison."""

import asyncio
import contextlib
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from app.measure.client.endpoint import Endpoint
from app.measure.launch.launcher import Gateway, Launcher
from app.training.folder import RECORD, Record, TrainingFolder
from app.training.trainer.examples import Examples
from app.training.trainer.job import EXAMPLES, PROGRESS, Estimate, Evaluation, Progress
from app.training.trainer_process import Trainer
from app.workloads import read_workload
from tests.fast.test_report import visit  # noqa: F401
from tests.fast.world import Drafting

STORED = Path(__file__).with_name("stored")


def tokens(text):
    return [ord(letter) for letter in text]


def text(example):
    return "".join(map(chr, example.tokens))


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def train(draftgate, checkpoints, write, tmp_path, monkeypatch):
    """The trainer notes the examples that it was given, and writes a random EAGLE-3 head."""

    async def estimate(_self, job):
        sizes = dict.fromkeys(Estimate.model_fields, 0)
        return Estimate(**sizes | {"device": "CPU", "free_bytes": 1})

    async def run_trainer(_self, job, processes, on_tick):
        examples = Examples(job.work / EXAMPLES, job.max_length)
        train.sides = [[text(examples.get(n)) for n in examples.lengths(held)] for held in (0, 1)]
        point = {"epochs": 0, "seconds": 0, "training_loss": None, "loss": 1}
        curve = [Evaluation(step=n, acceptance=[n / 10], **point) for n in (0, 5, 3)]
        (job.work / PROGRESS).write_text(Progress(step=5, curve=curve).model_dump_json())
        on_tick()
        if train.interrupted:
            raise KeyboardInterrupt
        shutil.copytree(checkpoints / "eagle3", job.checkpoint)

    monkeypatch.setattr("app.training.pipeline.trainer_python", lambda: Path(sys.executable))
    monkeypatch.setattr(Trainer, "estimate", estimate)
    monkeypatch.setattr(Trainer, "train", run_trainer)

    def train(workload, *flags, tune=False):
        flags = [f"--workload={write(workload, 'w.jsonl')}", f"--out={train.out}", *flags]
        return draftgate("train", train.model, *flags, *["--no-tune"] * (not tune))

    def recorded(question, *answers, earlier=(), **fields):
        messages = [{"role": "user", "content": one} for one in (*earlier, question)]
        answers = [{"token_ids": tokens(answer)} for answer in answers]
        prompt = {"token_ids": tokens("|".join([*earlier, question])), "answers": answers}
        line = {"version": 1, "arrived_at": 1e9, "target": train.model, "prompts": [prompt]}
        return line | {"route": "/v1/chat/completions", "body": {"messages": messages}} | fields

    train.out, train.model, train.interrupted = tmp_path / "out", str(checkpoints / "qwen3"), False
    train.recorded = recorded
    train.traffic = lines(*(recorded(f"q{n}", ">an answer") for n in range(60)))
    return train


@pytest.fixture
def target(serve, monkeypatch):
    """It answers with the number of messages that it was sent."""
    app, target = FastAPI(), SimpleNamespace(bodies=[], starts=0)
    app.get("/v1/models")(lambda: {"data": [{"id": "toy", "max_model_len": 100}]})

    @app.post("/v1/chat/completions")
    async def chat(request: Request):
        target.bodies.append(body := await request.json())
        asked = "|".join(message["content"] for message in body["messages"])
        if "fail" in asked or not target.alive:
            target.alive &= "fail for good" not in asked or target.starts > 1
            return JSONResponse({"error": {"message": "It failed."}}, 500)
        if "refuse" in asked:
            return JSONResponse({"error": {"message": "Too long."}}, 400)

        async def events():
            answer = f">{len(body['messages'])}"
            choice = {"token_ids": tokens(answer), "delta": {"content": answer}}
            event = {"prompt_token_ids": tokens(asked), "choices": [choice]}
            yield f"data: {json.dumps(event)}\n\n"
            await asyncio.sleep(1000 * ("endless" in asked))

        return StreamingResponse(events())

    @contextlib.asynccontextmanager
    async def serving(_self, deployment, log, admin):
        target.starts, target.alive = target.starts + 1, True
        log.touch()
        yield Gateway(Endpoint(url), "toy", "", log)

    async def is_ready(_self):
        return target.alive  # The real probe gives up after a few seconds.

    url = serve(app)
    monkeypatch.setattr(Gateway, "is_ready", is_ready)
    monkeypatch.setattr(Launcher, "serving", serving)
    return target


def test_no_conversation_or_copy_of_one_is_on_both_sides_of_the_split(train):
    records = []
    for number in range(80):
        first = f"question {number}"
        records += [train.recorded(first, ">a", ">b"), train.recorded(first, ">a")]
        records += [train.recorded("and then", ">c", earlier=[first])]
        records += [train.recorded(f" Question  {number}", ">d")]
    outcome = train(lines(*records))
    assert "duplicates (80)" in outcome.err
    questions = [
        {one.split(">")[0].split("|")[0].split()[1] for one in side} for side in train.sides
    ]
    assert not questions[0] & questions[1]
    assert [len(side) for side in train.sides] == [4 * len(side) for side in questions]
    assert 2 < len(questions[1]) < 16 < len(questions[0])
    held_out = read_workload(str(train.out / "held-out.jsonl"))
    assert {one.messages[0]["content"].split()[1] for one in held_out} == questions[1]
    assert {one.answer_tokens for one in held_out} == {2}
    assert (train.out / "held-out.jsonl").stat().st_mode & 0o077 == 0


def test_more_traffic_never_holds_out_what_an_earlier_run_trained_on(train, tmp_path):
    train(train.traffic)
    trained = set(train.sides[0])
    train.out = tmp_path / "later"
    train(train.traffic + lines(*(train.recorded(f"new {n}", ">an answer") for n in range(3000))))
    assert len(train.sides[1]) == 200
    assert not trained & set(train.sides[1])


def test_only_the_targets_own_answers_are_taken_and_what_is_left_out_is_said(train, target):
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    odd = [
        train.recorded("by another", ">theirs", target="other"),
        train.recorded("by an adapter", ">theirs", adapter="lora"),
        train.recorded("of another tokenizer", ">\u20ac\u20ac"),
        train.recorded("under an alias", ">ours", target="alias"),
        train.recorded("cut off", ">"),
        train.recorded("x", ">seen", body={"messages": [{"role": "user", "content": image}]}),
        train.recorded("p" * 30, ">long"),
        train.recorded("long answer", ">" * 30),
    ]
    said = train(train.traffic + lines(*odd), "--served-model-name=alias", "--max-length=30").err
    assert {one for side in train.sides for one in side if one[0] != "q"} == {
        "by another>1",
        "by an adapter>1",
        "of another tokenizer>1",
        "under an alias>ours",
        "long answer".ljust(30, ">"),
    }
    assert "3 recorded answers are from other, lora" in said
    for reason in ("under two tokens (1)", "other media (1)", "--max-length (1)", "-length: 1."):
        assert reason in said


def test_it_says_whose_requests_it_left_out_and_takes_only_the_keys_that_are_named(train):
    records = [train.recorded(f"q{n}", ">an answer", key_name="chat") for n in range(60)]
    records += [train.recorded(f"{n}" * 40, ">long", key_name="edits") for n in range(3)]
    records += [train.recorded(f"x{n}", ">", key_name="extract") for n in range(2)]
    records += [train.recorded("secret", ">an answer", key_name="legal")]
    said = train(
        lines(*records), "--max-length=30", "--key-name=chat,edits", "--key-name=extract"
    ).err
    assert "under two tokens (2: 2 of extract), prompts over --max-length (3: 3 of edits)" in said
    assert "it trains on no request of these keys: edits, extract." in said
    assert not any("secret" in one for side in train.sides for one in side)
    held_out = read_workload(str(train.out / "held-out.jsonl"))
    assert "chat" in {prompt.key_name for prompt in held_out}


def test_the_target_answers_each_prompt_once_and_each_turn_after_its_own_answer(train, target):
    records = [{"prompt": f"q{n}"} for n in (*range(20), 0)] + [{"prompt": "refuse"}]
    records += [{"turns": ["one", "two"]}, {"prompt": "hot", "temperature": 0.5, "max_tokens": 7}]
    said = train(lines(*records)).err
    examples = {*train.sides[0], *train.sides[1]}
    assert examples == {f"q{n}>1" for n in range(20)} | {"one>1", "one|>1|two>3", "hot>1"}
    settings = sorted((body["temperature"], body["max_tokens"]) for body in target.bodies)
    assert settings == [(0, 50)] * 23 + [(0.5, 7)]
    assert "The first refusal was at line 22: HTTP 400: Too long." in said
    assert "duplicates (1), requests that the target refused (1)" in said


def test_a_request_that_fails_is_left_out_only_if_the_target_lives_on(train, target):
    prompts = lines(*({"prompt": f"q{n}"} for n in range(20)), {"prompt": "fail for good"})
    died = train(prompts, "--max-num-seqs=1")
    assert (died.code, "The target failed: HTTP 500" in died.err) == (1, True)
    resumed = train(prompts).err
    assert ("20 generated" in resumed, "refused (1)" in resumed) == (True, True)


def test_reading_ends_at_its_share_of_the_budget_and_says_so(train, monkeypatch):
    clock = iter(range(0, 10**6, 3600))
    monkeypatch.setattr("app.training.collect.time", SimpleNamespace(monotonic=clock.__next__))
    assert "Only the first 30 requests were read" in train(train.traffic, "--budget=122h").err


def test_generation_ends_at_its_share_of_the_budget_and_keeps_the_answers_in_flight(
    train, target, monkeypatch
):
    def seconds_left(generation):
        """The time is up once four answers have their two tokens, however long that takes."""
        return 0.05 if generation._tokens < 4 * 2 else 0

    monkeypatch.setattr("app.training.generate.Generation._seconds_left", seconds_left)
    said = train(lines(*({"prompt": f"endless {n}"} for n in range(9))), "--max-num-seqs=4").err
    assert "4 generated" in said
    assert "the budget had no room for (5)" in said


def test_a_run_resumes_with_its_own_options_only_and_is_never_overwritten(train, target):
    prompts, train.interrupted = lines(*({"prompt": f"q{n}"} for n in range(20))), True
    assert train(prompts).code == 130
    train.interrupted = False
    for flag in ("--seed=1", "--max-length=99", "--method=dflash"):
        refused = train(prompts, flag)
        assert (refused.code, f"another {flag.partition('=')[0]}" in refused.err) == (2, True)
    assert train(prompts, "--budget=2h").code == 0
    assert (target.starts, (train.out / "work").exists()) == (1, False)

    train.sides, written = None, (train.out / "drafter/config.json").stat().st_mtime_ns
    assert "rose from 1.00 to 1.50, at step 5" in train(prompts).out
    assert (train.sides, (train.out / "drafter/config.json").stat().st_mtime_ns) == (None, written)


def test_answers_outlive_a_change_of_the_training_options_before_the_first_step(train, target):
    prompts = lines(*({"prompt": f"a long question {n}"} for n in range(20)))
    refused = train(prompts, "--max-length=8")
    assert (refused.code, "Raise --max-length" in refused.err) == (1, True)
    assert (train(prompts).code, target.starts) == (0, 1)


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        (["--method=ngram"], 2, "cannot be trained"),
        (["--method=egale3"], 2, "Did you mean 'eagle3'"),
        (["--method=draft_model"], 2, "--from"),
        (["--method=mtp"], 1, "MTP"),
        (["--from=./nowhere"], 2, "does not exist"),
        (["--from={}/dflash", "--method=eagle3"], 1, "dflash"),
        (["--k=9999"], 2, "Lower --k"),
        (["--requests=2"], 2, "Raise --requests"),
        (["--budget=soon"], 2, "not a time"),
        (["--workload=nowhere.jsonl"], 2, "no workload or file"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(train, checkpoints, flags, code, said):
    outcome = train(train.traffic, *(flag.format(checkpoints) for flag in flags))
    assert (outcome.code, said in outcome.err) == (code, True), outcome.err
    assert train(train.traffic).code == 0


def test_one_conversation_is_too_few_and_other_files_are_left_alone(train):
    assert "has 1 conversation" in train(lines(*[train.recorded("q", ">an answer")] * 5)).err
    (train.out / "training.json").write_text('{"version": 2}')
    assert "Upgrade Draftgate" in train(train.traffic).err
    (train.out / "training.json").unlink()
    (train.out / "work/mine").touch()
    assert "holds other files" in train(train.traffic).err
    assert (train.out / "work/mine").exists()


LOAD = ["--concurrency=1", "--requests=2", "--k=3", "--json"]


@pytest.mark.parametrize(("acceptance", "winner"), [(0.7, "new"), (0.5, "from"), (0.3, "from")])
def test_the_new_drafter_is_recommended_only_if_it_is_faster(
    train, world, checkpoints, monkeypatch, acceptance, winner
):
    models = {"new": str(train.out / "drafter"), "from": str(checkpoints / "eagle3")}
    world.drafters = {"ngram": Drafting(0.1, {1: 0.05})}

    def serving(_self, deployment, log, admin):
        new = deployment.drafter.model == models["new"]
        world.drafters["eagle3"] = Drafting(acceptance if new else 0.5, {1: 0.1})
        return world.serving(deployment, log, admin)

    monkeypatch.setattr(Launcher, "serving", serving)
    outcome = train(train.traffic, f"--from={models['from']}", *LOAD, tune=True)
    assert outcome.code == 0, outcome.err
    names = [one["name"] for one in json.loads(outcome.out)["tuning"]["candidates"]]
    assert names[:3] == ["eagle3 drafter (new)", "eagle3 eagle3", "ngram"]
    served = yaml.safe_load((train.out / "deployment.yaml").read_text())
    assert served["drafter"]["model"] == models[winner]
    assert "holds a finished run" in train(train.traffic).err


def test_the_written_file_has_neither_the_images_host_nor_its_recording(train, world, monkeypatch):
    world.drafters = {"eagle3": Drafting(0.7, {1: 0.1}), "ngram": Drafting(0.1, {1: 0.05})}
    monkeypatch.setattr(
        Launcher, "serving", lambda _self, *given, **more: world.serving(*given, **more)
    )
    for name, value in {"HOST": "0.0.0.0", "RECORD": "traffic", "API_KEY": "s3cret"}.items():
        monkeypatch.setenv(f"DRAFTGATE_{name}", value)
    assert train(train.traffic, *LOAD, tune=True).code == 0
    assert "server" not in yaml.safe_load((train.out / "deployment.yaml").read_text())


def test_the_report_has_the_learning_curve_and_each_rival(train, world, visit):  # noqa: F811
    world.drafters = {"ngram": Drafting(0.1, {1: 0.05}), "eagle3": Drafting(0.7, {1: 0.1})}
    train(train.traffic, *LOAD, tune=True)
    with visit(train.out / "report.html", 1200) as page:
        assert page.locator("#learning .scatterlayer .point").count() == 6
        assert page.inner_text("#curve tr:nth-child(3) td") == "5 (kept)"
        for rival in ("baseline", "ngram"):
            assert f"against {rival}" in page.inner_text("body")


def test_a_record_of_format_version_1_opens_whole(tmp_path):
    stored = json.loads(shutil.copy(STORED / "training-1.json", tmp_path / RECORD).read_text())
    (tmp_path / "drafter").mkdir()
    planned = Record(data=stored["data"], options=stored["options"])
    record = TrainingFolder(tmp_path).open(planned)
    assert record.model_dump(exclude_unset=True) == stored
    assert record.progress.best.step == 613
