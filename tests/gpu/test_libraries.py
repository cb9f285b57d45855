"""Each array library, for real."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitgemm
from tests.gpu.exact import integers
from tests.unit import arrays
from tests.unit.test_exchange import DLPackOnly, interface_only

X, WEIGHT = arrays.integers(2, 12, 64), arrays.integers(40, 64)
EXPECTED = arrays.product(X, WEIGHT.T)


def test_numpy():
    assert_array_equal(jitgemm.linear(X, WEIGHT), EXPECTED)
    assert_array_equal(jitgemm.gemm(X[0, :, :7], WEIGHT[:5, :7].T), arrays.product(X[0, :, :7], WEIGHT[:5, :7].T))


def test_cupy():
    cupy = pytest.importorskip("cupy")
    x, weight = cupy.asarray(X), cupy.asarray(WEIGHT)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Stream.null.synchronize()
        result = jitgemm.linear(x, weight)
        assert isinstance(result, cupy.ndarray)
        assert_array_equal(result.get(), EXPECTED)
    assert_array_equal(jitgemm.linear(x, weight, stream=stream, out_dtype=cupy.float32).get(stream=stream), EXPECTED)
    shared = jitgemm.linear(interface_only(x), interface_only(weight))
    assert_array_equal(cupy.asarray(shared).get(), EXPECTED)
    assert_array_equal(cupy.from_dlpack(shared).get(), EXPECTED)


def test_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    x, weight = (jax.numpy.asarray(array, jax.numpy.bfloat16) for array in (X, WEIGHT))
    result = jitgemm.linear(x, weight)
    assert isinstance(result, jax.Array)
    assert_array_equal(np.asarray(result, np.float32), EXPECTED)
    with pytest.raises(jitgemm.ArgumentTypeError, match="immutable"):
        jitgemm.linear(x, weight, out=result)
    with pytest.raises(jitgemm.ArgumentTypeError, match="tracer"):
        jax.jit(jitgemm.linear)(x, weight)


def test_dlpack_in_and_out(torch):
    x, weight = integers(12, 64), integers(40, 64)
    result = jitgemm.linear(DLPackOnly(x), DLPackOnly(weight))
    assert isinstance(result, jitgemm.Array)
    tensor = torch.from_dlpack(result)
    del result
    assert torch.equal(tensor, x @ weight.T)
    assert torch.equal(jitgemm.linear(x, DLPackOnly(weight)), tensor)


def test_torch_leading_dimensions_that_need_a_copy(torch):
    x, weight = integers(3, 4, 5, 64).permute(2, 1, 0, 3), integers(40, 64)
    assert torch.equal(jitgemm.linear(x, weight), x @ weight.T)
    assert jitgemm.linear(x[:0], weight).shape == (0, 4, 3, 40)
    with pytest.raises(jitgemm.UnsupportedError, match="make them contiguous"):
        jitgemm.linear(x, weight, sm_count=8)


def test_what_torch_tensors_hide_is_refused(torch):
    x, weight = integers(12, 64), torch.nn.Parameter(integers(40, 64))
    with torch.no_grad():
        jitgemm.linear(x, weight)
    with pytest.raises(jitgemm.ArgumentError, match="weight requires grad"):
        jitgemm.linear(x, weight)
    with pytest.raises(jitgemm.ArgumentError, match="weight is on the CPU"):
        jitgemm.linear(x, weight.cpu())
    with pytest.raises(jitgemm.ArgumentTypeError, match="dense tensor"):
        jitgemm.linear(x.to_sparse(), weight)
    weight = weight.detach()
    with pytest.raises(jitgemm.ArgumentTypeError, match="lazily negated"):
        jitgemm.linear(x, weight, torch.ones(40, device="cuda", dtype=torch.complex64).conj().imag)
    with pytest.raises(jitgemm.ArgumentTypeError, match="lazily negated"):
        jitgemm.linear(x, weight, c=torch.ones(40, 12, device="cuda", dtype=torch.complex64).conj().imag.T)


def test_a_warm_call_is_not_mistaken_for_one_that_only_has_as_many_elements(torch):
    plan = jitgemm.plan(jitgemm.Problem(64, 64, 64, out_dtype="fp32"))
    buffer, weight = integers(2 * 64 * 64), integers(64, 64)
    x = buffer[:4096].view(64, 64)
    others = [x.T, buffer[1:4097].view(64, 64), buffer.view(64, 128)[:, :64], x.view(2, 32, 64), weight]
    for each in (array for other in others for array in (x, x, other)):
        assert torch.equal(jitgemm.linear(each, weight, out_dtype="fp32"), each.float() @ weight.float().T)
    assert torch.equal(jitgemm.linear(x.half(), weight.half(), out_dtype="fp32"), x.float() @ weight.float().T)
    out = torch.empty(64, 64, device="cuda")
    for bad, message in (
        (x.cpu(), "on the CPU"),
        (x.clone().requires_grad_(), "requires grad"),
        (x._neg_view(), "negated"),
    ):
        for call in (lambda a: jitgemm.gemm(a, weight.T, out=out), lambda a: plan(a, weight.T, out)):
            call(x)
            with pytest.raises(jitgemm.Error, match=message):
                call(bad)


def test_autograd_notices_that_out_was_overwritten(torch):
    x, saved, parameter = integers(16, 16), integers(16, 16), torch.nn.Parameter(integers(16, 16))
    loss = (parameter * saved).sum()
    jitgemm.gemm(x, x, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(jitgemm.gemm(x, x, out=jitgemm.gemm(saved, x)), saved)


def test_a_plan_takes_tensors_and_raw_pointers(torch):
    plan = jitgemm.plan(jitgemm.Problem(12, 40, 64))
    for raw in (False, True, True):
        x, weight, out = integers(12, 64), integers(40, 64), integers(12, 40)
        with ThreadPoolExecutor(1) as new_thread:
            new_thread.submit(plan, *(array.data_ptr() if raw else array for array in (x, weight.T, out))).result()
        assert torch.equal(out, x @ weight.T)


def test_the_demo_launches_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('torch is not installed')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-m", "jitgemm", "demo", "--json"]
    report = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))
    assert (report["launched"], report["correct"]) == (True, True)
    assert [step["source"] for step in report["steps"]] == ["compiled", "disk", "memory"]


def test_what_another_librarys_array_hides(torch):
    cupy = pytest.importorskip("cupy")
    x, weight = torch.from_numpy(X).cuda(), cupy.asarray(WEIGHT)
    for flipped in (cupy.flip(weight, 1), DLPackOnly(cupy.flip(weight, 1))):
        assert_array_equal(jitgemm.linear(x, flipped).cpu(), arrays.product(X, WEIGHT[:, ::-1].T))
    with pytest.raises(jitgemm.ArgumentTypeError, match="lazily negated"):
        jitgemm.linear(weight, x[0]._neg_view())
    saved = torch.ones(40, 40, device="cuda", dtype=torch.half)
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    jitgemm.linear(weight, weight, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_torch_layers_own_filters(torch):
    layer, x = (
        torch.nn.Conv2d(3, 16, 3, bias=False).cuda().half().requires_grad_(False),
        integers(2, 9, 9, 3, dtype="fp16"),
    )
    layer.weight.copy_(integers(16, 3, 3, 3))
    with pytest.raises(jitgemm.ArgumentError, match="fits both"):
        jitgemm.conv2d(x, layer.weight)
    expected = layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    assert torch.equal(jitgemm.conv2d(x, layer.weight, weight_layout="kcrs", constant_b=True), expected)
    assert torch.equal(jitgemm.conv2d(x, layer.to(memory_format=torch.channels_last).weight), expected)
