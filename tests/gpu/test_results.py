import itertools

import pytest

import jitgemm
from jitgemm import Config
from tests.configs import SPREAD, sample
from tests.gpu.exact import check, dtype_of, embedded, integers


@pytest.mark.parametrize("config", SPREAD.values(), ids=SPREAD)
def test_every_count_of_stages_and_tiles(config):
    complete = jitgemm.plan(jitgemm.Problem(64, 64, 64), config=config).config
    depth = complete.tile[2]
    options = {"config": complete, "dynamic": "mnk", "out_dtype": "bf16"}
    for steps, tail in itertools.product(range(2 * complete.stages + 2), (0, 9)):
        check(77, 200, steps * depth + tail, **options)
    for m, n in ((1, 8), (513, 1000), (1409, 1416)):
        for sm_count in (None, 8, 113):
            check(m, n, 520, sm_count=sm_count, **options)


@pytest.mark.parametrize("seed", range(90))
def test_a_config_that_passes_the_rules_is_right(seed):
    problem, config = sample(seed, gated=seed >= 60)
    check(
        problem.m,
        problem.n,
        problem.k,
        batch=problem.batch,
        dtype=problem.dtype,
        out_dtype=problem.out_dtype,
        layouts=(problem.layout_a, problem.layout_b, problem.layout_out),
        out_pad=8 if problem.align_out == 16 else 1,
        c_dtype=problem.c_dtype,
        bias_dtype=problem.bias_dtype,
        activation=problem.activation,
        alpha=-2,
        beta=0.5,
        config=config,
        sm_count=[None, 8, 20][seed % 3],
    )


@pytest.mark.parametrize("layouts", list(itertools.product(["row", "col"], repeat=3)), ids="-".join)
def test_every_layout(layouts):
    check(328, 456, 333, layouts=layouts, dtype="fp16", out_dtype="fp16")


@pytest.mark.parametrize("layout", ["interleaved", "interleaved-col"])
def test_a_batch_stride_below_the_row_stride(layout):
    check(40, 128, 512, batch=16, layouts=(layout, layout, layout), out_dtype="bf16")


@pytest.mark.parametrize("m", [1, 7, 16, 33, 64, 100, 128, 256, 777, 2049])
def test_the_planners_own_choice(m):
    for sm_count in (None, 1, 112):
        check(m, 1280, 2056, out_dtype="bf16", sm_count=sm_count)


@pytest.mark.parametrize("dynamic", ["", "k", "mn"])
def test_each_choice_of_dynamic_dimensions(dynamic):
    check(200, 264, 1000, layouts=("col", "row", "row"), dynamic=dynamic)


@pytest.mark.parametrize(("n", "pad", "shift"), [(61, 8, 0), (64, 1, 0), (64, 8, 1), (1, 8, 0)])
def test_outputs_that_end_or_start_off_the_16_byte_grid(n, pad, shift):
    check(50, n, 64, out_dtype="bf16", out_pad=pad, out_shift=shift)


def test_k_of_zero_gives_the_epilogue_of_zero():
    check(70, 136, 0, c_dtype="fp32", bias_dtype="bf16", activation="relu", beta=2)


@pytest.mark.parametrize("shared", ["a", "b", "rows"])
def test_broadcast_operands(torch, shared):
    a, b = integers(5, 24, 72), integers(5, 72, 40)
    a, b = {"a": (a[0], b), "b": (a[:, :20], b[0].expand_as(b)), "rows": (a[:, :1].expand_as(a), b)}[shared]
    assert torch.equal(jitgemm.gemm(a, b, out_dtype="fp32"), a.float() @ b.float())


