"""`convert` on the layers that transformers makes for quantised checkpoints."""

import copy
import io
import types

import pytest

import jitgemm
from tests import checkpoints
from tests.torch_models import calls, distance, model_of, tokens
from tests.unit.test_checkpoint_libraries import imported

torch = pytest.importorskip("torch")
from jitgemm.integrations.torch import convert, coverage  # noqa: E402


def quantised_layer(method, seed=0, **how):
    case = getattr(checkpoints, method)(n=64, seed=seed, **how).converted(checkpoints.to_torch)
    module, name = {"gptq": ("torch", "TorchLinear"), "awq": ("torch_awq", "AwqTorchLinear")}[method]
    settings = {"sym": False, "desc_act": False} | case.config
    layer = getattr(imported(f"gptqmodel.nn_modules.qlinear.{module}"), name)(
        *(settings[key] for key in ("bits", "group_size", "sym", "desc_act")), 256, 64, bias=True, register_buffers=True
    )
    layer.load_state_dict(case.tensors | {"bias": torch.randn(64)})
    return layer.eval(), torch.from_numpy(case.expected)


V2 = {"version": "gptq_v2"}


@pytest.mark.parametrize(
    ("method", "how"), [("gptq", V2), ("gptq", V2 | {"bits": 8}), ("gptq", V2 | {"desc_act": True}), ("awq", {})]
)
@torch.no_grad()
def test_gptq_and_awq_layers_keep_their_results_and_their_tensors(device, method, how):
    (layer, weight), (other, others_weight) = (quantised_layer(method, seed, **how) for seed in (0, 1))
    state, x = copy.deepcopy(layer.state_dict()), torch.randn(2, 3, 256, dtype=torch.float16, device=device)
    convert(layer.to(device), max_tokens=6)
    jitgemm.freeze()
    with calls() as seen:
        assert distance(layer(x).cpu(), x.cpu().float() @ weight.T + state["bias"]) < 0.002
    assert len(seen) == coverage(layer).share == 1
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0, check_device=False)
    packed = layer._packed
    layer.load_state_dict(other.state_dict())
    assert distance(layer(x).cpu(), x.cpu().float() @ others_weight.T + other.bias) < 0.002
    assert layer._packed is packed
    layer.scales.mul_(2), layer.bias.mul_(2)
    assert distance(layer(x).cpu(), 2 * (x.cpu().float() @ others_weight.T + other.bias)) < 0.002


def test_a_back_end_that_reorders_the_weight_is_left():
    layer, _ = quantised_layer("gptq")
    layer.__class__ = type("MarlinLinear", (type(layer),), {"__module__": "gptqmodel.nn_modules.qlinear.marlin"})
    assert "reordered" in coverage(convert(layer)).rows[0].note


def compressed_model(device, folder, scheme):
    quantization, compressors = imported("compressed_tensors.quantization"), imported("compressed_tensors.compressors")
    model = model_of("llama", "cpu")
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, each in model.named_parameters():
        if "_scale" in name or "zero_point" in name:
            each.data.fill_(0 if "zero_point" in name else 0.04 if "W4" in scheme else 0.003)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return type(model).from_pretrained(folder, dtype=torch.bfloat16).to(device)


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC"])
@torch.no_grad()
def test_a_compressed_tensors_model_is_never_decompressed(device, tmp_path, scheme):
    model, stock = (compressed_model(device, tmp_path / name, scheme) for name in "ab")
    state = copy.deepcopy(model.state_dict())
    convert(model, max_tokens=10)
    jitgemm.freeze()
    with calls() as seen:
        assert distance(model(tokens(device)).logits, stock(tokens(device)).logits) < 0.03
    assert (len(seen), coverage(model).share) == (8, 1)
    model.save_pretrained(tmp_path / "c")
    for each in (model, copy.deepcopy(model), type(stock).from_pretrained(tmp_path / "c", dtype=torch.bfloat16)):
        torch.testing.assert_close(each.state_dict(), state, rtol=0, atol=0, check_device=False)


