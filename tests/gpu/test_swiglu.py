import itertools

import pytest

import jitgemm
from jitgemm import Config
from tests.gpu.exact import check


@pytest.mark.parametrize("m", [1, 16, 24, 100, 256, 777, 2049])
def test_the_planners_own_choice(m):
    for sm_count in (None, 5):
        check(m, 2 * 1416, 520, out_dtype="bf16", activation="swiglu", alpha=0.25, sm_count=sm_count)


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


@pytest.mark.parametrize("m", [16, 1000])
def test_a_real_layer_is_closer_to_fp64_than_torch_is(torch, m):
    torch.manual_seed(0)
    x, weight = torch.randn(m, 2048, device="cuda").bfloat16(), (torch.randn(8192, 2048, device="cuda") / 45).bfloat16()

    def swiglu(y):
        return torch.nn.functional.silu(y[:, :4096]) * y[:, 4096:]

    exact = swiglu(x.double() @ weight.double().T)
    ours, theirs = ((y - exact).norm() for y in (jitgemm.linear(x, weight, activation="swiglu"), swiglu(x @ weight.T)))
    assert ours < theirs
