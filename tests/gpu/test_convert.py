"""`convert` with real kernels: a sample of the tests that also run on the fake driver, and those that need a GPU."""

import contextlib

import pytest

import jitgemm
from tests.gpu.exact import integers
from tests.torch_models import assert_as_close_as_stock, calls, distance, tokens
from tests.torch_samples import NAMES, check_samples
from tests.unit import test_torch_backward as backward
from tests.unit import test_torch_convert as modules
from tests.unit import test_torch_models as models
from tests.unit import test_torch_norms as norms
from tests.unit import test_torch_quantised as quantised

test_decoding = models.test_a_llama_layer_is_four_gemms_and_generates_the_same_text
test_training = models.test_a_small_layer_trains_on_our_kernels_only_if_capped
test_saving = models.test_saving_loading_and_copying_keep_every_bit
test_stacks_are_freed = models.test_the_stack_is_freed_with_its_weights_and_made_again_by_a_move
test_packed_weights_are_written = modules.test_a_packed_weight_is_read_and_written_like_a_plain_one
test_packed_data_is_assigned = modules.test_assigning_to_a_packed_weights_data_changes_no_other_tensor
test_offloading = modules.test_accelerate_offloads_a_packed_model
test_checkpointing = backward.test_checkpointing_when_only_one_pass_is_watched
test_batched_gradients = backward.test_batched_gradients
test_encoder = modules.test_a_transformer_encoder_with_a_padding_mask
test_convolution = modules.test_a_convolution_is_taken_for_inference_in_channels_last
test_convolution_layouts = modules.test_a_convolutions_result_has_torchs_layout
test_fp8_layer = quantised.test_an_fp8_layer
test_fp8_experts = quantised.test_fp8_experts
test_mxfp4_experts = quantised.test_mxfp4_experts
test_norms, fused = norms.test_each_form_keeps_its_roundings, norms.fused
test_norms_gradients = norms.test_gradients_are_those_of_the_modules_own_code


@pytest.fixture
def device(torch):
    torch.manual_seed(0)
    return "cuda"


@backward.OPTIONS
def test_checkpointing_with_autocast_around_the_forward_pass(torch, device, options):
    passes = lambda model: torch.autocast("cuda", torch.bfloat16), contextlib.nullcontext
    pair = models.pair("qwen2", device, **options)
    assert distance(*(backward.checkpointed_gradient(each, tokens(device), *passes, True) for each in pair)) < 0.05


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_experts(torch, device, family):
    with torch.no_grad(), calls() as seen:
        assert_as_close_as_stock(*models.pair(family, device), tokens(device))
    assert "moe" in {name for name, *_ in seen}


@pytest.mark.parametrize("format", ["lossless", "int4", "mxfp4"])
def test_packed_weights_end_to_end_are_one_weight(torch, device, format):
    """K ends inside a block, and the weights span enough powers of two to need lossless's overflow area."""
    from jitgemm.integrations.torch import convert, linear
    from jitgemm.integrations.torch.converting.stacking import stack, stack_of

    layers = torch.nn.ModuleList(torch.nn.Linear(192, n, bias=False) for n in (96, 32, 64)).to(device, torch.bfloat16)
    with torch.no_grad():
        layers[1].weight[:8] *= 2.0 ** torch.randint(-30, 1, (8, 192), device=device)
        stack(convert(layers, pack=format, warm=False))
        identity, whole = torch.eye(192, dtype=torch.bfloat16, device=device), stack_of(layers).weight
        assert whole.packing.shape == (192, 192)
        for _ in range(2):
            assert torch.equal(linear(identity, whole).T, torch.cat([each.weight for each in layers]))
            layers[1].weight.mul_(2)


@pytest.mark.parametrize("pack", [None, "lossless"])
def test_a_model_goes_to_the_cpu_and_back_and_is_captured(torch, device, pack):
    model, stock = models.pair("llama", device, pack=pack)
    mlp, x = model.model.layers[0].mlp, integers(10, 128)
    with torch.no_grad():
        expected = mlp(x)
        assert torch.equal(model.cpu()(tokens("cpu")).logits, stock.cpu()(tokens("cpu")).logits)
        model.cuda()
        with calls() as seen, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = mlp(x)
        graph.replay()
    assert seen[0] == models.GATE_UP
    assert torch.equal(result, expected)


@pytest.mark.parametrize(("of_a", "of_b"), [((64,), (2, 64, 24)), ((2, 3, 5, 64), (64,)), ((5, 1, 9, 64), (3, 64, 24))])
def test_vectors_and_broadcast_batches(torch, of_a, of_b):
    for _ in range(2):
        a, b = integers(*of_a), integers(*of_b)
        assert torch.equal(jitgemm.gemm(a, b), (a.double() @ b.double()).bfloat16())


@pytest.mark.lengthy
@pytest.mark.parametrize("name", NAMES)
def test_torchs_own_samples(torch, name):
    check_samples(torch, name, "cuda", torch.float64)
