import random

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm import math as jm
from tests.configs import SPREAD, sample
from tests.epilogues import assert_agrees, random_function, traced
from tests.gpu.exact import SENTINEL, dtype_of, embedded, integers
from tests.gpu.neighbours import slow_copy
from tests.gpu.test_portable import pose_as

FORMS = [False, True, "interleaved"]
ALPHA = 2**-3


@jitgemm.epilogue
def residual(y, gain, stream):
    return gain * y + stream


def doubles(array):
    return array if isinstance(array, float) else array.double().cpu().numpy()


def check(call, sums, seed, gated, out_dtype="bf16", layout="row", by_group=None):
    """`call(**keywords)` makes a GEMM whose exact sums, with ALPHA, are `sums`: [batch, M, N]."""
    import torch

    rng, function = random.Random(seed), random_function(seed)
    batch, m, n = *sums.shape[:2], sums.shape[2] // (1 + bool(gated))

    def operand(*shape, dtype="bf16", layout="row"):
        return embedded(integers(*shape, dtype=dtype), layout, pad=rng.choice((0, 8, 8, 3)))[0]

    operands = {
        "number": 1.5,
        "column": operand(1, 1, n)[0, 0],
        "row": operand(1, m, 1, dtype="fp32")[0],
        "element": operand(batch, m, n, dtype=rng.choice(("bf16", "fp16")), layout=rng.choice((layout, layout, "col"))),
        "other": operand(batch, m, n, dtype="fp32") if seed % 3 == 0 else operand(1, 1, 1, dtype="int32")[0, 0],
    }
    expected = {name: doubles(each) for name, each in operands.items()}
    out, buffer = embedded(sums.new_full((batch, m, n), torch.nan, dtype=dtype_of(out_dtype)), layout, 8, SENTINEL)
    if by_group is not None:
        operands["column"] = operand(int(by_group.max()) + 1, 1, n)
        expected["column"] = doubles(operands["column"][by_group, 0])
    call(out=out, activation=traced(function, gated), operands=operands, alpha=ALPHA)
    assert_agrees(doubles(out), function, gated, doubles(sums), expected, out_dtype)
    assert (out.fill_(SENTINEL), buffer)[1].eq(SENTINEL).all()


def check_gemm(
    m, n, k, seed, gated, *, batch=1, dtype="bf16", out_dtype="bf16", layouts=("row", "col", "row"), **options
):
    import torch

    torch.manual_seed(seed)
    a, b = (
        embedded(integers(batch, *shape, dtype=dtype), x)[0]
        for shape, x in zip(((m, k), (k, n)), layouts, strict=False)
    )
    bias, sums = integers(n, dtype="fp32") if seed % 2 else None, ALPHA * (a.double() @ b.double())
    sums = sums if bias is None else sums + bias
    check(lambda **more: jitgemm.gemm(a, b, bias=bias, **more, **options), sums, seed, gated, out_dtype, layouts[2])


def without_batch(call):
    """For a call whose result is one matrix."""

    def run(out, operands, **keywords):
        matrices = {
            name: x[0] if name != "column" and getattr(x, "ndim", 0) == 3 else x for name, x in operands.items()
        }
        return call(out=out[0], operands=matrices, **keywords)

    return run


@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(36))
def test_random_expressions_on_random_wgmma_configs(seed):
    gated = FORMS[seed % 3 if seed >= 18 else 0]
    problem, config = sample(seed, bool(gated))
    fields = {
        "batch": problem.batch,
        "dtype": problem.dtype,
        "out_dtype": problem.out_dtype if seed % 5 == 0 else "bf16",
    }
    layouts = problem.layout_a, problem.layout_b, problem.layout_out
    try:
        check_gemm(problem.m, problem.n, problem.k, seed, gated, layouts=layouts, config=config, **fields)
    except jitgemm.ConfigError:  # the operands need registers that the sample did not allow for
        check_gemm(problem.m, problem.n, problem.k, seed, gated, layouts=layouts, **fields)