@torch.no_grad()
def test_one_compressed_layer_that_is_left_leaves_them_all(device, tmp_path):
    model, stock = (compressed_model(device, tmp_path / name, "W4A16") for name in "ab")
    convert(model, skip="*.v_proj", warm=False)
    assert "will be decompressed" in repr(coverage(model))
    assert distance(model(tokens(device)).logits, stock(tokens(device)).logits) < 0.03


def fill_fp8(weight, scale, rows, columns):
    """Returns the values that they stand for."""
    weight.data = torch.randn(weight.shape, device=weight.device).to(weight.dtype)
    scale.data = torch.rand(scale.shape, device=scale.device) / 8 + 0.01
    spread = torch.atleast_2d(scale).repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return weight.float() * spread


@pytest.mark.parametrize("block", [(128, 128), None, (64, 64)], ids=str)
def test_an_fp8_layer(device, block):
    layer = imported("transformers.integrations.finegrained_fp8").FP8Linear(256, 128, block, has_bias=True).to(device)
    weight = fill_fp8(layer.weight, layer.weight_scale_inv, *block or (128, 256))
    layer.bias.data = torch.randn(128, device=device).bfloat16()
    x = torch.randn(2, 3, 256, device=device).bfloat16()
    convert(layer, max_tokens=6, sm_count=64)
    jitgemm.freeze()
    torch.save(layer, file := io.BytesIO())
    with torch.no_grad():
        for each in (layer, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            assert distance(each(x), x.float() @ weight.T + layer.bias) < 0.05


@torch.no_grad()
def test_fp8_experts(device):
    fp8 = imported("transformers.integrations.finegrained_fp8")
    stock = model_of("qwen3_moe", device, moe_intermediate_size=128)
    config = imported("transformers").FineGrainedFP8Config()
    model = fp8.replace_with_fp8_linear(copy.deepcopy(stock), ["lm_head", ".*self_attn"], config, pre_quantized=True)
    block, stock_block = (each.model.layers[0].mlp for each in (model, stock))
    block.experts.to_empty(device=device)
    for name in ("gate_up_proj", "down_proj"):
        values = fill_fp8(getattr(block.experts, name), getattr(block.experts, f"{name}_scale_inv"), 128, 128)
        getattr(stock_block.experts, name).copy_(values)
    convert(block, max_tokens=6, sm_count=64)
    jitgemm.freeze()
    x = torch.randn(2, 3, 128, device=device).bfloat16()
    assert distance(block(x), stock_block(x)) < 0.1


@torch.no_grad()
def test_mxfp4_experts(device):
    """The layout is made up, since transformers fetches its Triton kernels from the hub."""
    mxfp4, model = imported("transformers.integrations.mxfp4"), model_of("gpt_oss", device, intermediate_size=96)
    stock = model.model.layers[0].mlp
    block = copy.deepcopy(stock)
    block.experts = experts = mxfp4.Mxfp4GptOssExperts(model.config).to(device)

    def swizzled(tensor):
        layout = types.SimpleNamespace(unswizzle_data=lambda data: data.flip(1))
        return types.SimpleNamespace(storage=types.SimpleNamespace(data=tensor.mT.flip(1).to(device), layout=layout))

    for name, shape in (("gate_up_proj", (4, 192, 4)), ("down_proj", (4, 128, 3))):
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, shape, dtype=torch.uint8)
        getattr(stock.experts, name).copy_(mxfp4.convert_moe_packed_tensors(blocks, scales))
        getattr(experts, f"{name}_bias").copy_(getattr(stock.experts, f"{name}_bias"))
        delattr(experts, name)
        setattr(experts, name, swizzled(blocks.flatten(2)))
        setattr(experts, f"{name}_precision_config", types.SimpleNamespace(weight_scale=swizzled(scales)))
    convert(block, max_tokens=6, sm_count=64)
    jitgemm.freeze()
    x = torch.randn(2, 3, 128, device=device).bfloat16()
    assert distance(block(x)[0], stock(x)[0]) < 0.03
    assert coverage(block).rows[0][:3] == ("Mxfp4GptOssExperts", True, "packed as mxfp4")
    assert experts.down_proj.storage.data.is_cpu
