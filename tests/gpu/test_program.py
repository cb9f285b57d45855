"""Users' own kernels."""

import pytest

import jitgemm
from examples.rmsnorm import rmsnorm
from tests.gpu.neighbours import delay

SOURCE = """
__global__ void where(long long* seen) {
  unsigned sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  seen[sm] = gridDim.x;
}

__global__ void add(float* y, const float* x, double by) { y[threadIdx.x] += x[0] * by; }

struct alignas(64) TensorMap { unsigned long long opaque[16]; };
__global__ void box(const __grid_constant__ TensorMap map, float* out, int row, int column) {
  __shared__ alignas(128) float tile[8 * 16];
  __shared__ unsigned long long full;
  const unsigned barrier = __cvta_generic_to_shared(&full), to = __cvta_generic_to_shared(tile);
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" :: "r"(barrier) : "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 512;" :: "r"(barrier) : "memory");
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, { %2, %3 }], [%4];" :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
  asm volatile("{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra W; }"
               :: "r"(barrier) : "memory");
  for (int i = 0; i < 8 * 16; ++i) out[i] = tile[i];
}
"""
WHERE, ADD, BOX = (jitgemm.Program(SOURCE, name) for name in ("where", "add", "box"))


@pytest.mark.parametrize(("rows", "columns"), [(1, 8), (0, 64), (1000, 7168), (333, 4104)])
def test_the_tutorials_rmsnorm_is_right_and_the_same_under_any_cap(torch, rows, columns):
    x, weight = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((rows, columns), columns))
    expected = torch.nn.functional.rms_norm(x.double(), (columns,), weight.double(), 1e-6).bfloat16()
    torch.testing.assert_close(result := rmsnorm(x, weight), expected)
    assert all(torch.equal(rmsnorm(x, weight, sm_count=cap), result) for cap in (2, 7))


@pytest.mark.parametrize(("sm_count", "cluster"), [(1, 1), (7, 2), (50, 4), (100, 1)])
def test_no_more_sms_are_used_than_allowed(torch, sm_count, cluster):
    seen = torch.zeros(256, device="cuda", dtype=torch.int64)
    WHERE.launch(seen, block=32, cluster=cluster, sm_count=sm_count)
    assert 0 < seen.count_nonzero() <= seen.max() == sm_count // cluster * cluster


def test_a_tensor_map_moves_a_box_with_zeros_beyond_the_edge(torch):
    x, out = torch.randn(20, 48, device="cuda")[:, :40], torch.empty(8, 16, device="cuda")
    BOX.launch(jitgemm.TensorMap(x, (8, 16), read_only=True), out, 15, 28, grid=1, block=1)
    assert (x._version, out._version) == (0, 1)
    assert torch.equal(out, torch.nn.functional.pad(x[15:, 28:], (0, 4, 0, 3)))


def test_a_first_launch_can_be_captured(torch, cache_dir):
    x, y, graph = torch.ones(1, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ADD.launch(y, x, 2, grid=1, block=4)
        ADD.launch(y, x, 0.5, grid=1, block=2)
    graph.replay(), graph.replay()
    assert (y.tolist(), y._version, x._version) == ([5, 5, 4, 4], 2, 0)


def test_an_array_outlives_its_launch_on_another_stream(torch):
    cupy = pytest.importorskip("cupy")
    side, y, x = torch.cuda.Stream(), torch.zeros(1, device="cuda"), cupy.full(1, 3, "f4")
    ADD.launch(y, x, 0, grid=1, block=1)
    torch.cuda.synchronize()
    delay(side, milliseconds=50)
    ADD.launch(y, x, 1, grid=1, block=1, stream=side)
    del x
    later = [cupy.full(1, 7, "f4") for _ in range(8)]
    torch.cuda.synchronize()
    assert (y.item(), float(later[0][0])) == (3, 7)


def test_cupy_and_jax_arrays_are_checked_too(torch, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cupy, jax = pytest.importorskip("cupy"), pytest.importorskip("jax")
    y, x = cupy.zeros(2, "f4"), jax.numpy.full(1, 3, "float32")
    ADD.launch(y, x, 2, grid=1, block=2)
    assert y.tolist() == [6, 6]
    with pytest.raises(jitgemm.ArgumentError, match="read-only"):
        ADD.launch(x, y, 2, grid=1, block=1)
    with pytest.raises(jitgemm.ArgumentTypeError, match="points to float32, but the array is float64"):
        ADD.launch(cupy.zeros(2), x, 2, grid=1, block=2)
