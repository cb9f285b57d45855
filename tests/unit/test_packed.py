"""A packed weight's geometry, problems, plans and launches. No test depends on which config the cost model picks."""

import ctypes
import re
import shlex
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitgemm
from jitgemm import ArgumentError, ArgumentTypeError, Config, Problem
from jitgemm.cli import main
from jitgemm.kernels.copies import packed_copy
from jitgemm.kernels.family import TEMPLATES
from jitgemm.packing.packer import unpacked
from jitgemm.planning import packed_set
from jitgemm.planning.launch import multiplying
from jitgemm.spec.packing import PACKED_FORMATS, WHOLE_ROW, Blocks, Packed, Packing, group_size_for, stored_group
from jitgemm.spec.target import CARDS
from tests.configs import kernel_set, launches_for, sampled
from tests.unit import fake_driver, fake_packing
from tests.unit.arrays import integers
from tests.unit.fake_kernel import DTYPES

INT4 = Problem(16, 4096, 4096, b_format="int4")
ACT_ORDER = replace(INT4, act_order_k=4224)


@pytest.fixture
def matrices(gpu, monkeypatch):
    return fake_packing.install(gpu, monkeypatch.setattr)


@pytest.fixture
def prefers_unpacking(monkeypatch):
    monkeypatch.setattr(packed_set, "_UNPACKING_LAUNCH_US", -1e9)


# ---- Geometry


@pytest.mark.parametrize("format", PACKED_FORMATS)
def test_the_host_and_the_kernels_agree_on_a_matrixs_bytes(on_host, format):
    template = (TEMPLATES / "common/packed.cuh.j2").read_text()
    harness = re.match(r"(?s).*?struct PackedShape \{.*?\n\};", template)[0]
    harness += '\nextern "C" u64 bytes(u32 n, u32 k) { return PackedShape{n, k}.bytes(); }'
    problem = replace(INT4, b_format=format, group_size=None)
    on_gpu = on_host(harness, packed_copy("b", problem.traits, CARDS["h100"])).bytes
    on_gpu.restype = ctypes.c_uint64
    for n, k in product((0, 1, 32, 33, 2**20), (0, 1, 64, 65, 128, 129, 192, 193, 2**20)):
        assert on_gpu(n, k) == problem.blocks.matrix_bytes(n, k), (n, k)


@pytest.mark.parametrize("format", PACKED_FORMATS)
def test_bulk_copies_can_move_every_block_and_matrix(format):
    known = PACKED_FORMATS[format]
    for group in [stored_group(known.group_size)] if known.has_fixed_group else (16, 32, 64, 128):
        blocks = Blocks(format, group)
        assert blocks.header_bytes % 16 == blocks.bytes % 16 == blocks.matrix_bytes(33, 130) % 16 == 0


def test_an_act_order_weights_order_follows_its_longer_matrix():
    packing = Packing("int4", 128, (32, 200), act_order_k=384)
    assert (packing.order_offset, packing.nbytes) == (3 * 32 * 69, 3 * 32 * 69 + 4 * 384)


def test_experts_follow_each_other_and_an_empty_weight_has_an_address():
    assert Packing("nvfp4", 16, (3, 40, 200)).nbytes == 3 * Packing("nvfp4", 16, (40, 200)).nbytes
    assert Packing("int4", 128, (0, 128)).nbytes > 0


@pytest.mark.parametrize(
    ("format", "wanted", "size", "stored"),
    [
        ("int4", None, 128, 128),
        ("int4", 48, 48, 16),
        ("int4", 192, 192, 64),
        ("int8", 1024, 1024, 128),
        ("int8", -1, WHOLE_ROW, 128),
        ("int8", 1000, WHOLE_ROW, 128),  # which is K
        ("e4m3", None, WHOLE_ROW, 128),
        ("mxfp4", 32, 32, 32),
        ("nvfp4", None, 16, 16),
        ("lossless", None, None, 128),
    ],
)
def test_group_sizes(format, wanted, size, stored):
    assert (group_size_for(format, wanted, 1000), stored_group(size)) == (size, stored)