def test_c_is_not_read_when_beta_is_zero_and_may_be_out(torch):
    a, b = integers(300, 64), integers(64, 264)
    out = torch.full((300, 264), float("nan"), device="cuda")
    jitgemm.gemm(a, b, out, out=out, beta=0)
    jitgemm.gemm(a, b, out, out=out, beta=2)
    assert torch.equal(out, 3 * (a.float() @ b.float()))


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_are_as_accurate_as_fp32_and_keep_nan(torch, activation):
    functional = torch.nn.functional
    reference = getattr(functional, activation, lambda x: functional.gelu(x, approximate="tanh"))
    special = torch.tensor([0, 1e-30, 100, -100, 1e30, -1e30, float("inf"), float("nan")], device="cuda")
    x = torch.cat([torch.linspace(-12, 12, 4088, device="cuda"), special])
    result = jitgemm.gemm(integers(1, 0), integers(0, 4096), bias=x, activation=activation, out_dtype="fp32")
    torch.testing.assert_close(
        result[0].double(),
        reference(x.double().cpu()).cuda().nan_to_num(0, float("inf")).where(~x.isnan(), x.double()),
        rtol=2e-6,
        atol=5e-7,
        equal_nan=True,
    )


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("m", [3, 1000])
def test_a_real_layer_is_as_close_to_fp64_as_torch_is(torch, dtype, m):
    torch.manual_seed(0)
    layer = torch.nn.Linear(4096, 6144, device="cuda", dtype=dtype_of(dtype))
    x = torch.randn(1, m, 4096, device="cuda", dtype=dtype_of(dtype))
    with torch.no_grad():
        exact = x.double() @ layer.weight.double().T + layer.bias.double()
        ours, theirs = ((y - exact).norm() for y in (jitgemm.linear(x, layer.weight, layer.bias), layer(x)))
    assert ours <= 1.02 * theirs


@pytest.mark.parametrize("name", ["wide", "some-owners", "split-and-multicast"])
def test_results_repeat_bit_for_bit(torch, name):
    x, weight = (torch.randn(rows, 2048, device="cuda", dtype=torch.bfloat16) for rows in (600, 3072))
    first = jitgemm.linear(x, weight, config=SPREAD[name], out_dtype="fp32")
    differences = sum(
        (jitgemm.linear(x, weight, config=SPREAD[name], out_dtype="fp32") != first).sum() for _ in range(2000)
    )
    assert differences == 0


@pytest.mark.parametrize(
    ("dtype", "n", "k"),
    [
        *(("bf16", *weight) for weight in ((512, 4096), (256, 7176), (2112, 6528), (6144, 1024), (512, 1001))),
        *((dtype, 512, 1024) for dtype in ("fp32", "fp64")),
    ],
)
def test_batch_invariant_rows_do_not_depend_on_their_company(torch, dtype, n, k):
    x, weight = (torch.randn(rows, k, device="cuda", dtype=dtype_of(dtype)) for rows in (4096, n))
    options = {"batch_invariant": True, "out_dtype": "fp64" if dtype == "fp64" else "fp32"}
    whole = jitgemm.linear(x, weight, **options)
    for m, sm_count in itertools.product((1, 2, 31, 32, 33, 129, 777), (None, 1, 7, 112)):
        rows = slice(5 * m % 97, 5 * m % 97 + m)  # so that a row falls at another place in its tile
        assert torch.equal(jitgemm.linear(x[rows], weight, sm_count=sm_count, **options), whole[rows])


@pytest.mark.hopper
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_parts_of_k_give_the_same_bits_in_turn_as_side_by_side(torch, activation):
    m, n, k = 300, 1024, 4168
    x, weight = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
    options = {"batch_invariant": True, "activation": activation, "out_dtype": "fp32"}
    tiles = ((16, 64, 256), (64, 48, 128), (128, 96, 64))
    configs = [Config(tile=tile, split_k=split_k) for tile in tiles for split_k in (1, 4)]
    configs += [Config(elastic=True, swap_ab=swap_ab, split_k=1) for swap_ab in (False, True)]
    first, *others = (jitgemm.linear(x, weight, config=config, sm_count=8, **options) for config in configs)
    assert [torch.equal(each, first) for each in others] == [True] * len(others)
    assert not torch.equal(jitgemm.linear(x, weight, dynamic="mk", **options), first)  # which makes one sum
    for config in configs:
        check(m, n, k, batch_invariant=True, dynamic="m", config=config, out_dtype="bf16", sm_count=8)


