"""Grouped GEMM. Whatever no group owns holds NaN in the inputs, and must stay unwritten in the output."""

from itertools import accumulate
from random import Random

import pytest

import jitgemm
from jitgemm import Config
from tests.gpu.exact import SENTINEL, integers
from tests.gpu.exact_call import Call, check, wgmma

BF16 = {"dtype": "bf16", "out_dtype": "bf16"}
BLOCK = {"scaling": "block", "out_dtype": "bf16"}
KERNELS = {
    "one-warpgroup": BF16 | {"config": wgmma((64, 128, 64))},
    "two-warpgroups": BF16 | {"config": wgmma((128, 256, 64), (64, 256, 64))},
    "three-warpgroups": {"dtype": "fp16", "config": wgmma((192, 128, 64), (64, 128, 64))},
    "cluster-2x1": BF16 | {"config": wgmma((128, 128, 64), (64, 128, 64), cluster=(2, 1))},
    "cluster-1x2": BF16 | {"config": wgmma((64, 128, 64), cluster=(1, 2))},
    "swapped": BF16 | {"config": wgmma((24, 128, 128), (24, 64, 128), swap_ab=True)},
    "split": BF16 | {"config": wgmma((128, 64, 64), (64, 64, 64), split_k=2)},
    "block": BLOCK | {"config": wgmma((128, 192, 128), (64, 192, 128), cluster=(1, 2))},
    "block-swapped": BLOCK | {"config": wgmma((16, 64, 256), swap_ab=True)},
    "row": {"scaling": "row", "config": wgmma((128, 128, 128), (64, 128, 128))},
    "mma": BF16 | {"config": Config(kernel="mma", tile=(64, 64, 32))},
    "mma-row": {"scaling": "row", "config": Config(kernel="mma", tile=(64, 64, 64))},
    "simt": {"dtype": "fp32", "config": Config(kernel="simt", tile=(64, 64, 16))},
    "simt-outer": {"dtype": "fp32", "config": Config(kernel="simt", tile=(128, 128, 32), warp_tile=(32, 128, 32))},
}
SOME = ["cluster-2x1", "block-swapped", "mma"]
GROUPINGS = ["offsets", "counts", "indices", "k"]
UNEVEN = (0, 130, 1, 0, 257, 64, 7, 0)


