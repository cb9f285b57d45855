"""Arrays that come and go by DLPack and the CUDA array interface."""

import ctypes
import gc
import types
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitgemm
from tests.unit.arrays import integers, product


class DLPackOnly:
    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream)


def posing_as_gpu_memory(host):
    """With the capsules of the host array's own library."""
    return types.SimpleNamespace(
        __dlpack_device__=lambda: (2, 0), __dlpack__=lambda stream, **options: host.__dlpack__(**options)
    )


def interface_only(array, **changes):
    return types.SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, array=array)


@pytest.mark.parametrize(("wrap", "dtype"), [(DLPackOnly, "bf16"), (DLPackOnly, "fp16"), (interface_only, "fp16")])
def test_any_producer_works(gpu, wrap, dtype):
    a, b = integers(4, 16, dtype=dtype)[:, 8:], integers(16, 8, dtype=dtype).T
    result = jitgemm.gemm(wrap(gpu.array(a, 1)), wrap(gpu.array(b, 1)), out_dtype="fp32")
    assert (type(result), result.device) == (jitgemm.Array, 1)
    assert_array_equal(gpu.read(result), product(a, b))


def test_producers_are_ordered_before_the_launch(gpu):
    a, b = DLPackOnly(gpu.array(integers(4, 8))), interface_only(gpu.array(integers(8, 8)), stream=11)
    jitgemm.gemm(a, b, stream=12)
    jitgemm.gemm(a, b)
    assert a.streams == [12, 1]
    assert gpu.waits == [(12, 11), (1, 11)]
    assert gpu.synchronized == [1]  # only the call whose caller does not know its stream


def test_consumers_of_a_result_are_ordered_after_it(gpu):
    result = jitgemm.gemm(gpu.array(integers(4, 8)), gpu.array(integers(8, 8)), stream=12)
    assert result.__cuda_array_interface__["stream"] == 12
    result.__dlpack__(stream=13)
    jitgemm.gemm(gpu.array(integers(4, 8)), gpu.array(integers(8, 8)), out=result, stream=14)
    result.__dlpack__(stream=13)
    assert gpu.waits == [(13, 12), (14, 12), (13, 14)]


def test_a_capsule_keeps_the_array_alive_until_it_is_dropped(gpu):
    array = gpu.array(integers(4, 8))
    capsule, alive = array.__dlpack__(), weakref.ref(array)
    del array
    gc.collect()
    assert alive()
    del capsule
    gc.collect()
    assert not alive()


def test_numpys_own_versioned_capsules_are_read(gpu):
    a, b = np.broadcast_to(integers(4, 6, dtype="fp32")[:, 1:4], (2, 4, 3)), integers(3, 3, dtype="fp32")
    assert_array_equal(gpu.read(jitgemm.gemm(posing_as_gpu_memory(a), gpu.array(b))), product(a, b))
    with pytest.raises(jitgemm.ArgumentError, match="out is read-only"):
        jitgemm.gemm(gpu.array(a.copy()), gpu.array(b), out=posing_as_gpu_memory(a))


def test_what_cannot_be_used_is_refused(gpu):
    a, b, out = (gpu.array(integers(8, 8, seed=seed)) for seed in range(3))
    with pytest.raises(jitgemm.ArgumentError, match="out is read-only"):
        jitgemm.gemm(a, b, out=interface_only(out, data=(out.pointer, True)))
    with pytest.raises(jitgemm.ArgumentError, match="b is on no GPU"):
        jitgemm.gemm(a, interface_only(b, data=(16, False)))
    with pytest.raises(jitgemm.ArgumentError, match="b is masked"):
        jitgemm.gemm(a, interface_only(b, mask=a))
    with pytest.raises(jitgemm.ArgumentTypeError, match="the dtype of b is >f2"):
        jitgemm.gemm(a, interface_only(b, typestr=">f2"))


def test_a_negative_stride_that_was_divided_as_unsigned_is_read_as_negative(gpu):
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    class LikeCuPy(DLPackOnly):
        def __dlpack__(self, stream=None):
            capsule = super().__dlpack__(stream)
            tensor = open_capsule(capsule, b"dltensor")
            strides = ctypes.c_void_p.from_address(tensor + 32).value  # after data, device, ndim, dtype and shape
            ctypes.c_int64.from_address(strides + 8).value = 2**62 - 1
            return capsule

    x, weight = integers(4, 8, dtype="fp32"), integers(6, 8, dtype="fp32")[:, ::-1]
    assert_array_equal(gpu.read(jitgemm.linear(gpu.array(x), LikeCuPy(gpu.array(weight)))), product(x, weight.T))


def test_a_producer_is_not_asked_to_make_a_capture_wait(gpu):
    a, out = DLPackOnly(gpu.array(integers(8, 8))), gpu.array(integers(8, 8, seed=1))
    gpu.capturing.add(12)
    jitgemm.gemm(a, a, out=out, stream=12)
    assert a.streams == [-1, -1]
