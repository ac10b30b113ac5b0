"""Each fault is shown in the installed vLLM, beside its repair."""

import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers import utils
from vllm.platforms import current_platform
from vllm.v1.sample import rejection_sampler

from app.engine import chunks
from app.engine.compat import has_cpu_sampler_faults
from app.engine.patches.worker import cpu_gemm, cpu_sampler
from drafters.releases import RELEASES


@pytest.fixture(scope="module", autouse=True)
def _kernels_as_in_a_worker():
    current_platform.import_kernels()
    current_platform.register_triton_kernel_overrides()


def test_each_draft_token_gets_the_temperature_of_its_request():
    given = (torch.tensor([0.71, 0.33, 0.0]), torch.tensor([2, 2, 5], dtype=torch.int32), 5, 0, 1)
    expected = torch.tensor([0.71, 0.71, 1, 1, 1])
    # The faulty one first: it returns whatever was last in that memory.
    assert not rejection_sampler.expand_batch_to_tokens(*given).equal(expected)
    assert cpu_sampler.expand_batch_to_tokens(*given).equal(expected)


def test_top_k_on_a_step_with_no_draft():
    request = SimpleNamespace(
        all_greedy=False, temperature=torch.ones(1), top_k=torch.tensor([5]), top_p=None
    )
    given = (torch.empty(0, 100), torch.tensor([0], dtype=torch.int32), request)
    with pytest.raises(RuntimeError, match="max"):
        rejection_sampler.apply_sampling_constraints(*given)
    assert cpu_sampler.apply_sampling_constraints(*given).shape == (0, 100)


def test_the_sampler_is_repaired_only_where_it_is_faulty():
    here = {"cpu": True, "triton": False, "v1": True}
    assert has_cpu_sampler_faults(RELEASES[0], **here)
    assert not has_cpu_sampler_faults(RELEASES[-1], **here)
    for name, value in here.items():
        assert not has_cpu_sampler_faults(RELEASES[0], **here | {name: not value})


@pytest.fixture
def dispatch(monkeypatch):
    monkeypatch.setattr(utils, "dispatch_cpu_unquantized_gemm", lambda layer, _: None)
    cpu_gemm.apply()
    return utils.dispatch_cpu_unquantized_gemm


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 4, 33])
def test_the_packed_product_is_right_to_the_last_place(dispatch, dtype, rows):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(576, 200, dtype=dtype), torch.randn(rows, 576, dtype=dtype)
    exact = x.double() @ layer.weight.double().T + layer.bias.double()
    dispatch(layer, remove_weight=True)
    assert layer.weight.numel() == 0
    product = layer.cpu_linear(x, layer.weight, layer.bias.detach())
    torch.testing.assert_close(product, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize(("dtype", "value"), [(torch.bfloat16, -1e5), (torch.float32, 0.1)])
def test_weights_that_float16_cannot_hold_are_left_to_vllm(dispatch, dtype, value):
    layer = torch.nn.Linear(8, 8, dtype=dtype).requires_grad_(False)
    layer.weight[3, 3] = value
    dispatch(layer, remove_weight=True)
    assert not hasattr(layer, "cpu_linear")


def test_a_chunk_is_built_without_the_check_for_requests_and_reads_the_same():
    def build():
        delta = chunks.chat.DeltaMessage(content="é", tool_calls=[])
        choice = chunks.chat.ChatCompletionResponseStreamChoice(index="1", delta=delta, extra=2)
        text = chunks.completion.CompletionResponseStreamChoice(index=0, text="a")
        head = {"id": "a", "created": 1, "model": "m"}
        called = []
        sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_name))
        try:
            built = (
                chunks.chat.ChatCompletionStreamResponse(**head, choices=[choice]),
                chunks.completion.CompletionStreamResponse(**head, choices=[text]),
            )
        finally:
            sys.setprofile(None)
        texts = [one.model_dump_json(exclude_unset=True) for one in built]
        return texts, "__log_extra_fields__" in called

    for kind in chunks.CHUNK_CLASSES:
        kind.model_rebuild(force=True)
    before, checked = build()
    assert checked
    chunks.lighten_chunks()
    assert build() == (before, False)
    with pytest.raises(ValueError, match="index"):
        chunks.completion.CompletionResponseStreamChoice(index="first", text="a")