# ---- Problems


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"b_format": "int3"}, ArgumentError, "int4"),
        ({"group_size": 24}, ArgumentError, "a multiple of 16, or -1 for the whole row, not 24"),
        ({"group_size": 0}, ArgumentError, "not 0"),
        ({"group_size": -2}, ArgumentError, "group_size"),
        ({"group_size": 128.0}, ArgumentTypeError, "group_size"),
        ({"b_format": "mxfp4", "group_size": 16}, ArgumentError, "mxfp4 has groups of 32"),
        ({"b_format": "lossless", "group_size": 128}, ArgumentError, "lossless has no groups"),
        ({"b_format": None, "group_size": 128}, ArgumentError, "name its b_format"),
        ({"b_format": None, "act_order_k": 256}, ArgumentError, "name its b_format"),
        ({"dtype": "fp32"}, ArgumentTypeError, "activations in bf16 or fp16, not fp32"),
        ({"layout_b": "row"}, ArgumentError, r"is \[N, K\]"),
        ({"grouping": "k"}, ArgumentError, "groups along K"),
        ({"window": (2, 2), "image": (5, 5)}, ArgumentError, "convolutions"),
        ({"act_order_k": 255}, ArgumentError, "is at least K = 256"),
        ({"act_order_k": 256, "b_format": "mxfp4"}, ArgumentError, "one weight of int4, int8 or e4m3"),
        ({"act_order_k": 256, "grouping": "offsets"}, ArgumentError, "one weight of int4, int8 or e4m3"),
    ],
)
def test_a_problem_refuses_what_no_packed_weight_is(fields, error, message):
    with pytest.raises(error, match=message):
        Problem(16, 64, 256, **{"b_format": "int4"} | fields)


def test_a_problem_knows_its_weight():
    assert replace(INT4, group_size=128, align_b=2) == INT4
    assert INT4.unpacked.packing is None
    assert ACT_ORDER.packing == Packing("int4", 128, (4096, 4096), 4224)
    assert replace(INT4, grouping="offsets").packing.shape == (1, 4096, 4096)
    assert replace(INT4, batch=3).packing.shape == (3, 4096, 4096)


def test_copies_are_aligned_whatever_their_sources():
    problem = Problem(16, 64, 101, b_format="int8", act_order_k=131, layout_a="col", align_a=2)
    assert problem.multiplied == Problem(16, 64, 131, b_format="int8", align_a=16)
    assert problem.unpacked == Problem(16, 64, 131, align_a=16, align_b=16)


def test_group_sizes_that_are_stored_alike_share_their_kernels():
    whole_row, long, short = (replace(INT4, group_size=size).traits for size in (-1, 256, 64))
    assert whole_row == long == INT4.traits != short


# ---- Planning

WEIGHTS = {format: Problem(16, 4096, 4096, b_format=format) for format in PACKED_FORMATS} | {
    "act-order": ACT_ORDER,
    "experts": replace(INT4, grouping="offsets", batch=8),
}
MS = (1, 8, 9, 16, 33, 64, 100, 256, 777, 1023, 1024, 4096, 100_000)
CAPS = (None, 1, 7, 39)


def calls(problem, card, **options):
    return [launches_for(replace(problem, m=m), card, sm_count=cap, **options) for m, cap in product(MS, CAPS)]


@pytest.mark.parametrize(
    ("card", "weight"),
    sampled(
        product(("h100", "a100", "t4", "b200"), WEIGHTS),
        quick=[*product(["h100"], WEIGHTS), *product(("a100", "t4"), ["act-order"])],
    ),
)
def test_at_most_32_kernels_serve_every_m_and_cap(card, weight):
    keys = {kernel.build.key for kernel in kernel_set(WEIGHTS[weight], card)}
    assert len(keys) <= 32
    assert {launch.kernel.build.key for call in calls(WEIGHTS[weight], card) for launch in call} <= keys


