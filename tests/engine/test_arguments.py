"""What the real vLLM makes of a deployment, up to where the weights would load."""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import shlex
import shutil
import socket
from pathlib import Path
from unittest import mock

import pydantic
import pytest
import vllm
from PIL import Image
from vllm import AsyncEngineArgs
from vllm.config import SpeculativeConfig
from vllm.entrypoints.launchers import launcher
from vllm.multimodal.media import MediaConnector
from vllm.reasoning import ReasoningParserManager
from vllm.triton_utils import HAS_TRITON
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import drafters
from app.cli.preflight import preflight
from app.config import load_deployment
from app.config.export import as_yaml
from app.config.flags import engine_options, read_flags, split_flags
from app.config.layers import OWN_OPTIONS, option_name
from app.config.refused import REFUSED, REFUSED_VARIABLES, refuse_unsupported
from app.cpu import settings as cpu
from app.engine.config import arguments
from app.engine.config.arguments import flags_as_options
from app.engine.config.resolve import configure_process
from app.engine.engine import Engine
from app.errors import DraftgateError, UsageError
from app.measure.launch.launcher import free_port
from app.patching import compat
from app.speculation.config.drafter import speculative_config
from drafters.presets import presets
from tests.checkpoints import write_checkpoints
from tests.support import ROOT

# vLLM's modules that we run. Its launcher, which acts on the other flags, is not among them.
MODULES_THAT_WE_RUN = [
    "launchers/api_server/app_state.py",
    "launchers/utils/server_utils.py",
    "generate/api_router.py",
    "mcp/tool_server.py",
    "openai/*completion/api_router.py",
    "serve/exception_handling/**/*.py",
    "serve/instrumentator/offline_docs.py",
    "serve/middleware/register.py",
    "serve/tokenize/api_router.py",
    "../plugins/endpoint_plugins/interface.py",
]
OUR_READERS_OF_FLAGS = ("engine", "config/resolve", "config/http", "lifecycle/socket_bind")


@pytest.fixture
def parse():
    def parse(line):
        deployment = load_deployment(shlex.split(line), {})
        return arguments.parse_arguments(deployment, arguments.make_parser())

    return parse


@pytest.mark.parametrize(
    "line",
    [
        "m -tp 2 --max-model-len 32k --no-enable-prefix-caching --served-model-name a b",
        """--dtype half m -sc '{"method": "eagle3", "model": "d", "num_speculative_tokens": 3}'""",
        "m --hf-overrides.rope.factor 2 --gpu_memory_utilization=0.5 --api-server-count 1",
        "m --config {file} --seed 2",
        "m -tp 2 -dp 2 --distributed-executor-backend ray --data-parallel-backend ray",
    ],
)
def test_a_command_line_means_what_it_means_to_vllm(parse, write, line):
    flat = "seed: 1\nmax-num-seqs: 7\ntrust-remote-code: true\nserved-model-name: [a, b]\n"
    line = line.replace("{file}", write(flat)) + " --host 127.0.0.1 --shutdown-timeout 5"
    parser = vllm.utils.argparse_utils.FlexibleArgumentParser()
    compat.cli_args.make_arg_parser(parser.add_subparsers().add_parser("serve"))
    theirs, ours = vars(parser.parse_args(["serve", *shlex.split(line)])), vars(parse(line))
    assert ours["model"] == theirs["model_tag"] == "m"
    names = theirs.keys() - {"model", "model_tag", "api_server_count"}
    assert {name: ours[name] for name in names} == {name: theirs[name] for name in names}


def test_every_front_end_flag_is_acted_on_or_refused():
    folder = Path(vllm.__file__).parent / "entrypoints"
    paths = [path for pattern in MODULES_THAT_WE_RUN for path in folder.glob(pattern)]
    paths += [ROOT / f"app/engine/{name}.py" for name in OUR_READERS_OF_FLAGS]
    source = "".join(path.read_text() for path in paths)
    functions = [launcher.setup_server, compat.cli_args.resolve_default_chat_template_kwargs]
    functions += filter(None, [getattr(launcher, "init_parser_plugin", None)])
    source += "".join(map(inspect.getsource, functions))
    names = {field.name for field in dataclasses.fields(compat.cli_args.FrontendArgs)}
    used = set(re.findall(r'(?:args\.|")(\w+)', source))
    assert names - used - set(REFUSED) == set()


@pytest.mark.parametrize(
    "flags",
    ["--headless", "--api-server-count 2", "--grpc", "--no-enable-flash-late-interaction"],
)
def test_a_flag_that_we_cannot_honour_is_refused_by_name(parse, flags):
    with pytest.raises(UsageError, match=f"^{flags.split()[0]} is not supported"):
        parse(f"m {flags}")


