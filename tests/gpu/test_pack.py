"""`pack`, `unpack` and `update`, against each format's definition."""

import pickle

import numpy as np
import pytest

import jitgemm
from jitgemm.spec.packing import PACKED_FORMATS

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def weights(torch, *shape, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (values * torch.logspace(-3, 0, shape[-2])[:, None]).to("cuda", torch.bfloat16)


def by_group(torch, weight, size, reduce):
    """Each weight's group's value. The last group may be short."""
    groups = weight.float().split(size if size > 0 else weight.shape[-1], -1)
    return torch.cat([reduce(group, -1, keepdim=True).expand_as(group) for group in groups], -1)


def bits(torch, tensor):
    return tensor.view(torch.int16).int() << 16


@pytest.mark.parametrize(("format", "top"), [("int4", 15), ("int8", 255)])
@pytest.mark.parametrize("group_size", [None, 32, 48, 256, -1])
def test_integers_are_within_half_a_step(torch, format, top, group_size):
    weight = weights(torch, 2, 43, 600)
    high, low = (by_group(torch, weight, group_size or 128, reduce) for reduce in (torch.amax, torch.amin))
    error = (jitgemm.pack(weight, format, group_size=group_size).unpack() - weight.float()).abs()
    steps = error / ((high.clamp(min=0) - low.clamp(max=0)) / top)
    assert 0.49 < steps.max() < 0.505


@pytest.mark.parametrize("group_size", [-1, 128])
def test_e4m3_rounds_as_torch_does(torch, group_size):
    weight = weights(torch, 43, 600)
    largest = by_group(torch, weight.abs(), group_size, torch.amax)
    scale = largest / torch.full_like(largest, 448)
    expected = (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    assert torch.equal(jitgemm.pack(weight, "e4m3", group_size=group_size).unpack(), expected)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_fp4_takes_the_nearest_code(torch, format):
    weight = weights(torch, 2, 43, 600)
    least = by_group(torch, weight.abs(), PACKED_FORMATS[format].group_size, torch.amax).double() / 6
    scale = 2.0 ** (least * (1 - 1e-9)).log2().ceil()
    if format == "nvfp4":
        of_tensor = least.amax((1, 2), keepdim=True) / 448
        scale = (least / of_tensor).float().clamp(max=448).to(torch.float8_e4m3fn).double() * of_tensor
    grid = torch.tensor(E2M1, device="cuda") * scale[..., None]
    nearest = (grid - weight.double().abs()[..., None]).abs().amin(-1)
    error = (jitgemm.pack(weight, format).unpack().double() - weight.double()).abs()
    is_nearest = (error - nearest).abs() <= 1e-5 * scale
    assert is_nearest.double().mean() > 0.995 if format == "nvfp4" else is_nearest.all()  # a scale may be a tie


@pytest.mark.parametrize("format", [name for name in PACKED_FORMATS if name != "lossless"])
def test_zeros_stay_zeros_and_a_weight_that_is_not_finite_stays_so(torch, format):
    weight = weights(torch, 8, 256)
    weight[0], weight[1, 3], weight[2, 200] = 0, float("nan"), float("inf")
    values = jitgemm.pack(weight, format).unpack()
    assert not values[0].any()
    assert values.isfinite().all(1).tolist() == [True, False, False, *[True] * 5]


@pytest.mark.parametrize("k", [1, 64, 65, 192, 512])
def test_lossless_keeps_every_bit_pattern(torch, k):
    patterns = torch.arange(-(2**15), 2**15, device="cuda", dtype=torch.int16).view(torch.bfloat16)
    for order in (patterns, patterns[torch.randperm(2**16, generator=torch.Generator().manual_seed(k))]):
        weight = order.repeat(2)[: -(-(2**16) // k) * k].view(-1, k)
        assert torch.equal(jitgemm.pack(weight, "lossless").unpack().view(torch.int32), bits(torch, weight))


def test_lossless_takes_three_quarters_and_at_worst_all_of_the_bytes(torch):
    weight = weights(torch, 1536, 576)
    packed = jitgemm.pack(weight, "lossless")
    assert torch.equal(packed.unpack().view(torch.int32), bits(torch, weight))
    assert packed.nbytes < 0.77 * weight.nbytes
    noise = torch.randint(-(2**15), 2**15, weight.shape, device="cuda", dtype=torch.int16).view(torch.bfloat16)
    packed.update(noise)
    assert torch.equal(packed.unpack().view(torch.int32), bits(torch, noise))
    assert weight.nbytes < packed.nbytes < 1.05 * weight.nbytes


@pytest.mark.parametrize("format", PACKED_FORMATS)
def test_a_graph_sees_an_update(torch, format):
    first, second = weights(torch, 96, 320), weights(torch, 96, 320, seed=1)
    second[:, ::7] *= 2.0**-30  # which makes a lossless weight overflow, where the first did not
    packed, x = jitgemm.pack(first, format), torch.eye(320, device="cuda", dtype=torch.bfloat16)
    out, graph = jitgemm.linear(x, packed), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        jitgemm.linear(x, packed, out=out)
    packed.update(second)
    graph.replay()
    assert torch.equal(out.T, jitgemm.pack(second, format).unpack().bfloat16())


def test_any_library_and_any_strides_give_the_same_weight(torch):
    cupy = pytest.importorskip("cupy")
    weight = weights(torch, 40, 200).half()
    expected = jitgemm.pack(weight, "int4").unpack().cpu().numpy()
    for other in (weight.T.contiguous().T, weight.float(), weight.cpu(), torch.nn.Parameter(weight)):
        assert np.array_equal(jitgemm.pack(other, "int4").unpack().cpu().numpy(), expected)
    from_cupy, from_numpy = jitgemm.pack(cupy.asarray(weight), "int4"), jitgemm.pack(weight.cpu().numpy(), "int4")
    assert np.array_equal(from_cupy.unpack().get(), expected)
    assert np.array_equal(from_numpy.unpack(), expected)
    for packed in (from_cupy, from_numpy):
        for x in (np.eye(200, dtype=np.float16), cupy.eye(200, dtype="float16"), torch.eye(200).half().cuda()):
            result = torch.as_tensor(jitgemm.linear(x, packed)).cpu().numpy()
            assert np.array_equal(result.T, expected.astype(np.float16))


def test_a_refused_update_loses_nothing(torch):
    weight = weights(torch, 40, 200)
    packed = jitgemm.pack(weight, "lossless")
    with pytest.raises(jitgemm.ArgumentError, match=r"is \[40, 200\].*is \[40, 100\]"):
        packed.update(weight[:, :100])
    with pytest.raises(jitgemm.ArgumentTypeError, match="lossless is packed from bf16, but weight is fp32"):
        packed.update(weight.float())
    with pytest.raises(jitgemm.ArgumentTypeError, match="cannot be pickled"):
        pickle.dumps(packed)
    assert torch.equal(packed.unpack(), weight.float())


def test_a_weight_from_numpy_can_be_captured_on_a_blocking_stream(torch):
    cupy = pytest.importorskip("cupy")
    packed, x = jitgemm.pack(weights(torch, 40, 200).half().cpu().numpy(), "int4"), cupy.eye(200, dtype="float16")
    with cupy.cuda.Stream() as stream:
        out = jitgemm.linear(x, packed)
        out.fill(0)
        stream.begin_capture()
        jitgemm.linear(x, packed, out=out)
        stream.end_capture().launch(stream)
        assert np.array_equal(out.get().T, packed.unpack().astype(np.float16))
