"""GEMMs on packed weights. Multiplying the identity gives each weight back, so those checks are exact."""

import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.gpu import driver
from jitgemm.planning.resolve import kernels_for, resolve
from jitgemm.spec.options import Options
from jitgemm.spec.packing import PACKED_FORMATS
from tests.gpu.exact import dtype_of, embedded, integers
from tests.gpu.test_portable import pose_as

FAMILIES = [pytest.param("wgmma", marks=pytest.mark.hopper), "mma"]


def awkward(torch, *shape):
    """Rows of very different sizes, some with weights far below the rest, so that every way to decode is taken."""
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randn(shape, generator=generator) * torch.logspace(-7, 2.5, shape[-2])[:, None]
    values[..., :24, ::5] *= 2.0**-25
    values[torch.rand(shape, generator=generator) < 1e-3] *= 2.0**-20
    return values.to("cuda", torch.bfloat16)


def exactly(torch, format, *shape):
    """A packed weight of small integers, whose sums are exact in any order, and its values."""
    weight = integers(*shape) * 2
    weight[..., ::16] = {"int4": 11, "int8": 251, "e4m3": 448, "nvfp4": 10.5}.get(format, 6)
    weight[..., 1::16] = -4
    if shape[-1] % 16 == 1:  # a group may then be this one weight, whose range its codes must divide
        weight[..., -1] = 0
    if format == "nvfp4":
        weight = weight.sign() * 10.5
    packed = jitgemm.pack(weight, format)
    return packed, packed.unpack().double()


def assert_gives_weights_back(torch, packed, dtype, **options):
    result = jitgemm.linear(torch.eye(packed.shape[1], device="cuda", dtype=dtype), packed, **options)
    assert torch.equal(result.T, packed.unpack().to(dtype)), options


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("format", PACKED_FORMATS)
def test_every_kernel_of_the_set_gives_every_weight_back(torch, format, dtype, family):
    packed, config = jitgemm.pack(awkward(torch, 1000, 1352), format), Config(kernel=family)
    problem = Problem(1352, *packed.shape, dtype, b_format=format)
    kernels = kernels_for(problem, driver.device(0).target, Options(config=config)).kernels
    assert len(kernels) > 3
    for kernel in kernels:
        assert_gives_weights_back(torch, packed, dtype_of(dtype), config=kernel.config)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("format", PACKED_FORMATS)
def test_unpacking_first_gives_every_weight_back(torch, format, dtype):
    packed, config = jitgemm.pack(awkward(torch, 203, 333), format), Config(kernel="simt")
    first, *_ = resolve(Problem(333, 203, 333, dtype, b_format=format), driver.device(0).target, Options(config=config))
    assert first.kernel.copies == "b"
    assert_gives_weights_back(torch, packed, dtype_of(dtype), config=config)


@pytest.mark.parametrize("format", PACKED_FORMATS)
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89"])
def test_kernels_for_older_gpus_give_every_weight_back(torch, cache_dir, monkeypatch, arch, format):
    packed = jitgemm.pack(awkward(torch, 203, 424), format)
    values = packed.unpack()
    pose_as(arch, monkeypatch)
    for dtype in (torch.bfloat16, torch.float16):
        identity = torch.eye(424, device="cuda", dtype=dtype)
        for m in (13, 424):
            assert torch.equal(jitgemm.linear(identity[-m:], packed).T, values[:, -m:].to(dtype))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", ["int4", "int8", "e4m3"])
@pytest.mark.parametrize("group_size", [16, 32, 64, -1])
def test_groups_of_any_size(torch, format, group_size, family):
    packed = jitgemm.pack(awkward(torch, 72, 328), format, group_size=group_size)
    assert_gives_weights_back(torch, packed, torch.bfloat16, config=Config(kernel=family))


@pytest.mark.parametrize("format", PACKED_FORMATS)
def test_any_sizes_and_caps(torch, format):
    for n, k in ((1, 1), (7, 64), (33, 129), (130, 200), (2104, 1088), (40, 0), (0, 40)):
        packed, values = exactly(torch, format, n, k)
        for m, cap in ((1, None), (13, 1), (77, None), (300, 5), (0, None)):
            x, _ = embedded(integers(1, m, k))
            out, buffer = embedded(torch.zeros(1, m, n, device="cuda"), fill=7)
            jitgemm.linear(x[0], packed, out=out[0], sm_count=cap, dynamic="mnk")
            assert torch.equal(out[0].double(), x[0].double() @ values.T), (m, n, k)
            assert (out.fill_(7), buffer)[1].eq(7).all()


@pytest.mark.parametrize("format", ["lossless", "int4"])
@pytest.mark.parametrize(("layout", "shift"), [("row", 1), ("col", 0)])
def test_any_layout_of_the_activations(torch, format, layout, shift):
    packed, values = exactly(torch, format, 200, 456)
    x, _ = embedded(integers(3, 70, 456), layout, shift=shift)
    assert torch.equal(jitgemm.gemm(x, packed, out_dtype="fp32").double(), x.double() @ values.T)