def test_every_refusal_is_in_the_manual():
    manual = (ROOT / "docs/configuration.md").read_text()
    names = [name.replace("_", "-") for name in REFUSED] + [*REFUSED_VARIABLES]
    assert [name for name in names if name not in manual] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("engine:\n  max_modl_len: 9", "line 3: .*Did you mean 'max_model_len'"),
        ("max-modl-len: 9", "line 2: .*Did you mean 'max_model_len'"),
        ("engine:\n  max_num_seqs: many", "line 3: .*invalid int value: 'many'"),
        ("engine:\n  enforce_eager: maybe", "line 3: .*true or false"),
        ("drafter:\n  method: ngram\n  prompt_lokup_max: 3", "line 4: .*'prompt_lookup_max'"),
        ("drafter:\n  method: egale3\n  model: d", "line 3: .*Did you mean 'eagle3'"),
    ],
)
def test_a_mistake_in_an_option_of_vllm_names_its_line(parse, write, text, message):
    path = write(f"model: m\n{text}")
    with pytest.raises(UsageError, match=message):
        parse(f"--config {path}")


def test_a_misspelt_flag_names_the_nearest_and_not_its_value(parse):
    with pytest.raises(UsageError, match="Did you mean '--api-key'") as error:
        parse("m --apikey s3cret")
    assert "s3cret" not in str(error.value)


def test_check_takes_no_flag_of_vllm_for_a_misspelling(draftgate, tiny_model):
    actions = arguments.make_parser().actions
    names = (flag for flag in actions if flag.startswith("--"))
    flags = [flag for flag in names if option_name(flag) not in (*OWN_OPTIONS, "config", "help")]
    assert len(flags) > 200
    flags = [f"{flag}=1" for flag in flags if actions[flag].dest not in REFUSED]
    outcome = draftgate("check", tiny_model, f"--vllm-version={compat.RELEASE}", *flags)
    assert (outcome.err, "Target:" in outcome.out) == ("", True)


def test_a_refused_option_may_be_given_its_default(write):
    defaults = {name: arguments.make_parser().get_default(name) for name in REFUSED}
    file = write(json.dumps({"version": 1, "model": "m", "engine": defaults}))
    deployment = load_deployment(["--config", file], {})
    assert deployment.engine["data_parallel_supervisor_port"] > 0
    refuse_unsupported(deployment, {}, compat.RELEASE)
    flags = ["--config", file, "--data-parallel-supervisor-port=1"]
    with pytest.raises(UsageError, match="supervisor-port is not supported"):
        refuse_unsupported(load_deployment(flags, {}), {}, compat.RELEASE)


def test_vllm_knows_each_of_our_methods_and_one_of_its_own_gets_a_note(caplog):
    def resolve(name, *flags):
        return speculative_config(load_deployment(["m", "--spec-method", name, *flags], {}))

    for method in drafters.methods():
        resolve(method.name, *["--spec-model=d"] * (method.checkpoint == "required"))
    assert not caplog.text
    other = "extract_hidden_states"
    assert resolve(other, "--spec-model=d") == {"method": other, "model": "d"}
    assert f"does not know the method '{other}'" in caplog.text


def test_no_flag_of_vllm_is_taken_for_one_of_ours():
    flags = [flag for flag in arguments.make_parser().actions if flag.startswith("--")]
    shared = {"model", "config", "host", "port", "speculative_config"}
    taken = {option_name(flag) for flag in flags if not split_flags([f"{flag}={{}}"]).for_vllm}
    assert {name for name in taken if not name.startswith("spec_")} == shared


@pytest.mark.parametrize(
    ("flags", "fetched", "redirects"),
    [("", False, "0"), ("--allowed-media-domains *", True, None)],
)
def test_no_media_url_is_fetched_unless_the_operator_allows_it(parse, flags, fetched, redirects):
    args = parse(f"m {flags}")
    configure_process(load_deployment(["m"], {}), args, {})
    domains = args.allowed_media_domains
    image = io.BytesIO()
    Image.new("RGB", (1, 1)).save(image, "PNG")
    network = mock.Mock(**{"get_bytes.return_value": image.getvalue()})
    with contextlib.suppress(ValueError):
        MediaConnector(connection=network, allowed_media_domains=domains).fetch_image(
            "http://images.example/a.png"
        )
    assert network.get_bytes.called == fetched
    assert os.environ.get("VLLM_MEDIA_URL_ALLOW_REDIRECTS") == redirects


