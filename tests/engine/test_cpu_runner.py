"""A CPU's V1 runner with LoRA adapters, short steps, a draft model and the lookup."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from testkit.tiny_model import WIDTH
from tests.engine import options
from tests.engine.gateway import eventually, moving, serving
from tests.support import DRAFTGATE

MODELS = ("base", "first", "second")
STEP = 64


def write_adapter(folder, seed):
    """vLLM applies a fused layer's adapter with other code than a single layer's."""
    folder.mkdir()
    modules, random = ["q_proj", "v_proj", "o_proj"], np.random.default_rng(seed)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = {
        f"base_model.model.model.layers.0.self_attn.{module}.lora_{side}.weight": (
            random.normal(0, 0.15, shape).astype(np.float32)
        )
        for module in modules
        for side, shape in (("A", (8, WIDTH)), ("B", (WIDTH, 8)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("adapters")
    adapters = [f"{name}={write_adapter(folder / name, n)}" for n, name in enumerate(MODELS[1:])]
    command = [DRAFTGATE, "serve", tiny_model, "--port={port}", "--served-model-name=base"]
    command += [f"--spec-model={tiny_model}", "--spec-tokens=auto", "--spec-lookup=request"]
    command += ["--max-lookup-tokens=7", "--max-num-seqs=4", f"--max-num-batched-tokens={STEP}"]
    command += [f"--reasoning-config={json.dumps(options.REASONING)}"]
    command += ["--spec-method=draft-model", "--dtype=float32"]
    command += ["--kv-cache-memory-bytes=64M", "--enable-lora", "--max-loras=2"]
    with serving([*command, "--lora-modules", *adapters], folder, **moving()) as gateway:
        yield gateway


def answer(gateway, model, tokens=24, **fields):
    body = {"model": model, "prompt": "Once upon a time", "max_tokens": tokens, "temperature": 0}
    body |= {"logprobs": 0, "ignore_eos": True} | fields
    (choice,) = gateway.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    return choice["text"], choice["logprobs"]["token_logprobs"]


@pytest.fixture(scope="module")
def alone(gateway):
    gateway.pin(0)
    answers = {model: answer(gateway, model) for model in MODELS}
    assert len({text for text, _ in answers.values()}) == len(MODELS)
    return {model: (text, pytest.approx(p, abs=1e-3)) for model, (text, p) in answers.items()}


def test_the_base_model_gets_nothing_of_a_neighbours_adapter(gateway, alone):
    gateway.pin(0)
    body = {"model": "second", "prompt": "x", "max_tokens": 500, "ignore_eos": True, "stream": True}
    with gateway.http.stream("POST", "/v1/completions", json=body) as neighbour:
        next(lines := neighbour.iter_lines())
        beside = answer(gateway, "base")
        lines.close()
    eventually(lambda: gateway.total("vllm:num_requests_running") == 0)
    assert beside == alone["base"]


@pytest.mark.parametrize("predicted", [False, True])
def test_drafting_beside_adapters_is_lossless(gateway, alone, predicted):
    def drafted(model):
        text = alone[model][0]
        prediction = {"prediction": {"type": "content", "content": f"{text[:12]}~{text[13:]}"}}
        return answer(gateway, model, **prediction if predicted else {})

    gateway.pin("auto")
    with gateway.must_accept_and_reject(), ThreadPoolExecutor() as clients:
        assert dict(zip(MODELS, clients.map(drafted, MODELS), strict=True)) == alone


def test_a_seeded_answer_is_the_same_if_its_prefill_is_split(gateway):
    """The second time, all but the prompt's last tokens are in the prefix cache."""
    gateway.pin("auto")
    prompt = [5 + n % 40 for n in range(4 * STEP + 8)]
    hits = [gateway.total("vllm:prefix_cache_hits_total")]
    answers = []
    for _ in range(2):
        answers.append(gateway.tokens(prompt, 16, temperature=1, seed=1))
        hits.append(gateway.total("vllm:prefix_cache_hits_total"))
    assert hits == [hits[0], hits[0], hits[0] + 4 * STEP]
    assert answers[0] == answers[1]


@pytest.fixture(scope="module")
def asked(gateway):
    return options.ask(gateway)


@pytest.mark.parametrize("option", options.CASES)
def test_beside_the_lookup_an_option_gives_what_it_gives_with_no_draft(asked, option):
    undrafted, drafted, accepted = asked[option]
    assert drafted == undrafted
    assert accepted > 0 or option == "beams"