@pytest.mark.parametrize("gated", FORMS)
@pytest.mark.parametrize("m", [1, 16, 200, 2500])
def test_random_expressions_on_the_planners_choice(m, gated):
    check_gemm(m, 1424, 328, m + FORMS.index(gated), gated, sm_count=20 if m > 200 else None)


@pytest.mark.parametrize("gated", FORMS)
@pytest.mark.parametrize(
    ("dtype", "out_dtype", "config"),
    [
        ("bf16", "bf16", Config(kernel="mma")),
        ("fp16", "fp16", Config(kernel="mma", split_k=3)),
        ("fp32", "fp32", Config(kernel="simt")),
        ("fp32", "fp32", Config(kernel="simt", tile=(128, 128, 32), warp_tile=(32, 128, 32))),
        ("fp64", "fp64", None),
        ("e4m3", "bf16", None),
    ],
    ids=str,
)
def test_random_expressions_on_other_families_and_dtypes(dtype, out_dtype, config, gated):
    for seed, layout in enumerate(("row", "col"), len(dtype + out_dtype) + 5 * FORMS.index(gated)):
        layouts = ("row", "col" if dtype == "e4m3" else layout, layout)
        check_gemm(77, 208, 200, seed, gated, batch=2, dtype=dtype, out_dtype=out_dtype, layouts=layouts, config=config)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_random_expressions_on_older_gpus(cache_dir, monkeypatch, arch):
    pose_as(arch, monkeypatch)
    for seed, gated in enumerate(FORMS, 2):
        check_gemm(70, 52, 101, seed, gated, dtype="fp16")


@pytest.mark.parametrize("gated", FORMS)
@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
@pytest.mark.parametrize("m", [5, 300])
def test_random_expressions_on_packed_weights(torch, m, kernel, gated):
    x, weight = integers(m, 520), integers(400, 520)
    packed, sums = jitgemm.pack(weight, "lossless"), ALPHA * (x.double() @ weight.double().T)[None]
    check(without_batch(lambda **more: jitgemm.linear(x, packed, config=Config(kernel=kernel), **more)), sums, m, gated)


@pytest.mark.parametrize("gated", FORMS)
@pytest.mark.parametrize("config", [Config(swap_ab=False), Config(swap_ab=True), Config(kernel="mma")], ids=str)
def test_random_expressions_with_a_vector_for_each_group(torch, config, gated):
    sizes = torch.tensor([3, 0, 150, 77], device="cuda")
    a, b, groups = integers(230, 136), integers(4, 208, 136).mT, torch.arange(4, device="cuda").repeat_interleave(sizes)
    sums = ALPHA * torch.einsum("mk,mkn->mn", a.double(), b.double()[groups])[None]
    call = without_batch(
        lambda **more: jitgemm.grouped_gemm(a, b, offsets=sizes.cumsum(0).int(), config=config, **more)
    )
    check(call, sums, 7, gated, by_group=groups)


@pytest.mark.parametrize(
    ("kernel", "channels", "gated"), [("patch", 8, False), ("wgmma", 64, False), ("mma", 24, True)]
)
def test_random_expressions_in_convolutions(torch, kernel, channels, gated):
    x, weight = integers(2, 13, 17, channels), integers(32, 3, 3, channels)
    sums = torch.conv2d(x.permute(0, 3, 1, 2).double(), weight.permute(0, 3, 1, 2).double(), padding=1)

    def call(out, operands, **keywords):
        images = {name: x.view(2, 13, 17, -1) if getattr(x, "ndim", 0) > 1 else x for name, x in operands.items()}
        keywords |= {"padding": 1, "weight_layout": "krsc", "config": Config(kernel=kernel)}
        jitgemm.conv2d(x, weight, out=out.view(2, 13, 17, -1), operands=images, **keywords)

    check(call, ALPHA * sums.permute(0, 2, 3, 1).reshape(1, -1, 32).round(), channels, gated)