def grouped(grouping, sizes, n=272, k=400, alignment=None, **options):
    """A call whose groups have these sizes, with some rows, or some of K, left over."""
    alignment = alignment or (8 if grouping == "indices" else 1)
    if grouping == "indices":
        groups = [group for group, size in enumerate(sizes) for _ in range(-(-size // alignment) * alignment)]
        groups += [-1] * 11
        m = len(groups)
    elif grouping == "counts":
        groups, m = list(sizes), max(sizes) + 11
    else:
        groups = list(accumulate(sizes, lambda end, size: -(-end // alignment) * alignment + size))
        m, k = (200, groups[-1] + 300) if grouping == "k" else (groups[-1] + 11, k)
    return Call(m, n, k, batch=len(sizes), grouping=grouping, groups=groups, alignment=alignment, **options)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_uneven_groups(grouping, name):
    many = [Random(group).choice((0, 0, 3, 40, 150)) for group in range(70)]
    for sizes, sm_count in (((128,), None), (UNEVEN, None), (UNEVEN, 3), (many, 7), ((0, 0, 0), None)):
        grouped(grouping, sizes, sm_count=sm_count, **KERNELS[name]).run().verify()


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize(("grouping", "alignment"), [("offsets", 128), ("offsets", 24), ("indices", 128)])
def test_groups_that_start_on_a_multiple(grouping, alignment, name):
    grouped(grouping, UNEVEN, alignment=alignment, **KERNELS[name]).run().verify()


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("junk", [float("inf"), 3e38])
def test_junk_in_padding_changes_nothing(junk, name):
    for grouping in GROUPINGS:
        grouped(grouping, UNEVEN, junk=junk, **KERNELS[name]).run().verify()


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_entries_out_of_range_stay_inside_the_arrays(torch, grouping, name):
    call, random = grouped(grouping, [20] * 40, junk=None, **KERNELS[name]), Random(0)
    for _ in range(6):
        hostile = [random.choice((-1, -(2**31), 2**31 - 1, 40, *random.sample(range(900), 30))) for _ in call.groups]
        call.groups.copy_(torch.tensor([entry % 45 - 2 for entry in hostile] if grouping == "indices" else hostile))
        call.run().verify()


@pytest.mark.parametrize("name", ["cluster-2x1", "cluster-1x2"])
@pytest.mark.parametrize("sm_count", [2, 3, 7, 113, 114, 131])
def test_odd_counts_of_tiles_under_clusters(name, sm_count):
    tile_m = KERNELS[name]["config"].tile[0]
    for tiles, n in (((3, 1, 7), 11 * 128), ((21, 1, 0, 21), 3 * 128)):  # 121 and 129 in all
        grouped("offsets", [each * tile_m for each in tiles], n, 128, sm_count=sm_count, **KERNELS[name]).run().verify()


@pytest.mark.parametrize("name", SOME)
def test_an_empty_k_gives_the_epilogue_of_zero(name):
    grouped("offsets", UNEVEN, k=0, bias_dtype="bf16", **KERNELS[name]).run().verify()


@pytest.mark.parametrize("name", [*SOME, "two-warpgroups"])
@pytest.mark.parametrize(("grouping", "activation"), [("offsets", "swiglu"), ("counts", "relu")])
def test_the_epilogue_has_a_bias_for_each_group(grouping, activation, name):
    terms = {"bias_dtype": "fp32", "activation": activation} | ({"c_dtype": "bf16"} if activation == "relu" else {})
    grouped(grouping, UNEVEN, alpha=0.5, beta=2.0, **terms, **KERNELS[name]).run().verify()


@pytest.mark.parametrize("grouping", ["offsets", "counts"])
@pytest.mark.parametrize("layouts", [("row", "row", "row"), ("col", "col", "row"), ("row", "col", "col")], ids="-".join)
def test_other_layouts(grouping, layouts):
    grouped(grouping, UNEVEN, layouts=layouts, **BF16).run().verify()


def test_an_output_whose_rows_are_not_aligned():
    grouped("offsets", UNEVEN, n=131, out_pad=1, **KERNELS["cluster-2x1"]).run().verify()


@pytest.mark.parametrize("name", ["two-warpgroups", "cluster-1x2", "split", "mma"])
def test_weight_gradients_accumulate_in_fp32(torch, name):
    grad_y, x, gradient = integers(470, 200), integers(470, 272), integers(4, 200, 272, dtype="fp32")
    ends, expected = [130, 130, 131, 459], gradient.double()
    grad_y[459:], x[459:] = float("nan"), float("nan")
    offsets = torch.tensor(ends, dtype=torch.int32, device="cuda")
    jitgemm.grouped_gemm(
        grad_y.T, x, offsets=offsets, axis="k", c=gradient, out=gradient, config=KERNELS[name]["config"]
    )
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        wrong = (gradient[group] != expected[group] + grad_y[start:end].double().T @ x[start:end].double()).nonzero()
        assert not len(wrong), f"group {group}: {len(wrong)} wrong, from {wrong[0].tolist()} to {wrong[-1].tolist()}"


@pytest.mark.parametrize("options", [BF16, BLOCK], ids=["bf16", "block"])
@pytest.mark.parametrize("expected_m", [4, 1000])
def test_the_planners_choice(options, expected_m):
    counts = [1000, 0, 3, 517]
    check(1024, 1024, 512, batch=4, grouping="counts", groups=counts, expected_m=expected_m, dynamic="m", **options)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_groups_are_not_read_before_the_previous_kernel_ends(grouping, name):
    call = grouped(grouping, (8, 40, 16), junk=None, constant_b=True, **KERNELS[name])
    call.verify_after_a_slow_producer(call.groups, call.groups // 2)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_sizes_may_change_between_replays_of_a_graph(torch, grouping, name):
    call = grouped(grouping, UNEVEN, junk=None, **KERNELS[name])
    call.run().verify()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call.run()
    for groups in (call.groups // 3, call.groups * 0, call.groups.clone()):
        call.groups.copy_(groups)
        call.out.fill_(SENTINEL)
        graph.replay()
        call.verify()


def test_a_rows_bits_do_not_depend_on_the_other_groups(torch):
    a, b = torch.randn(600, 512, device="cuda").bfloat16(), torch.randn(2, 256, 512, device="cuda").bfloat16().mT

    def last_rows(start, **options):
        offsets = torch.tensor([start, 600], dtype=torch.int32, device="cuda")
        return jitgemm.grouped_gemm(a, b, offsets=offsets, batch_invariant=True, out_dtype="fp32", **options)[590:]

    assert torch.equal(last_rows(0), last_rows(589, expected_m=4))
    assert torch.equal(last_rows(0), last_rows(77, sm_count=5))


@pytest.mark.parametrize("name", [*SOME, "split", "three-warpgroups", "simt"])
@pytest.mark.parametrize("grouping", ["offsets", "counts"])
def test_rows_of_no_group_are_zero_in_a_new_result(torch, grouping, name):
    for sizes, n, more in ((UNEVEN, 272, {}), ((0, 0), 272, {"sm_count": 2}), ([3] * 70, 131, {"bias_dtype": "fp32"})):
        call = grouped(grouping, sizes, n, **KERNELS[name], **more)
        expected = call.expected()
        torch.full_like(expected, float("nan"))  # for the allocator to hand out next
        result = jitgemm.grouped_gemm(
            **call.arrays, **{grouping: call.groups}, out_dtype=expected.dtype, **call.options
        )
        assert torch.equal(result, expected.where(expected != SENTINEL, 0))


def test_a_result_with_no_groups_at_all_is_zero(torch):
    torch.full((64, 32), float("nan"), device="cuda", dtype=torch.bfloat16)
    offsets = torch.empty(0, dtype=torch.int32, device="cuda")
    assert not jitgemm.grouped_gemm(integers(64, 16), integers(0, 16, 32), offsets=offsets).any()


@pytest.mark.parametrize("name", KERNELS)
def test_labels_may_change_inside_a_block(name):
    random = Random(0)
    runs = [label for _ in range(40) for label in [random.randint(-1, 5)] * random.choice((1, 7, 64, 100))]
    for labels in (runs, [0] * 1023 + [1], [-1] * 300 + [2]):
        Call(
            len(labels), 272, 400, batch=5, grouping="indices", groups=labels, alignment=128, **KERNELS[name]
        ).run().verify()
