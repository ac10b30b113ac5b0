import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from app.measure.gpu_test.offline.tiny_models import PAIRS, QWEN3

ROCM_ATTN = "--attention-backend=ROCM_ATTN"
UNIFIED = "ROCM_AITER_UNIFIED_ATTN"
YARN = {"rope_type": "yarn", "factor": 2}


@pytest.fixture(autouse=True)
def _beside_the_checkpoints(checkpoints, monkeypatch):
    monkeypatch.chdir(checkpoints)


def flags(method):
    target, drafter = PAIRS[method]
    return [target, f"--spec-model={drafter}" if drafter else "--spec-method=mtp"]


def assert_only(checked, level, pattern):
    """One kind of complaint, or with no level none at all."""
    complaints = {name for name in ("error", "warning") if checked.said(name)}
    assert (complaints, checked.code) == ({level} - {None}, int(level == "error")), checked
    assert level is None or re.search(pattern, checked.said(level)), checked


@pytest.mark.parametrize("method", PAIRS)
def test_each_pair_that_the_engine_tests_serve_passes_every_rule(check, method):
    checked = check(*flags(method))
    assert checked.report["method"] == method
    assert {finding["level"] for finding in checked.report["findings"]} == {"ok"}


@pytest.mark.parametrize(
    ("drafter", "changes", "level", "pattern"),
    [
        ("eagle3", {"hidden_size": 96}, "error", "expects hidden size 96, but qwen3 has 128"),
        ("eagle3", {"hidden_size": 96, "target_hidden_size": 128}, None, ""),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 4]}, None, ""),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 5]}, "error", "reads layer 5"),
        ("dspark", {"target_layer_ids": [3]}, None, ""),
        ("dspark", {"target_layer_ids": [4]}, "error", "reads layer 5"),
        ("dflash", {"dflash_config": {"target_layer_ids": [4]}}, "error", "reads layer 5"),
        ("dflash", {"num_target_layers": 3}, "warning", "a target of 3 layers"),
        ("eagle3", {"vocab_size": 200}, "error", "has 200 tokens"),
        ("eagle3", {"vocab_size": 129}, "warning", "padding"),
        ("eagle3", {"vocab_size": 64}, "warning", "only the tokens that it drafts"),
        ("gemma4_assistant", {}, "error", "qwen3 is not one"),
    ],
)
def test_a_head_against_its_target(check, edited, drafter, changes, level, pattern):
    assert_only(check("qwen3", "--spec-model", edited(drafter, **changes)), level, pattern)


@pytest.mark.parametrize("given_method", ["mtp", "eagle3", "dflash", "dspark", "draft-model"])
def test_an_explicit_method_that_contradicts_the_checkpoint(check, edited, given_method):
    drafters = {name: name for name in ("eagle3", "dflash", "dspark")}
    for found, drafter in (drafters | {"draft-model": edited("qwen3")}).items():
        checked = check("qwen3", "--spec-method", given_method, "--spec-model", drafter)
        assert_only(
            checked, None if found == given_method else "error", f"is a checkpoint for {found}"
        )


def test_what_shows_no_method_is_taken_at_its_word(check, edited):
    unmarked = edited("qwen3", num_hidden_layers=1)
    for method in ("eagle3", "draft-model", "dfly"):
        checked = check("qwen3", "--spec-method", method, "--spec-model", unmarked)
        assert (checked.code, checked.report["method"]) == (0, method)
        assert checked.said("warning" if method == "dfly" else "not checked")
    assert_only(check("qwen3", "--spec-tokens=3"), "error", "no method or model")


def test_a_speculators_checkpoint_as_the_model_names_its_target(check, edited):
    verifier = {"name_or_path": "qwen3", "architectures": ["LlamaForCausalLM"]}
    config = {"verifier": verifier, "proposal_methods": [{"speculative_tokens": 5}]}
    checked = check(edited("eagle3", speculators_config=config))
    assert (checked.report["target"], checked.report["speculative_tokens"]["start"]) == ("qwen3", 5)
    assert_only(checked, "warning", "trained for a LlamaForCausalLM")


@pytest.mark.parametrize("method", ["dflash", "dspark"])
@pytest.mark.parametrize(("tokens", "level"), [(1, None), (3, None), (4, "warning")])
def test_k_above_the_block_is_only_a_warning(check, method, tokens, level):
    assert_only(check(*flags(method), "--spec-tokens", tokens), level, "trained to draft 3")