@pytest.mark.usefixtures("prefers_unpacking")
def test_only_many_rows_of_one_weight_are_worth_unpacking_for():
    def copied(problem, **options):
        return "".join(launch.kernel.copies for launch in launches_for(problem, **options))

    many = replace(INT4, m=packed_set.LEAST_ROWS_TO_UNPACK)
    assert (copied(many), copied(replace(many, m=many.m - 1))) == ("b", "")
    assert (copied(ACT_ORDER), copied(replace(ACT_ORDER, m=many.m))) == ("a", "ab")
    assert copied(replace(many, grouping="offsets")) == copied(many, config=Config(kernel="wgmma")) == ""


@pytest.mark.usefixtures("prefers_unpacking")
@pytest.mark.parametrize("card", ["h100", "a100", "t4"])
def test_batch_invariance_keeps_to_one_way_and_one_sum(card):
    kernels = [multiplying(call).kernel for call in calls(INT4, card, batch_invariant=True)]
    assert {kernel.traits.b_format for kernel in kernels} == {None if card == "t4" else "int4"}
    for kernel in kernels:
        config = kernel.config
        assert (config.warp_tile[2], config.split_k, config.stream_k) == (config.tile[2], 1, False)
        assert card != "h100" or not kernel.constants["decoding"].scales_sums


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 300), (7, 33, 1001), (130, 70, 4099)])
@pytest.mark.parametrize("batch", [1, 3])
def test_the_copies_overlap_neither_each_other_nor_the_partial_sums(m, n, k, batch):
    problem = Problem(m, n, k, "fp16", batch=batch, b_format="int4", act_order_k=k + 5)
    launches = launches_for(problem, "t4", config=Config(split_k=2))
    sums = multiplying(launches)._replace(copies=()).workspace_bytes
    spans = [(0, sums)]
    for (copy,), lines in zip((each.copies for each in launches), (m, n), strict=False):
        pitch = copy.matrix.row_stride
        assert copy.offset % 16 == pitch % 8 == 0
        assert pitch >= k + 5
        spans.append((copy.offset, copy.offset + 2 * batch * lines * pitch))
    assert sums
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))
    assert spans[-1][1] <= jitgemm.plan(problem, target="t4", config=Config(split_k=2)).workspace_bytes


def test_only_the_packed_weight_itself_is_read_before_the_previous_kernel_ends(prefers_unpacking):
    assert [launch.constant_b for launch in launches_for(ACT_ORDER)] == [False, True]
    assert not any(launch.constant_b for launch in launches_for(replace(INT4, m=4096), constant_b=True))


# ---- Launches


class Weight(Packed):
    """The fake kernels' form of `values`. With an `order`, its stored columns are those."""

    def __init__(self, matrices, wrap, values, format="int4", group_size=128, order=None):
        self.packing = Packing(format, group_size, values.shape, None if order is None else len(order))
        memory = np.zeros(self.packing.nbytes, np.int8)
        if order is not None:
            values = np.where(order < 0, 0, values[:, order])
            memory[self.packing.order_offset :].view(np.int32)[:] = order
        for index, matrix in enumerate(values.reshape(-1, *values.shape[-2:])):
            memory[index * self.packing.blocks.matrix_bytes(*matrix.shape) :].view(np.int32)[0] = len(matrices)
            matrices.append(matrix.astype(np.float32))
        self.storage = wrap(memory)


def shuffled(k, padding):
    return np.random.default_rng(0).permutation([*range(k), *[-1] * padding])


def exact(x, values):
    return x.astype(np.float32) @ values.astype(np.float32).swapaxes(-1, -2)


