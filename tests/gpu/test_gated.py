import itertools

import pytest

import jitgemm
from jitgemm import Config
from tests.configs import CROWDED, ELASTIC
from tests.gpu.exact import check
from tests.torch_reference import GATES, activate


@pytest.mark.parametrize("m", [1, 16, 24, 100, 256, 777, 2049])
def test_the_planners_own_choice(m):
    for sm_count in (None, 5):
        check(m, 2 * 1416, 520, out_dtype="bf16", activation="swiglu", alpha=0.25, sm_count=sm_count)


@pytest.mark.hopper
@pytest.mark.parametrize("activation", ["swiglu", "geglu"])
@pytest.mark.parametrize("name", [*CROWDED, "unswapped", "swapped"])
def test_tiles_that_hold_only_some_of_their_chunks(name, activation):
    options = {"config": (CROWDED | ELASTIC)[name], "bias_dtype": "bf16" if name in ELASTIC else None}
    check(777, 2 * 1416, 520, out_dtype="bf16", activation=activation, alpha=2**-5, sm_count=6, **options)


@pytest.mark.parametrize("layouts", list(itertools.product(["row", "col"], repeat=3)), ids="-".join)
def test_every_layout_with_c_and_a_bias(layouts):
    check(136, 2 * 200, 133, batch=2, layouts=layouts, c_dtype="bf16", bias_dtype="fp32", activation="swiglu")


@pytest.mark.parametrize(
    ("dtype", "n", "options"),
    [
        ("bf16", 2, {}),
        ("bf16", 2 * 101, {"out_dtype": "bf16"}),
        ("fp16", 2 * 104, {"in_pad": 1, "out_dtype": "fp16"}),
        ("bf16", 2 * 104, {"config": Config(kernel="mma", split_k=3), "out_dtype": "bf16"}),
        ("bf16", 2 * 104, {"config": Config(kernel="mma", tile=(128, 128, 64), stream_k=True)}),
        ("fp32", 2 * 104, {}),
        ("fp32", 2 * 104, {"tf32": True}),
        ("fp64", 2 * 51, {"out_dtype": "fp64"}),
        ("int8", 2 * 104, {}),
    ],
    ids=str,
)
def test_other_families_dtypes_and_widths(dtype, n, options):
    for m in (3, 150):
        check(m, n, 1000, dtype=dtype, bias_dtype="fp32", activation="swiglu", alpha=0.125, **options)


@pytest.mark.parametrize("activation", ["geglu", "geglu_tanh"])
@pytest.mark.parametrize(("dtype", "kernel"), [("bf16", None), ("fp16", "mma"), ("fp32", None), ("fp64", None)])
def test_the_gelu_gates(activation, dtype, kernel):
    for m in (16, 777):
        check(
            m,
            2 * 1416,
            520,
            dtype=dtype,
            out_dtype=dtype,
            activation=activation,
            alpha=2**-5,
            config=Config(kernel=kernel),
        )


@pytest.mark.parametrize("activation", GATES)
@pytest.mark.parametrize("m", [16, 1000])
def test_a_real_layer_is_closer_to_fp64_than_torch_is(torch, m, activation):
    torch.manual_seed(0)
    x, weight = torch.randn(m, 2048, device="cuda").bfloat16(), (torch.randn(8192, 2048, device="cuda") / 45).bfloat16()
    exact = activate(x.double() @ weight.double().T, activation)
    ours, theirs = jitgemm.linear(x, weight, activation=activation), activate(x @ weight.T, activation)
    assert (ours - exact).norm() < (theirs - exact).norm()


@pytest.mark.parametrize("activation", GATES)
def test_gradients_match_torchs(torch, activation):
    from jitgemm.integrations.torch import linear

    torch.manual_seed(0)
    inputs = [torch.randn(shape, device="cuda", dtype=torch.double, requires_grad=True) for shape in ((9, 8), (32, 8))]
    results = linear(*inputs, activation=activation), activate(torch.nn.functional.linear(*inputs), activation)
    ours, theirs = (torch.autograd.grad(each.square().sum(), inputs) for each in results)
    torch.testing.assert_close(ours, theirs)
