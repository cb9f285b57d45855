import numpy as np
import pytest

import jitgemm
from jitgemm import Config
from jitgemm.spec.packing import PACKED_FORMATS
from tests.experts import CLAMPED, EXTRAS, assert_matches, random_layer, spread
from tests.gpu.exact import SENTINEL, dtype_of, embedded, on_host
from tests.gpu.test_portable import pose_as

WEIGHTS = ("gate_up", "down")
MMA = Config(kernel="mma")


def on_gpu(arrays, dtype="bf16"):
    import torch

    tensors = {name: torch.from_numpy(each).cuda() for name, each in arrays.items()}
    return {name: each.to(dtype_of(dtype)) if each.dtype == torch.float16 else each for name, each in tensors.items()}


def check(arrays, dtype="bf16", b_format=None, scaling=None, codes="e4m3", activation="swiglu", **options):
    import torch

    given = on_gpu(arrays, dtype)
    exact, how = (
        {name: on_host(each) for name, each in given.items()},
        {"weighted_input": options.get("weighted_input")},
    )
    for name in WEIGHTS:
        if b_format:
            given[name] = jitgemm.pack(given[name], b_format)
            exact[name] = on_host(given[name].unpack())
        elif scaling:
            given[name], given[f"{name}_scale"] = jitgemm.quantize(given[name], scaling, dtype=codes, weight=True)
            exact[name] = on_host(given[name]) * spread(on_host(given[f"{name}_scale"]), exact[name].shape, scaling)
            how["quantises"] = ("block" if scaling == "block" else "row", codes)
    if operands := options.get("operands"):
        how["operands"] = {name: on_host(each) if torch.is_tensor(each) else each for name, each in operands.items()}
    out, buffer = embedded(torch.full_like(given["x"], torch.nan)[None], fill=SENTINEL, pad=8 + len(given["x"]) % 2)
    torch.full((1 << 24,), torch.nan, device="cuda")  # for the workspace to be taken from
    jitgemm.moe(**given, activation=activation, scaling=scaling, out=out[0], **options)
    assert_matches(on_host(out[0]), exact, activation, dtype, **how)
    assert (out.fill_(SENTINEL), buffer)[1].eq(SENTINEL).all()


@pytest.mark.parametrize("config", [None, MMA], ids=["planned", "mma"])
@pytest.mark.parametrize("tokens", [1, 4, 37, 300, 2100])
def test_a_layer_with_everything(tokens, config):
    check(random_layer(tokens, 328, 200, 6, 3, seed=tokens, extras=EXTRAS), config=config)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "config",
    [
        Config(tile=(8, 64, 128), split_k=3, swap_ab=True),
        Config(tile=(24, 64, 64), split_k=1, swap_ab=True, stages=2),
        Config(tile=(72, 128, 64), split_k=2, swap_ab=True),
        Config(tile=(200, 192, 64), split_k=1, swap_ab=True),
        Config(tile=(128, 256, 64), cluster=(2, 1), split_k=1, swap_ab=False),
        Config(tile=(256, 128, 64), cluster=(2, 1), split_k=1, swap_ab=True),
    ],
    ids=lambda config: str(config.tile),
)
def test_gathering_in_every_kind_of_tile(config):
    for tokens, sm_count in ((2, None), (700, None), (700, 7)):
        check(random_layer(tokens, 520, 264, 5, 2), "fp16", config=config, sm_count=sm_count)


@pytest.mark.parametrize("activation", [None, "gelu", CLAMPED], ids=["none", "gelu", "clamped"])
@pytest.mark.parametrize("hidden", [67, 256])
def test_activations_with_weighted_input(torch, activation, hidden):
    arrays = random_layer(90, hidden, hidden // 2, 4, 2, activation=activation, extras=EXTRAS)
    operands = {"limit": 0.5, "gain": torch.randn(4, 1, hidden // 2, device="cuda")} if activation is CLAMPED else None
    check(arrays, activation=activation, operands=operands, weighted_input=True)


@pytest.mark.parametrize("config", [None, MMA], ids=["planned", "mma"])
@pytest.mark.parametrize("b_format", PACKED_FORMATS)
def test_packed_weights(b_format, config):
    for tokens in (1, 500):
        check(random_layer(tokens, 448, 192, 5, 2, extras=EXTRAS[:2]), b_format=b_format, config=config)


@pytest.mark.hopper
@pytest.mark.parametrize("tokens", [1, 20, 900])
@pytest.mark.parametrize(
    ("scaling", "codes"), [("tensor", "e4m3"), ("row", "e4m3"), ("block", "e4m3"), ("row", "int8")]
)
def test_activations_are_quantised_inside(scaling, codes, tokens):
    arrays = random_layer(tokens, 400, 208, 4, 3, extras=EXTRAS)
    check(arrays, scaling=scaling, codes=codes, weighted_input=tokens == 20)


def test_row_scales_on_the_portable_kernels():
    check(random_layer(90, 400, 208, 4, 3), scaling="row", config=MMA)


@pytest.mark.parametrize(("arch", "b_format"), [("sm_75", None), ("sm_75", "int4"), ("sm_80", "int4")])
def test_kernels_for_older_gpus(cache_dir, monkeypatch, arch, b_format):
    pose_as(arch, monkeypatch)
    for tokens in (1, 90):
        check(random_layer(tokens, 264, 136, 4, 2, extras=EXTRAS), "fp16", b_format)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 1024, 16), (70, 1024, 16), (3000, 2048, 32), (50_000, 1, 1)]
)
def test_the_limits(tokens, experts, top_k):
    check(random_layer(tokens, 64, 16, experts, top_k))


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_ids_that_are_out_of_range_add_nothing(dtype, tokens):
    arrays, limits = random_layer(tokens, 328, 200, 6, 6), np.iinfo(dtype)
    ids = arrays["expert_ids"] = np.asfortranarray(arrays["expert_ids"].astype(dtype))
    ids[::2, 1:] = -1, 6, limits.max, limits.min, limits.max // 2 + 1
    arrays["expert_weights"][::2, 1:] = np.nan
    check(arrays)
    for every in (-1, 3):
        ids[:], arrays["expert_weights"][:] = every, 0.5
        check(arrays)