@pytest.mark.parametrize(("tokens", "level"), [(2, None), (4, "error"), (6, None)])
def test_k_above_the_mtp_depth_is_a_multiple(check, edited, tokens, level):
    target = edited("mimo", num_nextn_predict_layers=3)
    checked = check(target, "--spec-method=mtp", "--spec-tokens", tokens)
    assert_only(checked, level, "1 to 3, or a multiple of 3")


def test_mtp_layers_that_an_export_dropped(check, edited):
    target = edited("mimo")
    tensors = load_file(target / "model.safetensors")
    index = {"weight_map": {name: "model.safetensors" for name in tensors if "mtp" not in name}}
    (target / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_only(check(target, "--spec-method=mtp"), "error", "its weights have none")
    # DeepSeek numbers its MTP layer on from the last.
    index["weight_map"]["model.layers.4.mlp.up_proj.weight"] = "model.safetensors"
    (target / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_only(check(target, "--spec-method=mtp"), None, "")


def test_a_family_that_does_not_declare_its_mtp_layers_is_not_refused(check, edited):
    target = edited("qwen3", model_type="qwen3_next")
    assert "how many MTP layers" in check(target, "--spec-method=mtp").said("not checked")
    assert check("qwen3", "--spec-method=mtp", "--spec-model", target).code == 0
    assert_only(check("qwen3", "--spec-method=draft-model", "--spec-model=mimo"), "warning", "MTP")
    assert_only(check("qwen3", "--spec-method=mtp"), "error", "no MTP layers")
    assert_only(check("qwen3", "--spec-method=dspark"), "error", "carries no DSpark")


@pytest.mark.parametrize(
    ("excluded", "scaled", "level"),
    [(["lm_head"], False, "warning"), (["re:.*mtp.*"], False, None), ([], True, None)],
)
def test_mtp_layers_against_the_quantization_config(check, edited, excluded, scaled, level):
    target = edited("mimo", quantization_config={"quant_method": "fp8", "ignore": excluded})
    if scaled:
        tensors = load_file(target / "model.safetensors")
        scale = {"model.mtp_layers.0.input_proj.weight_scale": tensors["model.norm.weight"].copy()}
        save_file(tensors | scale, target / "model.safetensors")
    assert_only(check(target, "--spec-method=mtp"), level, "does not exclude them")


def test_padding_is_named_with_what_this_vllm_does(check, edited):
    pair = [edited("qwen3", vocab_size=152064), "--spec-model", edited("qwen3", vocab_size=151936)]
    assert_only(check(*pair), "error", "padding, but vLLM 0.36 refuses it. Resize")
    pair.append("--vllm-version=0.32")
    assert_only(check(*pair), "error", "vLLM 0.32 refuses it. Set use_heterogeneous_vocab")
    assert_only(check(*pair, "-sc.use_heterogeneous_vocab=true"), None, "")


@pytest.mark.parametrize(("moved", "level"), [(0, None), (2, "warning"), (100, "error")])
def test_a_draft_model_is_compared_token_by_token(check, edited, moved, level):
    drafter = edited("qwen3")
    tokenizer = json.loads((drafter / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    texts = list(vocabulary)[2 : 2 + moved]
    vocabulary |= dict(zip(texts, [vocabulary[text] for text in texts][::-1], strict=True))
    (drafter / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert_only(check("qwen3", "--spec-model", drafter), level, "stand for other text")


@pytest.mark.parametrize(
    ("drafter", "rope", "version", "length"),
    [
        ("qwen3", None, "0.32", 512),
        ("qwen3", None, "0.33", 64),
        ("eagle3", None, "0.35", 512),
        ("eagle3", YARN, "0.33", 512),
        ("eagle3", YARN, "0.35", 64),
    ],
)
def test_a_shorter_context_is_never_silent(check, edited, drafter, rope, version, length):
    drafter = edited(drafter, max_position_embeddings=64, rope_scaling=rope)
    argv = ["qwen3", "--spec-model", drafter, "--vllm-version", version]
    assert check(*argv).report["context_length"] == length
    assert_only(check(*argv), "warning", "over 64" if length == 64 else "are served")
    assert_only(check(*argv, "--max-model-len", "64"), None, "")


def test_memory_comes_from_the_headers_where_they_are(check, checkpoints):
    tensors = load_file(checkpoints / "mimo/model.safetensors")
    own = sum(tensor.nbytes for name, tensor in tensors.items() if "mtp" in name)
    memory = {"weights_bytes": own, "weights_from": "headers", "cache_bytes_per_token": 2 * 64 * 4}
    assert check(*flags("mtp"), "--dtype=float32").report["memory"].items() > memory.items()
    assert check(*flags("gemma4-mtp")).report["memory"]["cache_bytes_per_token"] == 0


@pytest.mark.parametrize(
    ("method", "line", "level", "pattern"),
    [
        ("eagle3", "-sc.rejection_sample_method=synthetic", "error", "changes the output"),
        ("eagle3", "-sc.rejection_sample_method=fly", "error", "changes the output"),
        ("eagle3", "-sc.rejection_sample_method=block", None, ""),
        ("eagle3", '--hf-overrides {"hidden_size":64}', "error", "has 64"),
        ("eagle3", "--platform=rocm", None, ""),
        ("eagle3", f"--platform=rocm {ROCM_ATTN}", "warning", "half the throughput"),
        ("dspark", f"--platform=rocm {ROCM_ATTN}", "warning", "prefill kernel"),
        ("eagle3", f"--platform=rocm -sc.attention_backend={UNIFIED}", None, ""),
        ("eagle3", "--platform=cuda", None, ""),
        ("eagle3", "--platform=cuda --attention-backend rocm_attn", "error", "ROCm only"),
        ("mtp", "--platform=rocm -ac.backend FLASHINFER", "error", "NVIDIA only"),
        ("dflash", f"--platform=rocm {ROCM_ATTN}", "warning", "collapse in a batch"),
        ("dflash", f"--platform=rocm -sc.attention_backend={UNIFIED}", "error", "non-causal"),
        ("dflash", f"--platform=rocm --attention-backend={UNIFIED}", "warning", "names none"),
        ("dspark", f"--platform=rocm --attention-backend={UNIFIED}", "warning", "names none"),
        ("dspark", f"--platform=rocm -sc.attention_backend={UNIFIED}", "error", "non-causal"),
        (
            "dspark",
            f"--platform=rocm --attention-backend={UNIFIED} -sc.attention_backend=triton_attn",
            None,
            "",
        ),
        ("dspark", "--platform=cpu --vllm-version=0.32", "warning", "triton-cpu"),
        ("gemma4-mtp", "--platform=rocm", None, ""),
        ("gemma4-mtp", "--platform=rocm --attention-backend=ROCM_ATTN", "warning", "TRITON_ATTN"),
        (
            "gemma4-mtp",
            "--platform=rocm --attention-backend=ROCM_ATTN --hf-overrides.global_head_dim=512",
            "error",
            "heads of size 512",
        ),
        ("mtp", "--vllm-version=0.40", "warning", "treats 0.40 as 0.36"),
    ],
)
def test_settings_and_platforms(check, method, line, level, pattern):
    assert_only(check(*flags(method), *line.split()), level, pattern)


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v41"])
def test_deepseeks_own_dspark_drafter_takes_the_targets_backend(check, edited, kind):
    target = edited("qwen3", model_type=kind, dspark_block_size=3)
    line = [target, "--spec-method=dspark", "--platform=rocm", f"--attention-backend={UNIFIED}"]
    assert_only(check(*line), "error", "non-causal")


def test_eagle3_takes_the_targets_backend_on_v2_only(check, monkeypatch):
    line = [*flags("eagle3"), "--platform=rocm", "--attention-backend=ROCM_AITER_FA"]
    assert_only(check(*line, "--vllm-version=0.33"), None, "")
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    assert_only(check(*line, "--vllm-version=0.33"), "warning", "ROCM_ATTN, the default")


@pytest.mark.parametrize(
    ("flag", "meant"), [("--spec-modle", "--spec-model"), ("--platfrom", "--platform")]
)
def test_a_misspelt_flag_of_ours_is_not_taken_for_one_of_vllm(draftgate, flag, meant):
    outcome = draftgate("check", "qwen3", flag, "x")
    assert (outcome.code, f"Did you mean '{meant}'" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("line", "max_k", "width"),
    [
        ("--platform=cuda", 6, 7),
        ("--platform=cuda --max-num-batched-tokens=5120", 4, 4),
        ("--platform=cuda --max-num-seqs=256", 6, None),
        ("--platform=rocm", 6, None),
    ],
)
def test_with_lora_the_drafts_are_narrowed_to_the_steps_budget(check, line, max_k, width):
    checked = check(*flags("eagle3"), "--enable-lora", *line.split())
    assert_only(checked, None, "")
    assert f"K will follow the load, from 0 to {max_k}" in checked.said("ok")
    narrowed = re.search(r"at most (\d+) tokens, because with LoRA", checked.said("ok"))
    assert (narrowed and int(narrowed[1])) == width


def test_data_parallelism_is_pointed_to_the_router(check):
    assert_only(check(*flags("eagle3"), "-dp", "8"), "warning", "all 8 .* behind a router")


def test_variables_that_matter(check, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    assert_only(check(*flags("dspark"), "--vllm-version=0.33"), "error", "Unset it")
    monkeypatch.setenv("VLLM_ROCM_QUICK_REDUCE_QUANTIZATION", "INT4")
    assert_only(check(*flags("dspark")), "warning", "changes the numerics")


@pytest.mark.parametrize(("version", "level"), [("0.34", "error"), ("0.35", None)])
def test_drafts_of_varying_length_for_qwen3_5_on_a_cpu(check, edited, version, level):
    argv = [edited("qwen3", model_type="qwen3_5"), "--spec-method=ngram", "--platform=cpu"]
    assert_only(check(*argv, "--vllm-version", version), level, "corrupts")


KEYS = [*QWEN3, "architectures", "text_config", "dflash_config", "speculators_config", "verifier"]
KEYS += ["block_size", "target_layer_ids", "rope_scaling", "factor", "quantization_config"]
KEYS += ["num_nextn_predict_layers", "proposal_methods", "layer_types", "draft_vocab_size"]
SCALARS = st.sampled_from([None, True, 0, -1, 4, 2.5, 10**400, "", "eagle3", "\ud800\x1b"])
CONFIGS = st.dictionaries(
    st.sampled_from(KEYS),
    st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(st.sampled_from(KEYS), v)),
    max_size=3,
)


@settings(max_examples=80, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(sorted(PAIRS)), CONFIGS, CONFIGS)
def test_any_config_gets_a_report_in_plain_text(draftgate, edited, method, ours, theirs):
    target, drafter = PAIRS[method]
    flag = f"--spec-model={edited(drafter, **ours)}" if drafter else "--spec-method=mtp"
    outcome = draftgate("check", edited(target, **theirs), flag, "--platform=rocm")
    assert outcome.code in (0, 1)
    assert outcome.out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--speculative-model d --num-speculative-tokens 5", "dropped it. Use --spec-model"),
        ("--num_speculative_tokens=5", "Use --spec-tokens"),
        ("--ngram-prompt-lookup-max 4", "`prompt_lookup_max` in --speculative-config"),
        ("--use-v2-block-manager", "nothing takes its place"),
        ("--max-modle-len 5", "Did you mean '--max-model-len'"),
        ("--mamba-cache-mode all", "vLLM 0.34 was the last"),
        ("--max-tokenize-tokens 5 --vllm-version 0.33", "came with vLLM 0.35"),
        ("--headless", "--headless is not supported"),
        ("--grpc-port 9", "--grpc-port is not supported"),
        ("-asc 2", "--api-server-count is not supported"),
        ("--spec-method medusa --spec-model d", "no drafting method 'medusa'"),
        ("--spec-method ngram -sc.prompt_lokup_max 3", "Did you mean 'prompt_lookup_max'"),
    ],
)
def test_a_name_that_the_release_lacks_is_refused_without_vllm(draftgate, line, message):
    outcome = draftgate("check", "qwen3", "--vllm-version=0.35", *line.split())
    assert outcome.code == 2
    assert message in outcome.err


@pytest.mark.parametrize(
    ("line", "own", "pattern"),
    [
        ("-tp 2 --platform cpu --vllm-version 0.32", 1, "V1 runner needs them equal"),
        ("--tensor-parallel 2 --platform rocm", 1, None),
        ("-tp=1", 2, "only 1 or the target's"),
        ("--tensor_parallel_size 3", 3, "cannot split among 3 ranks"),
    ],
)
def test_the_tensor_parallelism_of_a_draft_model(check, edited, line, own, pattern):
    model = edited("qwen3", num_attention_heads=4)
    drafter = json.dumps({"model": str(model), "draft_tensor_parallel_size": own})
    errors = check(model, f"--speculative-config={drafter}", *line.split()).said("error")
    assert pattern in errors if pattern else not errors