@pytest.mark.usefixtures("prefers_unpacking")
def test_each_copy_is_written_where_the_gemm_then_reads_it(gpu, matrices):
    x, values, out = integers(1024, 203)[:, 1:201], integers(40, 200), np.zeros((1024, 40), np.float32)
    weight = Weight(matrices, gpu.array, values, order=shuffled(200, 8))
    plan = jitgemm.plan(Problem(1024, 40, 200, "fp16", out_dtype="fp32", align_a=2, **weight.packing.fields))
    size, memory = plan.workspace_bytes, np.full(plan.workspace_bytes + 256, -1, np.int8)
    workspace = gpu.array(memory[:size])
    plan(gpu.array(x), weight, gpu.array(out), workspace=workspace)
    gather, unpack, _ = (launch.fields for launch in gpu.launches)
    assert (gather.a, gather.a_stride_m, gather.b) == (x.ctypes.data, 203, weight.storage.pointer)
    assert (gather.out, gather.out_stride_m) == (workspace.pointer, 256)
    assert (unpack.b, unpack.out, unpack.out_stride_m) == (gather.b, gather.out + 2 * 1024 * 256, 256)
    assert {launch.fields.dynamic_k for launch in gpu.launches} == {208}
    assert_array_equal(out, exact(x, values))
    assert (memory[size:] == -1).all()


@pytest.mark.usefixtures("prefers_unpacking")
@pytest.mark.parametrize(("of_a", "of_b"), [((2,), (2,)), ((2,), ()), ((), (2,))])
def test_a_batch_is_unpacked_with_or_without_a_shared_operand(gpu, matrices, of_a, of_b):
    x, values = integers(*of_a, 1025, 80)[..., :1024, :72], integers(*of_b, 40, 72)
    found = jitgemm.gemm(gpu.array(x), Weight(matrices, gpu.array, values), out_dtype="fp32")
    assert len(gpu.launches) == 2
    assert_array_equal(gpu.read(found), exact(x, values))


@pytest.mark.parametrize("of_a", [(2, 6), (5,)])
def test_a_gathered_a_feeds_a_kernel_that_decodes(gpu, matrices, of_a):
    x, values = integers(*of_a, 200)[..., :5, :], integers(40, 200)
    weight = Weight(matrices, gpu.array, values, order=shuffled(200, 8))
    assert_array_equal(gpu.read(jitgemm.gemm(gpu.array(x), weight, out_dtype="fp32")), exact(x, values))


@pytest.mark.usefixtures("prefers_unpacking")
@pytest.mark.parametrize("cap", [1, 3])
@pytest.mark.parametrize(("m", "launches"), [(64, 2), (1024, 3)])
def test_every_launch_keeps_to_sm_count(gpu, matrices, cap, m, launches):
    gpu.ctas_per_sm = 4
    weight = Weight(matrices, gpu.array, integers(512, 256), order=shuffled(256, 0))
    jitgemm.linear(gpu.array(integers(m, 256)), weight, sm_count=cap)
    assert len(gpu.launches) == launches
    assert all(launch.ctas <= cap and not launch.pdl for launch in gpu.launches)


def test_unpacking_by_itself_keeps_to_sm_count(gpu, monkeypatch):
    caps, packing = [], Packing("int4", 128, (32, 128))
    monkeypatch.setattr(jitgemm.Program, "launch", lambda *_, sm_count, block: caps.append(sm_count))
    unpacked(gpu.array(np.zeros(packing.nbytes, np.int8)), packing, "bf16", 0, 7)
    assert caps == [7]


@pytest.mark.parametrize(
    ("planned", "error", "message"),
    [
        ({"b_format": None}, ArgumentTypeError, "this plan's b is plain, but the call's is a PackedWeight"),
        ({"b_format": "int8"}, ArgumentTypeError, "int8.* but the call's is .*int4"),
        ({"group_size": 64}, ArgumentTypeError, "64.* but the call's is .*128"),
        ({"act_order_k": 256}, ArgumentTypeError, "256.* but the call's is .*None"),
        ({"k": 250}, ArgumentError, r"\(1, 8, 64, 250\), but the arrays make \(1, 8, 64, 256\)"),
        ({"dtype": "bf16"}, ArgumentTypeError, "a is fp16, but in this plan's problem it is bf16"),
    ],
)
def test_a_plan_refuses_another_kind_of_weight(gpu, matrices, planned, error, message):
    plan = jitgemm.plan(Problem(**{"m": 8, "n": 64, "k": 256, "dtype": "fp16", "b_format": "int4"} | planned))
    with pytest.raises(error, match=message):
        plan(gpu.array(integers(8, 256)), Weight(matrices, gpu.array, integers(64, 256)), gpu.array(integers(8, 64)))
    assert not gpu.launches


