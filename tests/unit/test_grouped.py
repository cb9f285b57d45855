"""`grouped_gemm`, through the fake driver."""

import numpy as np
import pytest

import jitgemm
from jitgemm import Problem
from jitgemm.cli import main
from tests.conftest import forget
from tests.unit.arrays import integers, product
from tests.unit.calls import grouped_call
from tests.unit.fake_kernel import ACTIVATIONS
from tests.unit.test_scales import K, N, by_block, powers

G, M = 3, 40
UNTOUCHED = 777

# The vector, and the rows that it gives to each group.
CASES = {
    "offsets": ([9, 9, 33], 1, [slice(9), slice(0), slice(9, 33)]),
    "aligned offsets": ([9, 9, 33], 16, [slice(9), slice(0), slice(16, 33)]),
    "counts": ([9, 0, 99], 1, [slice(9), slice(0), slice(40)]),
    "indices": ([2] * 16 + [-1] * 8 + [0] * 16, 8, [slice(24, 40), slice(0), slice(16)]),
}


def vector(*entries):
    return np.array(entries, np.int32)


def on_gpu(gpu, **arguments):
    return {name: gpu.array(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("way", ["arrays", "numpy"])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_each_group_gets_its_own_weight_scales_and_bias(gpu, name, way, activation):
    (entries, alignment, owned), grouping = CASES[name], name.split()[-1]
    rows = (G, M) if grouping == "counts" else (M,)
    a, b = integers(*rows, K, dtype="e4m3"), integers(G, N, K, dtype="e4m3").swapaxes(1, 2)
    scale_a, scale_b, c, bias = powers(*rows, 3), powers(G, 3, 2), integers(*rows, N), integers(G, N)
    out = np.full((*rows, N // 2 if activation else N), UNTOUCHED, np.float32)
    expected = out.copy()
    for group, own in enumerate(owned):
        at = (group, own) if grouping == "counts" else own
        sums = (by_block(a[at], b[group], scale_a[at], scale_b[group]) + 2 * c[at] + bias[group]).astype(float)
        expected[at] = ACTIVATIONS[activation](sums) if activation else sums

    groups = vector(*entries).repeat(2)[::2]
    given = {"a": a, "b": b, "groups": groups, "scale_a": scale_a, "scale_b": scale_b, "c": c, "bias": bias, "out": out}
    options = {"grouping": grouping, "alignment": alignment, "scaling": "block", "beta": 2, "activation": activation}
    grouped_call(**(given if way == "numpy" else on_gpu(gpu, **given)), **options)
    np.testing.assert_allclose(out, expected, rtol=1e-6 * bool(activation), atol=1e-30)


def test_a_scale_for_each_group(gpu):
    a, b, scales = integers(M, K), integers(G, K, N), np.array([1, 2, 4], np.float32)
    options = {"scale_a": scales, "scale_b": scales, "scaling": "tensor", "out_dtype": "fp32"}
    found = jitgemm.grouped_gemm(a, b, offsets=vector(0, 7, M), **options)
    assert (found == np.vstack([4 * product(a[:7], b[1]), 16 * product(a[7:], b[2])])).all()


def test_groups_of_k_accumulate_and_share_a_kernel_across_k(gpu):
    gradient = integers(G, M, N, dtype="fp32")
    expected, compiles = gradient.copy(), []
    for tokens in (500, 504):
        a, b = integers(tokens, M).T, integers(tokens, N)
        jitgemm.grouped_gemm(**on_gpu(gpu, a=a, b=b, offsets=vector(5, 5, 490), c=gradient, out=gradient), axis="k")
        expected += [product(a[:, own], b[own]) for own in (slice(5), slice(0), slice(5, 490))]
        compiles.append(jitgemm.stats().compiles)
    assert (gradient == expected).all()
    assert compiles[0] == compiles[1]


@pytest.mark.parametrize("grouping", ["offsets", "counts", "k"])
@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_a_plan_on_addresses_agrees_with_grouped_gemm(gpu, grouping, scaling):
    of_a, of_b = (G,) * (grouping == "counts"), (G,) * (grouping != "k")
    a, b = integers(*of_a, M, K, dtype="e4m3"), integers(*of_b, N, K, dtype="e4m3").swapaxes(-1, -2)
    if grouping == "k" and scaling != "block":
        of_a = of_b = (G,)
    shapes = {"tensor": ((1, 1), (1, 1)), "row": ((M, 1), (1, N)), "block": ((M, 3), (3, 2))}[scaling]
    scales = {"scale_a": powers(*of_a, *shapes[0]), "scale_b": powers(*of_b, *shapes[1])}
    expected, out = (np.zeros((M, N) if grouping == "offsets" else (G, M, N), np.float32) for _ in range(2))
    groups = vector(4, 20, 31)
    way = {"offsets": groups, "axis": "k"} if grouping == "k" else {grouping: groups}
    jitgemm.grouped_gemm(a, b, out=expected, scaling=scaling, **scales, **way)

    plan = jitgemm.plan(Problem(M, N, K, "e4m3", out_dtype="fp32", batch=G, scaling=scaling, grouping=grouping))
    plan(**{name: x.pointer for name, x in on_gpu(gpu, a=a, b=b, out=out, groups=groups, **scales).items()})
    assert out.any()
    assert (out == expected).all()


@pytest.mark.parametrize(("m", "count"), [(0, G), (M, 0)])
def test_no_rows_or_no_groups_launch_nothing(gpu, m, count):
    arrays = on_gpu(gpu, a=integers(m, K), b=integers(count, K, N), offsets=vector(*[0] * count))
    assert jitgemm.grouped_gemm(**arrays).shape == (m, N)
    assert not gpu.launches


@pytest.mark.parametrize("offset", [0, 1])
def test_a_repeated_call_takes_the_shortcut_with_its_new_addresses(host_tensors, override, offset):
    torch = host_tensors
    a, b, out = torch.ones(8, 64), torch.ones(2, 64, 16), torch.zeros(8, 16)

    def call(ends, scale):
        scales = torch.full((2,), scale)[offset]
        offsets = torch.tensor([0] * offset + ends, dtype=torch.int32)[offset:]
        jitgemm.grouped_gemm(a, b, offsets=offsets, out=out, scale_a=scales, scale_b=scales, stream=0)

    call([2, 8], 1.0)
    override("tensor reading", None)
    call([1, 3], 2.0)
    assert out[:, 0].tolist() == [256] * 3 + [64] * 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets": None}, "either offsets"),
        ({"counts": vector(1, 2, 3)}, "not both"),
        ({"axis": "n"}, "axis must be one of"),
        ({"offsets": None, "counts": vector(1, 2, 3), "axis": "k"}, "takes offsets"),
        ({"offsets": None, "counts": vector(1, 2, 3)}, r"with counts, a must be \[G, M, K\]"),
        ({"offsets": None, "counts": vector(1, 2, 3), "a": integers(2, M, K)}, "a has 2 groups but b has 3"),
        ({"axis": "k"}, r"with axis='k', b must be \[K, N\]"),
        ({"offsets": [1, 2, 3]}, "offsets must be a torch"),
        ({"offsets": powers(3)}, "offsets is fp32, but must be int32"),
        ({"offsets": vector(0, 1, 2, 3)}, "must have 3 entries.*leading 0"),
        ({"b": integers(G, N, K)}, "swap their last two axes"),
        ({"bias": integers(2, N)}, r"or \[G, N\] = \[3, 144\]"),
        ({"scale_a": powers(G, M, 1), "scale_b": powers(G, N), "scaling": "row"}, "scale_a must have shape"),
        ({"expected_m": -1}, "expected_m"),
    ],
)
def test_bad_groups_are_refused_before_any_compile(gpu, changes, message):
    given = {"a": integers(M, K), "b": integers(G, K, N), "offsets": vector(1, 2, 3)} | changes
    with pytest.raises(jitgemm.Error, match=message):
        jitgemm.grouped_gemm(**on_gpu(gpu, **given))
    assert jitgemm.stats().compiles == 0


def test_the_offsets_that_cumsum_makes_by_default_are_told_to_be_int32(gpu):
    with pytest.raises(jitgemm.ArgumentTypeError, match="offsets is int64, but must be int32"):
        jitgemm.grouped_gemm(integers(M, K), integers(G, K, N), offsets=np.cumsum([1, 2, 3]))


@pytest.mark.parametrize(("grouping", "alignment"), [("indices", 4), ("offsets", 4097), ("counts", 8)])
def test_an_alignment_out_of_range_is_refused(gpu, grouping, alignment):
    with pytest.raises(jitgemm.ArgumentError, match="alignment"):
        grouped_call(integers(M, K), integers(G, K, N), vector(1, 2, 3), grouping=grouping, alignment=alignment)


@pytest.mark.parametrize("dynamic", [None, "m"])
@pytest.mark.parametrize("way", ["warm", "preload", "explain", "command", "the miss's command"])
def test_what_readies_groups_of_k_has_the_calls_default_for_dynamic(gpu, way, dynamic):
    options = {"dynamic": dynamic} if dynamic else {}
    problem = Problem(64, 64, 24, "fp16", layout_a="col", layout_b="row", batch=G, grouping="k")
    a, b = integers(24, 64), integers(24, 64)

    def call():
        return jitgemm.grouped_gemm(a.T, b, offsets=vector(24, 24, 24), axis="k", **options)

    if way == "command":
        flags = "--shape 64x64x24 --dtype fp16 --layout-a col --layout-b row --batch 3 --grouping k"
        assert main(["warm", *flags.split(), *(["--dynamic", dynamic] if dynamic else [])]) == 0
    elif way == "the miss's command":
        jitgemm.freeze()
        with pytest.raises(jitgemm.MissError) as miss:
            call()
        assert main(miss.value.command.split()[1:]) == 0
    else:
        getattr(jitgemm, way)(problem, **options)
    forget()
    jitgemm.freeze()
    assert np.array_equal(call()[0], product(a.T, b))
    jitgemm.plan(problem, **options)(gpu.array(a.T), gpu.array(b), gpu.array(call()), groups=gpu.array(vector(1, 2, 3)))
