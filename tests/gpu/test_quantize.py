import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from tests.gpu.exact import dtype_of, embedded
from tests.gpu.neighbours import slow_copy
from tests.gpu.test_portable import pose_as

TOPS = {"e4m3": 448, "e5m2": 57344, "int8": 127}
KINDS = [
    (scaling, dtype)
    for dtype in TOPS
    for scaling in ("tensor", "row", "block")
    if (scaling, dtype) != ("block", "int8")
]


def varied(torch, *shape, dtype="bf16"):
    """Rows of very different sizes."""
    torch.manual_seed(sum(shape))
    sizes = torch.exp(2.5 * torch.randn(*shape[:-1], 1, device="cuda").clamp(-3, 3))
    return (torch.randn(shape, device="cuda") * sizes).to(dtype_of(dtype))


def formula(torch, x, scaling, dtype="e4m3", power_of_two=False, weight=False):
    """vLLM's, for a matrix. Each number is a tensor, since torch divides by a Python one through its reciprocal."""
    x, top, (m, k) = x.float(), torch.tensor(float(TOPS[dtype]), device="cuda"), x.shape
    down, across = {"tensor": (m, k), "row": (1, k), "block": (128 if weight else 1, 128)}[scaling]
    padded = torch.nn.functional.pad(x.abs().nan_to_num(0, 0), (0, -k % across, 0, -m % down))
    largest = padded.view(-1, down, padded.shape[1] // across, across).amax((1, 3))
    scales = largest / top
    if scaling == "block":
        scales = largest.clamp(min=1e-4) * (1 / top) if weight else largest.clamp(min=1e-10) / top
    elif scaling == "row" and dtype != "int8":
        scales = scales.maximum(1 / (top * 512))
    if power_of_two:
        fraction, _ = torch.frexp(scales)
        scales = scales.where(fraction == 0.5, scales / fraction)

    def spread(values):
        return values.repeat_interleave(down, 0).repeat_interleave(across, 1)[:m, :k]

    if dtype == "int8":
        return (x * spread(1 / scales if power_of_two else top / largest)).round().to(torch.int8), scales
    inverts = scaling == "tensor" or (weight and scaling == "block")
    return (x * spread(1 / scales) if inverts else x / spread(scales)).clamp(-top, top).to(dtype_of(dtype)), scales


def assert_same(found, expected):
    import torch

    assert torch.equal(found[1].flatten(), expected[1].flatten())
    assert torch.equal(found[0].view(torch.uint8).flatten(), expected[0].view(torch.uint8).flatten())


@pytest.mark.parametrize(("scaling", "dtype"), KINDS)
@pytest.mark.parametrize("given", ["bf16", "fp16", "fp32"])
def test_the_formulas_bit_for_bit(torch, given, scaling, dtype):
    for shape, cap in (((1, 1), None), ((3, 136), 1), ((130, 1001), None), ((1500, 7168), None), ((40, 20000), 3)):
        x = varied(torch, *shape, dtype=given)
        for how in ({}, {"power_of_two": True}, {"weight": True}):
            assert_same(
                jitgemm.quantize(x, scaling, dtype=dtype, sm_count=cap, **how), formula(torch, x, scaling, dtype, **how)
            )


def test_division_is_exact_at_every_pair_of_mantissas(torch):
    values = (1 + torch.arange(1024, device="cuda") / 1024).half()
    x = torch.stack([-values[None, :].expand(1024, -1) / 2**shift for shift in (1, 6, 14)]).view(3, 1024, 16, 64)
    x = torch.cat([x, values[:, None, None].expand(3, 1024, 16, 64)], -1).view(-1, 128)
    x[:, -1] = -0.0
    assert_same(jitgemm.quantize(x, "block"), formula(torch, x, "block"))


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize(("layout", "pad"), [("row", 16), ("row", 3), ("col", 16), ("interleaved", 16)])
def test_any_strides_and_nothing_else_is_written(torch, layout, pad, scaling):
    x, _ = embedded(varied(torch, 3, 50, 264), layout, pad)
    expected = formula(torch, x.reshape(-1, 264), scaling)
    values, around = embedded(torch.zeros_like(x, dtype=torch.uint8), layout, pad, fill=7)
    scales, around_scales = embedded(x.new_zeros(3, 50, expected[1].shape[1], dtype=torch.float32), "col", 1, fill=7)
    out = (values.view(torch.float8_e4m3fn), scales[0, 0] if scaling == "tensor" else scales)
    assert jitgemm.quantize(x, scaling, out=out) is out
    assert_same(out, expected)
    assert all((inner.fill_(7), outer)[1].eq(7).all() for inner, outer in ((values, around), (scales, around_scales)))


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_each_expert_has_scales_of_its_own(torch, scaling):
    weights = varied(torch, 5, 200, 264)
    found = jitgemm.quantize(weights, scaling, weight=True)
    for values, scales, weight in zip(*found, weights, strict=True):
        assert_same((values, scales), formula(torch, weight, scaling, weight=True))


@pytest.mark.parametrize(("scaling", "dtype"), KINDS)
def test_zeros_infinities_and_nan_spoil_no_other_row(torch, scaling, dtype):
    clean = varied(torch, 6, 256)
    clean[0], clean[1:4, 5] = 0, 0
    x = clean.clone()
    x[1:4, 5] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    (values, scales), (of_clean, clean_scales) = (jitgemm.quantize(each, scaling, dtype=dtype) for each in (x, clean))
    assert (clean_scales > 0).all()
    assert not of_clean[0].float().any()
    expected = of_clean.float()
    if dtype != "int8":
        expected[1:4, 5] = torch.nan
    elif scaling == "row":
        expected[1:4], clean_scales[1:4] = 0, torch.nan
    torch.testing.assert_close((values.float(), scales), (expected, clean_scales), rtol=0, atol=0, equal_nan=True)
    for nothing in (torch.zeros_like(x), x[:0], x[:, :0]):
        values, scales = jitgemm.quantize(nothing, scaling, dtype=dtype)
        assert not values.float().any()
        assert ((scales > 0) & (scales < 1e-5)).all()


def test_other_libraries_and_older_gpus(torch, cache_dir, monkeypatch):
    x = varied(torch, 9, 300, dtype="fp16")
    expected = [each.cpu().numpy() for each in formula(torch, x, "row", "int8")]
    pose_as("sm_80", monkeypatch)
    for found, wanted in zip(jitgemm.quantize(x.cpu().numpy(), "row", dtype="int8"), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
    with pytest.raises(jitgemm.UnsupportedError, match="Ada"):
        jitgemm.quantize(x, "row")


@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_deep_gemms_helpers(torch, use_ue8m0):
    from jitgemm.integrations import deep_gemm

    x = varied(torch, 300, 1000)
    x[7] = 1e-6
    assert_same(
        deep_gemm.per_block_cast_to_fp8(x, use_ue8m0), formula(torch, x, "block", power_of_two=use_ue8m0, weight=True)
    )
    by_rows = [formula(torch, row[None], "block", power_of_two=use_ue8m0, weight=True) for row in x[:9]]
    expected = torch.cat([row.view(torch.uint8) for row, _ in by_rows]), torch.cat([scales for _, scales in by_rows])
    assert_same(deep_gemm.utils.per_token_cast_to_fp8(x[:9], use_ue8m0), expected)


@pytest.mark.hopper
@pytest.mark.parametrize(("scaling", "dtype"), KINDS)
@pytest.mark.parametrize("m", [1, 16, 130, 1100])
def test_quantize_a_gives_the_bits_of_quantize_and_the_gemm(torch, m, scaling, dtype):
    x = varied(torch, m, 1168, dtype="fp16" if m == 130 else "bf16")
    weight, scale_b = jitgemm.quantize(varied(torch, 520, 1168) / 4096, scaling, dtype=dtype, weight=True)
    options = {"scale_b": scale_b, "scaling": scaling, "sm_count": 7 if m == 130 else None}
    values, scale_a = jitgemm.quantize(x, scaling, dtype="int8" if dtype == "int8" else "e4m3")
    expected = jitgemm.linear(values, weight, scale_a=scale_a, out_dtype=x.dtype, **options)
    assert expected.isfinite().all()
    for given in (x, x, x.T.contiguous().T):
        assert torch.equal(jitgemm.linear(given, weight, quantize_a=True, **options), expected)


def fp8_weights(torch, *shape):
    return jitgemm.quantize(varied(torch, *shape) / 64, "block", weight=True)


@pytest.mark.hopper
def test_quantize_a_waits_for_its_input_and_its_weight(torch):
    x, fresh, (weight, scale_b) = varied(torch, 16, 1024), -varied(torch, 16, 1024), fp8_weights(torch, 512, 1024)
    options = {"scale_b": scale_b, "scaling": "block", "quantize_a": True}
    expected = jitgemm.linear(x, weight, **options)
    slow_copy(torch, x, fresh)
    assert torch.equal(jitgemm.linear(x, weight, **options), -expected)
    slow_copy(torch, weight.view(torch.int16), (weight.view(torch.int8) ^ -128).view(torch.int16))
    assert torch.equal(jitgemm.linear(x, weight, **options), expected)


FUSING = {
    "planned": None,
    "wide": Config(tile=(128, 256, 64), swap_ab=False, split_k=1, cluster=(2, 1)),
    "swapped": Config(tile=(80, 256, 64), swap_ab=True, split_k=1, cluster=(1, 2)),
    "split": Config(tile=(48, 256, 64), swap_ab=True, split_k=3, cluster=(1, 1)),
    "apart": Config(tile=(128, 128, 64), swap_ab=False, split_k=2, cluster=(1, 1)),
    "elastic": Config(elastic=True, split_k=1),
    "mma": Config(kernel="mma", split_k=2),
}


@pytest.mark.hopper
@pytest.mark.parametrize("name", FUSING)
def test_a_quantised_result_is_that_of_the_gemm_and_quantize(torch, name):
    clamped = jitgemm.epilogue(lambda gate, up, gain: jitgemm.math.clamp(gate, max=7) * up * gain, interleaved=True)
    for m, n, activation in ((333, 2 * 648, "swiglu"), (5, 2 * 128, clamped), (77, 200, None)):
        x, weight = varied(torch, m, 520), varied(torch, n, 520) / 64
        options = {"activation": activation, "config": FUSING[name], "sm_count": 6}
        options |= {"operands": {"gain": varied(torch, m, n // 2)}} if activation is clamped else {}
        if name == "planned":
            options["batch_invariant"] = True
        expected = jitgemm.quantize(jitgemm.linear(x, weight, **options), "block")
        assert_same(jitgemm.linear(x, weight, quantize_out=True, **options), expected)
        values, around = embedded(torch.zeros_like(expected[0], dtype=torch.uint8)[None], "row", 3, fill=7)
        out = values[0].view(torch.float8_e4m3fn), torch.empty_like(expected[1].T).T
        assert_same(jitgemm.linear(x, weight, out=out, quantize_out=True, **options), expected)
        assert (values.fill_(7), around)[1].eq(7).all()


@pytest.mark.hopper
@pytest.mark.parametrize("m", [8, 700])
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_an_mlp_in_two_calls(torch, kind, m):
    x, (down, of_down) = varied(torch, m, 512), fp8_weights(torch, 512, 1024)
    gate_up, of_gate_up = fp8_weights(torch, 2048, 512)
    first = {"scale_b": of_gate_up, "scaling": "block", "quantize_a": True}
    if kind == "int4":
        gate_up, first = jitgemm.pack(varied(torch, 2048, 512) / 64, "int4"), {}
    first |= {
        "activation": "swiglu",
        "config": Config(tile=(32, 256, 128), warp_tile=(32, 64 if kind == "int4" else 128, 128), split_k=1),
    }

    def mlp(values, scales):
        return jitgemm.linear(values, down, scale_a=scales, scale_b=of_down, scaling="block")

    mlp(*jitgemm.linear(x, gate_up, quantize_out=True, **first))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = mlp(*jitgemm.linear(x, gate_up, quantize_out=True, **first))
    x.neg_()
    graph.replay()
    assert torch.equal(found, mlp(*jitgemm.quantize(jitgemm.linear(x, gate_up, **first), "block")))


@pytest.mark.hopper
@pytest.mark.parametrize("tile_n", [128, 256])
@pytest.mark.parametrize("way", ["offsets", "counts"])
def test_groups_quantise_their_own_rows(torch, way, tile_n):
    sizes, (b, scale_b) = torch.tensor([3, 0, 100, 41], device="cuda"), fp8_weights(torch, 4, 512, 384)
    a, groups = (varied(torch, 170, 384), sizes.cumsum(0)) if way == "offsets" else (varied(torch, 4, 100, 384), sizes)
    is_owned = torch.arange(a.shape[-2], device="cuda") < (sizes.sum() if way == "offsets" else sizes[:, None])
    options = {way: groups.int(), "scale_b": scale_b.mT, "scaling": "block", "activation": "swiglu"}
    options["config"] = Config(tile=(32, tile_n, 128), swap_ab=True, split_k=1)
    values, scale_a = jitgemm.quantize(a, "block")
    expected = jitgemm.quantize(jitgemm.grouped_gemm(values, b.mT, scale_a=scale_a, **options), "block")
    a[~is_owned], expected[1][~is_owned] = torch.nan, 0
    torch.full((1 << 20,), torch.nan, device="cuda")  # for the results to be allocated from
    assert_same(jitgemm.grouped_gemm(a, b.mT, quantize_a=True, quantize_out=True, **options), expected)
    out = tuple(torch.ones_like(each) for each in expected)
    jitgemm.grouped_gemm(a, b.mT, out=out, quantize_a=True, quantize_out=True, **options)
    assert all(each.float()[~is_owned].eq(1).all() for each in out)


@pytest.mark.hopper
def test_a_preloaded_and_tuned_problem_compiles_nothing(torch, cache_dir):
    fields = {"b_dtype": "e4m3", "scaling": "block", "activation": "swiglu", "quantize_a": True, "quantize_out": True}
    problem, config = Problem(16, 1024, 512, **fields), Config(swap_ab=True, split_k=1, warp_tile=(16, 128, 128))
    (result,) = jitgemm.tune(problem, config=config).results
    assert [timing.fault for timing in result.timings] == [None] * len(result.timings)
    jitgemm.preload(problem, config=config)
    jitgemm.freeze()
    weight, scale_b = fp8_weights(torch, 1024, 512)
    out = torch.empty(16, 512, device="cuda", dtype=weight.dtype), torch.empty(16, 4, device="cuda")
    x, plan = varied(torch, 16, 512), jitgemm.plan(problem, config=config)
    del fields["b_dtype"]
    assert_same(
        plan(x, weight.T, out, scale_b=scale_b.T), jitgemm.linear(x, weight, scale_b=scale_b, config=config, **fields)
    )


@pytest.mark.hopper
def test_torch_compile_has_no_graph_break(torch):
    from jitgemm.integrations.torch import linear, quantize

    x, (weight, scale_b) = varied(torch, 2, 8, 512), fp8_weights(torch, 1024, 512)

    def layers(x):
        options = {"scale_b": scale_b, "scaling": "block", "activation": "swiglu"}
        values, scales = linear(x, weight, quantize_a=True, quantize_out=True, **options)
        return quantize(linear(values, weight, scale_a=scales, **options), "row")

    assert_same(torch.compile(layers, backend="aot_eager", fullgraph=True)(x), layers(x))