@pytest.mark.parametrize("scaling", [None, "tensor", "block"])
def test_a_tokens_bits_do_not_depend_on_the_others(torch, scaling):
    layer = on_gpu(random_layer(600, 512, 256, 8, 2))
    for name in WEIGHTS * bool(scaling):
        layer[name], layer[f"{name}_scale"] = jitgemm.quantize(layer[name], scaling, weight=True)
    options = {"scaling": scaling, "batch_invariant": True}
    whole = jitgemm.moe(**layer, **options)
    layer["x"][1::2] = torch.nan
    for tokens, sm_count in ((1, None), (3, None), (40, 5), (600, None)):
        some = {name: layer[name][:tokens] for name in ("x", "expert_ids", "expert_weights")}
        result = jitgemm.moe(**layer | some, sm_count=sm_count, **options)
        assert result[::2].equal(whole[:tokens:2])
        assert result[1::2].isnan().all()


@pytest.mark.parametrize("tokens", [1, 200])
def test_a_graph_of_layers_in_place_follows_routes_and_weights_that_change(torch, tokens):
    """Each layer's launches overlap those before them, which write its routes and its down weight."""
    layer = on_gpu(random_layer(tokens, 512, 256, 8, 2))
    ids, start, steps = layer["expert_ids"], layer["x"].clone(), 6

    def run(pause):
        layer["x"].copy_(start)
        for _ in range(steps):
            ids.add_(3).remainder_(8), layer["down"].neg_(), pause()
            jitgemm.moe(**layer, addend=layer["x"], out=layer["x"]), pause()

    graph, first = torch.cuda.CUDAGraph(), ids.clone()
    run(torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        run(lambda: None)
    for shift in range(4):
        ids.copy_(first + shift), run(torch.cuda.synchronize)
        expected = layer["x"].clone()
        ids.copy_(first + shift), graph.replay()
        assert layer["x"].equal(expected)


def test_a_call_is_repeated_only_for_arrays_that_are_like_the_last(torch):
    layer = on_gpu(random_layer(64, 512, 256, 8, 2))
    x, ids, weights = (layer[name] for name in ("x", "expert_ids", "expert_weights"))
    expected = jitgemm.moe(**layer)
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    flipped = {"x": x.flip(0), "expert_ids": ids.flip(0), "expert_weights": weights.flip(0)}
    assert jitgemm.moe(**layer | flipped).equal(expected.flip(0))
    for changed in ({"x": shifted}, {"expert_ids": ids.to(torch.int32 if ids.dtype is torch.int64 else torch.int64)}):
        assert jitgemm.moe(**layer).equal(expected)
        assert (jitgemm.moe(**layer | changed) - expected).float().norm() < 0.01 * expected.float().norm()
    x.requires_grad_()
    with torch.no_grad():
        assert jitgemm.moe(**layer).equal(expected)
    with pytest.raises(jitgemm.ArgumentError, match="requires grad"):
        jitgemm.moe(**layer)


@pytest.mark.parametrize("model", ["Qwen3Moe", "Mixtral", "GptOss"])
def test_against_transformers_own_modules(torch, model):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_local_experts": 8}
    sizes |= {"moe_intermediate_size": 128, "num_experts": 8} if model == "Qwen3Moe" else {}
    config = getattr(transformers, f"{model}Config")(**sizes)
    config._experts_implementation = "eager"
    modeling = pytest.importorskip(type(config).__module__.replace("configuration_", "modeling_"))
    experts = getattr(modeling, f"{model}Experts")(config).cuda().requires_grad_(False)
    for parameter in experts.parameters():
        parameter.copy_((torch.randn_like(parameter) / 4).half())
    x, (weights, ids) = torch.randn(77, 256, device="cuda").half(), torch.rand(77, 8, device="cuda").topk(3)
    matrices, options = [experts.gate_up_proj.half(), experts.down_proj.half()], {}
    if model == "GptOss":
        matrices, options = [each.mT for each in matrices], {"activation": CLAMPED}
        options |= {"gate_up_bias": experts.gate_up_proj_bias, "down_bias": experts.down_proj_bias}
    expected, found = experts(x.float(), ids, weights), jitgemm.moe(x, *matrices, ids, weights, **options)
    assert (found - expected).abs().max() < 2**-9 * expected.abs().max()