def test_a_packed_plan_refuses_plain_weights_bare_storage_and_a_short_workspace(gpu, matrices):
    weight = Weight(matrices, gpu.array, integers(64, 256), order=shuffled(256, 0))
    plan = jitgemm.plan(Problem(8, 64, 256, "fp16", **weight.packing.fields))
    x, out = gpu.array(integers(8, 256)), gpu.array(integers(8, 64))
    for b in (gpu.array(integers(64, 256).T), weight.storage, weight.storage.pointer):
        with pytest.raises(ArgumentTypeError, match="but the call's is plain"):
            plan(x, b, out)
    with pytest.raises(ArgumentError, match="workspace holds 4,080 bytes"):
        plan(x, weight, out, workspace=gpu.array(np.zeros(4080, np.int8)))
    weight.storage = gpu.array(np.zeros(weight.packing.nbytes - 16, np.int8))
    with pytest.raises(ArgumentError, match="not the memory of a packed weight"):
        plan(x, weight, out)
    assert not gpu.launches


@pytest.mark.parametrize(
    "kinds", [[(64, "int4", 64), (64, "nvfp4", 16)], [(64, "int4", 128), (40, "int4", 128)]], ids=["format", "shape"]
)
def test_torchs_shortcut_tells_weights_of_equal_bytes_apart(host_tensors, matrices, monkeypatch, override, kinds):
    torch, seen, emulate = host_tensors, [], fake_driver.emulate
    monkeypatch.setattr(fake_driver, "emulate", lambda kernel, *rest: (seen.append(kernel), emulate(kernel, *rest)))
    weights = [Weight(matrices, torch.tensor, np.ones((n, 256)), *kind) for n, *kind in kinds]
    assert weights[0].storage.shape == weights[1].storage.shape
    x = torch.ones(8, 256, dtype=torch.float16)
    for weight in weights:
        jitgemm.linear(x, weight)
    override("tensor reading", None)  # so only a shortcut can serve these
    for weight in weights:
        jitgemm.linear(x, weight)
    assert [(kernel.n, kernel.b_format, kernel.group_size) for kernel in seen] == kinds * 2


def test_a_plans_shortcut_refuses_a_weight_of_equal_bytes(host_tensors, matrices):
    torch, values = host_tensors, np.ones((64, 256))
    plan = jitgemm.plan(Problem(8, 64, 256, "fp16", b_format="int4", group_size=64))
    x, out = torch.ones(8, 256, dtype=torch.float16), torch.ones(8, 64, dtype=torch.float16)
    plan(x, weight := Weight(matrices, torch.tensor, values, "int4", 64), out)
    for other in (Weight(matrices, torch.tensor, values, "nvfp4", 16), weight.storage):
        with pytest.raises(ArgumentTypeError, match="plan a Problem to match"):
            plan(x, other, out)


# ---- Misses


def warm_the_miss(call):
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError, match="To warm it, run:\n  jitgemm warm") as miss:
        call()
    assert main(shlex.split(miss.value.command)[1:]) == 0
    return call()


@pytest.mark.parametrize(
    ("format", "group_size"), [*product(PACKED_FORMATS, [None]), ("int4", 48), ("int8", -1), ("e4m3", 64)]
)
def test_the_command_of_a_miss_in_pack_covers_it(gpu, matrices, format, group_size):
    values = gpu.array(np.ones((64, 192), DTYPES["bf16"]))
    warm_the_miss(lambda: jitgemm.pack(values, format, group_size=group_size)).unpack()


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_the_command_of_a_miss_in_unpacking_covers_it(gpu, matrices, dtype):
    weight = jitgemm.pack(gpu.array(integers(64, 192)), "int4", group_size=32)
    warm_the_miss(lambda: unpacked(weight.storage, weight.packing, dtype, 0))