@pytest.mark.parametrize(
    ("flags", "keys"), [([], ("from-vllm",)), (["--api-key", "a", "b"], ("a", "b"))]
)
def test_the_key_of_vllm_holds_unless_a_flag_beats_it(tiny_model, monkeypatch, flags, keys):
    monkeypatch.setenv("VLLM_API_KEY", "from-vllm\n")
    argv = [str(tiny_model), "--port=0", *flags]
    with contextlib.closing(Engine(load_deployment(argv, {}))) as engine:
        assert engine.front_end.api_keys == keys


def test_a_gateway_that_is_still_loading_holds_its_port(tiny_model):
    deployment = load_deployment([str(tiny_model), f"--port={free_port()}"], {})
    with contextlib.closing(Engine(deployment)), pytest.raises(DraftgateError, match="in use"):
        Engine(deployment)


def test_a_socket_file_is_taken_over_only_if_no_one_listens(tiny_model, tmp_path):
    deployment = load_deployment([str(tiny_model), f"--uds={tmp_path}/s"], {})
    with socket.socket(socket.AF_UNIX) as earlier:
        earlier.bind(f"{tmp_path}/s")
    with contextlib.closing(Engine(deployment)), pytest.raises(DraftgateError, match="in use"):
        Engine(deployment)


@pytest.mark.parametrize(
    ("flags", "eager", "sizes_cache"),
    [
        ("", True, True),
        ("--no-enforce-eager", False, True),
        ("--config {file}", False, False),
        ("-O2", False, True),
        ("--gpu-memory-utilization 0.5", True, False),
    ],
)
def test_cpu_choices_give_way_to_the_user(parse, write, flags, eager, sizes_cache):
    line = "m " + flags.format(file=write("no-enforce-eager: yes\ndevice-memory-utilization: 0.5"))
    given = engine_options(load_deployment(line.split(), {}), compat.RELEASE)
    choices = cpu.choose_for_cpu(parse(line), given)
    assert (choices.enforce_eager, choices.sizes_cache) == (eager, sizes_cache)


def test_the_cpu_choices_reach_the_config(tiny_model):
    with contextlib.closing(Engine(load_deployment([str(tiny_model), "--port=0"], {}))) as engine:
        assert engine._config.model_config.enforce_eager
        assert engine._config.cache_config.kv_cache_memory_bytes
    assert "hugetlb" in os.environ["GLIBC_TUNABLES"]


def test_parsing_changes_no_variable_and_adds_nothing_to_the_namespace(parse):
    before = dict(os.environ)
    assert vars(parse("m")).keys() == vars(arguments.make_parser().parse_args([])).keys()
    assert dict(os.environ) == before


def test_the_method_is_told_from_the_checkpoint_when_none_is_given(tiny_model):
    argv = [str(tiny_model), f"--spec-model={tiny_model}", "--spec-tokens=2", "--port=0"]
    with contextlib.closing(Engine(load_deployment(argv, {}))) as engine:
        assert str(engine.drafter) == f"draft-model ({tiny_model}), K=2"