@pytest.mark.parametrize("name", ["decode", "wide", "some-owners", "1x2-swapped"])
def test_weights_that_are_read_ahead_give_the_same_result(torch, name):
    x, weights = integers(8, 8192), [integers(20000, 8192) for _ in range(2)]
    expected = [x.float() @ weight.float().T for weight in weights]
    options = {"config": SPREAD[name], "dynamic": "mnk", "out_dtype": "fp32", "constant_b": True}
    torch.cuda.synchronize()
    results = [jitgemm.linear(x, weights[turn % 2], **options) for turn in range(20)]
    assert all(torch.equal(result, expected[turn % 2]) for turn, result in enumerate(results))


@pytest.mark.parametrize(("n", "with_c"), [(65536, False), (65537, True)], ids=["by-tma", "by-threads"])
def test_an_output_of_more_than_two_to_the_31_elements(torch, n, with_c):
    a, b = integers(32769, 16), integers(n, 16).T
    out = torch.ones(32769, n, device="cuda", dtype=torch.bfloat16)
    jitgemm.gemm(a, b, out if with_c else None, out=out)
    for rows in (slice(0, 300), slice(16300, 16500), slice(-300, None)):
        assert torch.equal(out[rows].float(), a[rows].float() @ b.float() + with_c)


def test_inputs_and_batch_strides_of_more_than_two_to_the_31_elements(torch):
    big, b = integers(2**21 + 300, 1024), integers(16, 1024).T
    assert torch.equal(jitgemm.gemm(big, b, out_dtype="fp32")[-500:], big[-500:].float() @ b.float())
    far_apart = big.as_strided((2, 200, 1024), (2**31 + 1024, 1024, 1))
    assert torch.equal(jitgemm.gemm(far_apart, b, out_dtype="fp32"), far_apart.float() @ b.float())


def test_nan_stays_in_its_own_row_and_column(torch):
    a, b = (embedded(integers(1, 100, 200))[0][0] for _ in range(2))
    a[17, 199] = b[3, 0] = float("nan")
    result = jitgemm.linear(a, b, config=Config(split_k=2), out_dtype="fp32")
    torch.testing.assert_close(result, a.float() @ b.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("k", [131_071, 131_072, 400_000])
@pytest.mark.parametrize("options", [{}, {"dynamic": "mnk", "batch_invariant": True}], ids=["planned", "unsplit"])
def test_long_int8_sums_do_not_wrap_on_their_way_to_a_float(torch, k, options):
    x = torch.full((24, k + -k % 16), -128, device="cuda", dtype=torch.int8)[:, :k]
    assert (jitgemm.linear(x, x, out_dtype="fp32", **options) == float(128 * 128 * k)).all()
    x = torch.randint(-128, 128, (70, k), device="cuda", dtype=torch.int8)
    assert torch.equal(jitgemm.linear(x, x, out_dtype="fp32", **options), (x.double() @ x.double().T).float())


@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        *(("bf16", Config(kernel=kernel, split_k=split)) for kernel in ("wgmma", "mma", "simt") for split in (1, 2)),
        ("fp64", None),
        ("e4m3", None),
    ],
)
def test_with_alpha_0_nothing_in_a_b_or_their_scales_reaches_the_result(torch, dtype, config):
    x = torch.full((300, 512), float("nan"), device="cuda").to(dtype_of(dtype))
    c = integers(300, 300, dtype="fp64" if dtype == "fp64" else "bf16")
    scales = dict.fromkeys(("scale_a", "scale_b"), x[0, :1].float()) if dtype == "e4m3" else {}
    assert torch.equal(jitgemm.linear(x, x, c=c, alpha=0, beta=2, config=config, **scales), 2 * c)
