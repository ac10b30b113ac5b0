"""vLLM's real handlers, parsers, client and detokenizer, over a scripted engine core."""

import asyncio
import contextlib
import json
from itertools import cycle
from types import SimpleNamespace
from unittest import mock

import numpy as np
from starlette.datastructures import State
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from vllm import AsyncEngineArgs, AsyncLLMEngine
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.outputs import LogprobsLists

from app.engine.config.arguments import make_parser
from app.engine.patches.token_by_token import parse_token_by_token
from app.measure.gpu_test.offline.tiny_models import save_tokenizer
from testkit.tiny_model import write_tiny_model

MODEL = "scripted"
_END = "<eos>"
_ROUTES = {
    "chat": ("openai_serving_chat", "create_chat_completion", ChatCompletionRequest),
    "completions": ("openai_serving_completion", "create_completion", CompletionRequest),
    "messages": ("anthropic_serving_messages", "create_messages", AnthropicMessagesRequest),
    "responses": ("openai_serving_responses", "create_responses", ResponsesRequest),
}


class ScriptedCore:
    """Gives every sequence the same tokens, in steps of `(width, whether the client keeps up)`."""

    def __init__(self):
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self.tokens, self.steps, self.running = [], iter(()), {}
        self._has_work = asyncio.Event()

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def add_request_async(self, request):
        self.running[request.request_id] = request.sampling_params, 0
        self._has_work.set()

    async def abort_requests_async(self, ids):
        for one in ids:
            self.running.pop(one, None)

    def shutdown(self, timeout=None):
        pass

    async def get_output_async(self):
        while True:
            while not self.running:
                self._has_work.clear()
                await self._has_work.wait()
            width, keeps_up = next(self.steps)
            if keeps_up:  # Otherwise vLLM merges this step into the one before.
                await asyncio.sleep(0)
            if self.running:
                return self._step(next(iter(self.running)), width)

    def _step(self, request_id, width):
        params, start = self.running.pop(request_id)
        end = min(start + width, len(self.tokens), params.max_tokens)
        output = EngineCoreOutput(request_id, self.tokens[start:end])
        if end == len(self.tokens):
            output.finish_reason = FinishReason.STOP
        elif end == params.max_tokens:
            output.finish_reason = FinishReason.LENGTH
        else:
            self.running[request_id] = params, end
        step = EngineCoreOutputs(outputs=[output])
        if params.logprobs is not None:
            ids = np.array([[token, token] for token in output.new_token_ids])
            values = np.array([[-position / 64] * 2 for position in range(start, end)])
            rows = LogprobsLists(ids, values, np.ones(end - start, dtype=int))
            if hasattr(step, "packed_logprobs"):
                step.packed_logprobs = rows._replace(cu_num_generated_tokens=[0])
            else:
                output.new_logprobs = rows
        return step


class FrontEnd:
    """Two sets of handlers on one client: `vllms` as vLLM makes them, and `ours` with the patch."""

    def __init__(self, runner, folder, form):
        self._runner, self.core = runner, ScriptedCore()
        self.vllms, self.ours = State(), State()
        self.core.tokens = _write_model(folder, form)
        flags = ["--enable-auto-tool-choice", f"--tool-call-parser={form.tools}"] * bool(form.tools)
        flags += [f"--reasoning-parser={form.reasoning}"] * bool(form.reasoning)
        flags += ['--default-chat-template-kwargs={"enable_thinking": true}']
        args = make_parser().parse_args([f"--served-model-name={MODEL}", *flags])
        args.model = str(folder)
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        if form.tools == "openai":
            config.model_config.hf_config.model_type = "gpt_oss"
        with mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=self.core):
            self.client = AsyncLLMEngine.from_vllm_config(config, disable_log_stats=True)
        for state in (self.vllms, self.ours):
            runner.run(init_app_state(self.client, state, args, ("generate",)))
        parse_token_by_token(self.ours, self.client)

    def run(self, coroutine):
        return self._runner.run(coroutine)

    async def open(self, state, route, body, steps):
        self.core.steps = cycle(steps)
        handler, method, request = _ROUTES[route]
        create = getattr(getattr(state, handler), method)
        return await create(request(model=MODEL, **{"stream": True} | body), None)

    def stream(self, state, route, body, steps):
        """The stream's events, as a client decodes them."""

        async def read():
            return [_decode(event) async for event in await self.open(state, route, body, steps)]

        return [event for event in self.run(read()) if event is not None]


@contextlib.contextmanager
def front_end(folder, form):
    with asyncio.Runner() as runner:
        front = FrontEnd(runner, folder, form)
        yield front
        front.client.shutdown()


def _decode(event):
    if not isinstance(event, str):
        return event.model_dump(mode="json", by_alias=True)
    data = event.partition("data: ")[2].strip()
    return None if data == "[DONE]" else json.loads(data)


def _write_model(folder, form):
    """A config and a tokenizer for this answer. Returns its tokens, with the end of text."""
    write_tiny_model(folder)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    # With no merges beyond ASCII, some characters take several tokens.
    text = form.answer.encode("ascii", "ignore").decode()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.add_tokens(form.markers.split())
    tokenizer.add_special_tokens([_END])
    save_tokenizer(tokenizer, folder, eos_token=_END)
    tokens = tokenizer.encode(form.answer + _END).ids
    size = tokenizer.get_vocab_size()
    if form.tools == "openai":
        tokens, size = _write_harmony_tokenizer(folder, form)
    config = json.loads((folder / "config.json").read_text())
    config |= {"vocab_size": size, "max_position_embeddings": 8192, "eos_token_id": tokens[-1]}
    (folder / "config.json").write_text(json.dumps(config))
    return tokens


def _write_harmony_tokenizer(folder, form):
    """Harmony parses the ids of its own vocabulary, so the tokenizer must have the same."""
    encoding = get_encoding()
    tokens = encoding.encode(form.answer, allowed_special="all")
    letters = bytes_to_unicode()
    size = max(tokens) + 1
    spellings = {n: f"<{n}>" for n in range(size)}
    for token in tokens:
        raw = encoding.decode([token], errors="surrogateescape").encode(errors="surrogateescape")
        spellings[token] = "".join(letters[byte] for byte in raw)
    tokenizer = Tokenizer(models.BPE({text: n for n, text in spellings.items()}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(form.markers.split())
    save_tokenizer(tokenizer, folder, eos_token="<|call|>")
    return tokens, tokenizer.get_vocab_size()