@pytest.mark.hopper
@pytest.mark.parametrize("name", [name for name in SPREAD if name not in ("three-warpgroups", "two-blocks")])
def test_a_residual_may_be_the_result_itself(torch, name):
    x, weight, gain, stream = integers(333, 200), integers(1000, 200), integers(1000), integers(333, 1000)
    expected, config = (x.double() @ weight.double().T), SPREAD[name]
    with_c = jitgemm.linear(x, weight, c=stream, beta=2, config=config, sm_count=8)
    assert torch.equal(with_c, (expected + 2 * stream).bfloat16())
    expected = (gain * expected + stream).bfloat16()
    operands = {"gain": gain, "stream": stream}
    jitgemm.linear(x, weight, out=stream, activation=residual, operands=operands, config=config, sm_count=8)
    assert torch.equal(stream, expected)


def test_an_operand_is_read_only_once_its_producer_has_ended(torch):
    x, weight, stream, fresh = integers(16, 512), integers(512, 512), integers(16, 512), integers(16, 512)
    options = {"activation": residual, "operands": {"gain": 2.0, "stream": stream}, "constant_b": True}
    jitgemm.linear(x, weight, **options)
    slow_copy(torch, stream, fresh)
    assert torch.equal(jitgemm.linear(x, weight, **options), (2 * x.double() @ weight.double().T + fresh).bfloat16())


def elementwise(torch, activation, values, **options):
    """The epilogue of each of `values`, which reach it unchanged as c."""
    empty = values.new_empty(len(values), 0)
    return jitgemm.gemm(empty, values.new_empty(0, values.shape[1]), values, activation=activation, **options)


def every(torch, dtype):
    return torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype).view(256, 256)