@pytest.mark.skipif(
    not compat.RELEASE.overriding_words, reason="this vLLM keeps an explicit method"
)
def test_a_method_that_vllm_would_override_is_refused(draftgate, tiny_model, tmp_path):
    drafter = shutil.copytree(tiny_model, tmp_path / "eagle3-runs")
    flags = ["--spec-method=draft-model", f"--spec-model={drafter}", "--port=0"]
    assert "holds 'eagle3'" in draftgate("serve", tiny_model, *flags).err
    outcome = draftgate("serve", tiny_model, *flags, "--skip-check")
    assert outcome.code == 2
    assert "the method is draft-model, but vLLM takes" in outcome.err


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--port={taken}", 1, "Choose another --port"),
        ("--max-model-len=9999", 2, "vLLM refuses these settings: .*9999"),
        ("--ssl-certfile=missing.pem", 2, "The TLS files cannot be loaded"),
        ("--middleware=no.such", 2, "--middleware cannot be loaded"),
        ("--runner=pooling", 2, "only generates text"),
        ("--close-metrics", 2, "--close-metrics needs a key"),
        ("--api-key-file=missing", 2, "Cannot read the key file missing"),
    ],
)
def test_a_start_that_cannot_work_ends_in_one_line(draftgate, tiny_model, flags, code, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flag = flags.format(taken=taken.getsockname()[1])
        outcome = draftgate("serve", tiny_model, "--port=0", flag)
    assert outcome.code == code
    assert re.match(f"draftgate serve: .*{message}", outcome.err.splitlines()[-1])


@pytest.mark.parametrize("name", presets())
def test_every_preset_parses(parse, name, monkeypatch):
    # Offline, vLLM would look for the model's files in the cache.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    args, preset = parse(f"--preset {name}"), presets()[name]
    compat.cli_args.validate_parsed_serve_args(args)
    launcher.validate_api_server_args(args)
    engine = AsyncEngineArgs.from_cli_args(args)
    assert (engine.model, engine.trust_remote_code) == (preset.model, False)
    assert args.reasoning_parser in ("", *ReasoningParserManager.list_registered())
    drafter = args.speculative_config
    assert drafter["num_speculative_tokens"] == preset.drafter["num_speculative_tokens"]
    backends = {args.attention_backend, drafter.get("attention_backend")} - {None}
    assert backends <= set(AttentionBackendEnum.__members__)
    moe_backend = SpeculativeConfig.__annotations__["moe_backend"]
    pydantic.TypeAdapter(moe_backend).validate_python(drafter.get("moe_backend"))
    # Later releases have the V2 runner alone, and no variable to ask for it.
    variables = preset.environment.keys() - {"VLLM_USE_V2_MODEL_RUNNER"}
    assert variables <= vllm.envs.environment_variables.keys()


def test_serve_checks_first_wherever_the_model_stands(draftgate, tiny_model, tmp_path):
    head = f"--spec-model={write_checkpoints(tmp_path) / 'eagle3'}"
    for argv in ([tiny_model, head], [head, "--max-num-seqs", "4", tiny_model]):
        outcome = draftgate("serve", *argv)
        assert outcome.code == 1
        assert f"expects hidden size 128, but {tiny_model} has 64" in outcome.err
        assert "Loading vLLM" not in outcome.err


@pytest.mark.skipif(HAS_TRITON, reason="the V2 runner is available")
def test_dspark_on_the_v1_runner_is_refused_with_the_way_out(draftgate, tmp_path):
    root = write_checkpoints(tmp_path)
    outcome = draftgate("serve", root / "qwen3", "--spec-model", root / "dspark", "--port=0")
    assert outcome.code == 2
    assert re.search("does not support: dspark.*use a GPU, or .* triton-cpu", outcome.err)


def test_an_untested_version_gets_a_warning_and_still_starts(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    with contextlib.closing(Engine(load_deployment([str(tiny_model), "--port=0"], {}))) as engine:
        assert engine.model == str(tiny_model)
    assert "treats 0.99.0 as 0.36" in caplog.text


def test_flags_become_options_of_a_file_that_mean_the_same(write):
    flags = ["--seed=3", "-tp", "2", "m", "--no-enable-prefix-caching", "--trust-remote", "-O1"]
    flags += ["--served-model-name", "1.10", "b", "--max_model_len", "4k", "--disable-log-stats"]
    flags += ["--hf-overrides.a.b=1", "--middleware=x.y", "--middleware=x.z", "-cc.mode", "0"]
    flags += ["--allowed-origins", '["a"]', "--gpu-memory-utilization=0.5", "--hf-token"]
    flags += ["--hf-overrides.a.c", "1.5k", "--hf-overrides.d+=x,y", "--hf-overrides.d+", "z"]
    given = load_deployment(flags, {})
    model, (_, options) = given.model, flags_as_options(given)
    assert (model, options["served_model_name"], options["seed"]) == ("m", ["1.10", "b"], 3)
    file = write(as_yaml({"version": 1, "model": model, "engine": options}))
    both = (given, load_deployment(["--config", file], {}))
    parsed = (arguments.parse_arguments(one, arguments.make_parser()) for one in both)
    ours, theirs = (vars(args) | {"model_tag": None} for args in parsed)
    assert ours == theirs


def test_the_table_has_the_number_of_values_of_each_flag():
    for flag, action in arguments.make_parser().actions.items():
        (read, *_) = read_flags([flag, "a", "b"], compat.RELEASE)
        assert len(read.values) == {0: 0, None: 1, "?": 1, "+": 2, "*": 2}[action.nargs], flag


def test_the_flags_of_a_newer_vllm_reach_its_parser(parse, monkeypatch, caplog):
    def with_new_flags(parser, add=compat.cli_args.make_arg_parser):
        add(parser)
        parser.add_argument("--new-switch", action="store_true")
        parser.add_argument("--new-sizes", nargs="+", type=int)

    monkeypatch.setattr(compat.cli_args, "make_arg_parser", with_new_flags)
    line = "--new-switch m --new-sizes 1 2"
    args, deployment = parse(line), load_deployment(line.split(), {})
    assert (args.model, args.new_switch, args.new_sizes) == ("m", True, [1, 2])
    assert flags_as_options(deployment) == ("m", {"new_switch": True, "new_sizes": [1, 2]})
    assert preflight(deployment) is deployment
    assert "does not know --new-switch" in caplog.text