def test_a_batch_unpacks_its_one_weight_once(torch):
    packed, values = exactly(torch, "int4", 1002, 512)
    x, options = integers(64, 8, 512)[:, :4], {"config": Config(kernel="simt"), "out_dtype": "fp32"}
    out = jitgemm.linear(x, packed, **options)
    assert torch.equal(out.double(), x.double() @ values.T)
    torch.cuda.reset_peak_memory_stats()
    jitgemm.linear(x, packed, out=out, **options)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 32 * 1002 * 512 * 2


def test_many_rows_unpack_into_the_workspace(torch):
    packed, values = exactly(torch, "lossless", 2048, 2000)
    plan, x = jitgemm.plan(Problem(32768, 2048, 2000, b_format="lossless")), integers(32768, 2000)
    assert plan.workspace_bytes >= 2 * 2048 * 2000
    expected, graph = (x.float() @ values.float().T).bfloat16(), torch.cuda.CUDAGraph()
    workspace = torch.empty(plan.workspace_bytes, device="cuda", dtype=torch.int8)
    out = plan(x, packed, torch.empty_like(expected), workspace=workspace)
    assert torch.equal(out, expected)
    with torch.cuda.graph(graph):
        plan(x, packed, out.zero_())
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", ["int4", "nvfp4", "lossless"])
@pytest.mark.parametrize(("m", "n"), [(5, 448), (200, 448), (5, 400), (200, 432), (40, 32), (5, 202)])
def test_a_gated_epilogue_with_every_term(torch, format, family, m, n):
    packed, values = exactly(torch, format, n, 640)
    x, c, bias = integers(m, 640), integers(m, n), integers(n)
    config = Config(kernel=family) if n % 16 == 0 else None
    terms = {"c": c, "alpha": 2**-7, "beta": 2.0, "activation": "swiglu", "out_dtype": "fp32", "config": config}
    gate, up = (2**-7 * x.double() @ values.T + 2 * c + bias).chunk(2, 1)
    expected = torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(jitgemm.linear(x, packed, bias, **terms).double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", ["int4", "nvfp4", "lossless"])
def test_experts(torch, format, family):
    packed, values = exactly(torch, format, 5, 168, 704)
    sizes, options = [3, 0, 150, 17, 1], {"out_dtype": "fp32", "config": Config(kernel=family)}
    x, counts = integers(180, 704), torch.tensor(sizes, device="cuda", dtype=torch.int32)
    expected = torch.cat([rows.double() @ each.T for rows, each in zip(x[:171].split(sizes), values, strict=True)])
    result = jitgemm.grouped_gemm(x, packed, offsets=counts.cumsum(0).int(), **options)
    assert torch.equal(result[:171].double(), expected)
    assert not result[171:].any()

    x = integers(5, 160, 704)
    expected = x.double() @ values.mT
    assert torch.equal(jitgemm.gemm(x, packed, **options).double(), expected)
    owned = torch.arange(160, device="cuda") < counts[:, None]
    assert torch.equal(jitgemm.grouped_gemm(x, packed, counts=counts, **options).double(), expected * owned[..., None])


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_a_row_does_not_depend_on_its_batch(torch, format):
    packed = jitgemm.pack(torch.randn(512, 2048, device="cuda"), format)
    x = torch.randn(8200, 2048, device="cuda").bfloat16()
    options = {"batch_invariant": True, "out_dtype": "fp32"}
    whole = jitgemm.linear(x, packed, **options)
    for m, cap in ((1, None), (16, 3), (100, None)):
        assert torch.equal(jitgemm.linear(x[-m:], packed, sm_count=cap, **options), whole[-m:])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_call_of_a_chain_sees_the_last_one_s_result(torch, family):
    order = torch.randperm(4096, device="cuda")
    packed = jitgemm.pack(torch.eye(4096, device="cuda", dtype=torch.bfloat16)[order], "mxfp4")
    expected = torch.randn(16, 4096, device="cuda").bfloat16()
    x, y, graph, config = expected.clone(), expected.clone(), torch.cuda.CUDAGraph(), Config(kernel=family)
    jitgemm.linear(x, packed, out=y, config=config)
    with torch.cuda.graph(graph):
        for _ in range(100):
            x, y = jitgemm.linear(x, packed, out=y, config=config), x
    graph.replay()
    for _ in range(100):
        expected = expected[:, order]
    assert torch.equal(x, expected)


def test_a_packed_weight_is_refused_where_it_has_no_meaning(torch):
    packed, x = jitgemm.pack(integers(64, 64), "int4"), integers(64, 64)
    for call, words in (
        (lambda: jitgemm.linear(packed, x), "x cannot be a PackedWeight"),
        (lambda: jitgemm.linear(x.float(), packed), "activations in bf16 or fp16, not fp32"),
        (lambda: jitgemm.linear(x[:, :32], packed), "has K = 64"),
        (lambda: jitgemm.conv2d(x.view(1, 8, 8, 64), packed), "plain filters"),
        (lambda: jitgemm.plan(Problem(64, 64, 64))(x, packed, x.clone()), "this plan's b is plain"),
        (lambda: jitgemm.plan(Problem(64, 64, 64, b_format="int8"))(x, packed, x.clone()), "'int8'.*'int4'"),
        (lambda: jitgemm.plan(Problem(64, 64, 64, b_format="int4"))(x, x, x.clone()), "the call's is plain"),
    ):
        with pytest.raises(jitgemm.Error, match=words):
            call()