@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid", "erf", "log", "sqrt", "rsqrt"])
def test_each_function_at_every_value(torch, name):
    x = every(torch, torch.float16)
    found = elementwise(torch, jitgemm.epilogue(lambda y: getattr(jm, name)(y)), x).double()
    exact = getattr(torch, name)(x.double() + 0.0)
    low, high = ((exact * (1 + error)).half().double() for error in (-(2**-17), 2**-17))
    assert ((found == low) | (found == high) | (found.isnan() & exact.isnan())).all()


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "e4m3", "e5m2"])
def test_rounding_is_torchs(torch, dtype):
    x = every(torch, torch.bfloat16).float() * 1.01
    x = torch.cat([x, every(torch, torch.bfloat16).float()])
    expected = (x.clamp(-448, 448) if dtype == "e4m3" else x).to(dtype_of(dtype)).float()
    found = elementwise(torch, jitgemm.epilogue(lambda y: jm.round_to(y, dtype)), x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_rounding_each_step_gives_an_unfused_models_bits(torch, dtype):
    def stored(x):
        return jm.round_to(x, dtype)

    def soft_cap(y):
        return stored(jm.tanh(stored(stored(y) / 30))) * 30

    def swiglu(gate, up):
        return stored(stored(gate) / (1 + jm.exp(-stored(gate)))) * stored(up)

    def clamped(gate, up):
        gate, up = jm.clamp(stored(gate), max=7), jm.clamp(stored(up), -7, 7)
        return stored(up + 1) * stored(gate * stored(jm.sigmoid(stored(gate * 1.702))))

    torch.manual_seed(0)
    x, weight = torch.randn(300, 512, device="cuda").to(dtype_of(dtype)), torch.randn(1024, 512, device="cuda") / 4
    weight, options = weight.to(x.dtype), {"batch_invariant": True}
    y = jitgemm.linear(x, weight, **options)
    gate, up = y[:, ::2].clamp(max=7), y[:, 1::2].clamp(-7, 7)
    for function, form, expected in (
        (soft_cap, {}, torch.tanh(y / 30) * 30),
        (swiglu, {"gated": True}, torch.nn.functional.silu(y[:, :512]) * y[:, 512:]),
        (clamped, {"interleaved": True}, (up + 1) * (gate * torch.sigmoid(gate * 1.702))),
    ):
        assert torch.equal(
            jitgemm.linear(x, weight, activation=jitgemm.epilogue(function, **form), **options), expected
        )


def test_an_int32_result_takes_whole_arithmetic(torch):
    activation = jitgemm.epilogue(lambda y, shift, zero: jm.clamp(abs(-y) * shift - zero, -100, 2000) + (y > 3))
    a, b, zero = integers(70, 256, dtype="int8"), integers(96, 256, dtype="int8"), integers(96, dtype="int32")
    y = (a.double() @ b.double().T).int()
    found = jitgemm.linear(a, b, activation=activation, operands={"shift": 77, "zero": zero})
    assert torch.equal(found, (y.abs() * 77 - zero).clamp(-100, 2000) + (y > 3))


def test_a_warm_call_notices_each_change_of_its_operands(torch):
    x, weight = integers(16, 256), integers(256, 256)
    y, out = x.double() @ weight.double().T, x.new_empty(16, 256)
    gains = [
        2.0,
        3.0,
        2,
        np.float32(4),
        integers(256),
        integers(256),
        integers(256, dtype="fp32"),
        integers(16, 1),
        -1.0,
    ]
    streams = [integers(16, 256), integers(16, 257)[:, 1:], integers(16 * 256 + 1)[1:].view(16, 256), 1.0]
    for turn in range(2):
        before = jitgemm.stats().compiles
        for gain, stream in ((gain, stream) for stream in streams for gain in gains):
            pairs = [("gain", gain), ("stream", stream)]
            jitgemm.linear(x, weight, out=out, activation=residual, operands=dict(pairs[:: 1 - 2 * turn]))
            assert torch.equal(out, (y * (gain if torch.is_tensor(gain) else float(gain)) + stream).bfloat16())
    assert jitgemm.stats().compiles == before
    for operands, message in (
        ({"gain": 1e39, "stream": 1.0}, "must fit in fp32"),
        ({"gain": out[0], "stream": 1.0}, "overlaps"),
    ):
        jitgemm.linear(
            x, weight, out=out, activation=residual, operands=operands | {"gain": gains[4 * ("lap" in message)]}
        )
        with pytest.raises(jitgemm.ArgumentError, match=message):
            jitgemm.linear(x, weight, out=out, activation=residual, operands=operands)


def test_a_plan_a_graph_and_the_tuner(torch, cache_dir):
    problem = Problem(48, 512, 256, activation=residual, operands={"stream": "element:bf16"})
    (result,) = jitgemm.tune(problem, config=Config(tile=(48, 64, 128), swap_ab=True)).results
    assert [timing.fault for timing in result.timings] == [None] * len(result.timings)
    plan, graph = jitgemm.plan(problem), torch.cuda.CUDAGraph()
    x, weight, stream, out = integers(48, 256), integers(512, 256), integers(48, 512), integers(48, 512)
    for given in (stream, stream.data_ptr(), stream.data_ptr()):
        plan(x, weight.T, out.zero_(), operands={"gain": 2, "stream": given})
        assert torch.equal(out, (2 * x.double() @ weight.double().T + stream).bfloat16())
    with torch.cuda.graph(graph):
        plan(x, weight.T, out, operands={"gain": 3, "stream": stream})
    stream.neg_()
    graph.replay()
    assert torch.equal(out, (3 * x.double() @ weight.double().T + stream).bfloat16())


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.lengthy)])
def test_gradients_match_torchs(torch, backend):
    from jitgemm.integrations.torch import linear

    def function(xp, gate, up, gain, limit):
        return limit * xp.tanh(gain * gate / limit) * xp.clamp(up, -1, 1)

    activation = jitgemm.epilogue(lambda gate, up, gain, limit: function(jm, gate, up, gain, limit), interleaved=True)
    torch.manual_seed(0)
    shapes = (2, 9, 8), (32, 8), (2, 9, 32), (16,)
    inputs = x, weight, c, gain = [torch.randn(each, device="cuda", requires_grad=True) for each in shapes]

    def ours(x, weight, c, gain):
        return linear(x, weight, c=c, activation=activation, operands={"gain": gain, "limit": 3.0})

    y = x @ weight.T + c
    results = (torch.compile(ours, backend=backend, fullgraph=True) if backend else ours)(*inputs)
    results = results, function(torch, y[..., ::2], y[..., 1::2], gain, 3.0)
    torch.testing.assert_close(
        *((each, *torch.autograd.grad(each.square().sum(), inputs)) for each in results), rtol=1e-3, atol=1e-4
    )
