"""Packed weights on the fake driver. A packed matrix's first word is the number of its values in a list."""

import ctypes
import functools
import struct
import types

import numpy as np

from jitgemm.gpu import driver
from jitgemm.jit import modules
from jitgemm.jit.program import Program
from jitgemm.spec.packing import Blocks, stored_group
from tests.unit import fake_driver
from tests.unit.fake_kernel import DTYPES, MAP, strided

# No 16-bit dtype holds a weight times this, so whether a kernel rounds it shows.
LOSS = 1 + 2**-12


def install(fake, patch=setattr):
    """Returns the list of all matrices that get packed, each [N, stored K] in fp32."""
    matrices, load, get_kernel = [], fake.cuLibraryLoadData, fake.cuLibraryGetKernel

    def named_kernel(library, name):
        found = get_kernel(library, name)
        fake._kernels[-1].name = name.decode()
        return found

    fake.cuLibraryGetKernel, fake.cuCtxSynchronize = named_kernel, lambda: (fake_driver.OK,)
    fake.cuLibraryLoadData = lambda cubin, *rest: load(cubin if cubin.startswith(b"{") else b"{}", *rest)
    patch(Program, "launch", lambda program, *arguments, **_: _run_program(fake, matrices, program, *arguments))
    patch(fake_driver, "emulate", functools.partial(_run_kernel, matrices, fake_driver.emulate))
    return matrices


def words(address, length):
    return strided(address, (length,), (4,), "int32")


def pointer_of(array):
    return array.data_ptr() if hasattr(array, "data_ptr") else array.pointer


def _values(fake, array):
    return (array.detach().float().numpy() if hasattr(array, "detach") else fake.read(array)).astype(np.float32)


def _stacked(matrices, address, blocks, n, k):
    """Matrices that lie end to end are read as one."""
    matrix = matrices[words(address, 1)[0]]
    if len(matrix) >= n:
        return matrix
    rest = _stacked(matrices, address + blocks.matrix_bytes(len(matrix), k), blocks, n - len(matrix), k)
    return np.concatenate([matrix, rest])


def _run_program(fake, matrices, program, storage, *arguments):
    target = driver.device(0).target
    modules.module_of(program.build_for(target.arch), 0, functools.partial(program._missed, target))
    constants = program._constants
    blocks = Blocks(constants["packed"]["format"], constants["packed"]["group"])
    if "packs" not in constants:
        experts, n, stored_k, result, k, has_order = arguments
        size = blocks.matrix_bytes(n, stored_k)
        values = np.stack([matrices[words(pointer_of(storage) + i * size, 1)[0]] for i in range(experts)])
        if has_order:
            values = values[..., np.argsort(words(pointer_of(storage) + size, stored_k))[-k:]]
        dtype = constants["out_dtype"]
        strided(pointer_of(result), (values.size,), (DTYPES[dtype].itemsize,), dtype)[:] = values.ravel()
    elif constants["packs"] == "values":
        part, weight, _, order, _ = arguments
        experts, n, stored_k = struct.unpack_from("3I", part)
        values = _values(fake, weight).reshape(experts, n, -1)
        if blocks.format != "lossless":
            values = LOSS * (_gathered(values, words(order, stored_k)) if order else values)
        for index, matrix in enumerate(values):
            words(pointer_of(storage) + index * blocks.matrix_bytes(n, stored_k), 1)[0] = len(matrices)
            matrices.append(matrix)


def _gathered(values, order):
    return np.where(order < 0, 0, values[..., order].astype(np.float32))


def _run_kernel(matrices, emulate, kernel, maps, fields):
    if not kernel.b_format:
        return emulate(kernel, maps, fields)
    m, n, k = (getattr(kernel, x) or getattr(fields, f"dynamic_{x}") for x in "mnk")
    blocks = Blocks(kernel.b_format, stored_group(kernel.group_size))
    size = blocks.matrix_bytes(n, k)

    def operand(name, shape, axes):
        strides = [2 * getattr(fields, f"{name}_stride_{axis}") for axis in ("batch", *axes)]
        return strided(getattr(fields, name), shape, strides, kernel.dtype)

    if "gather" in kernel.name:
        order = words(fields.b + size, k)
        a = operand("a", (fields.group_count, m, order.max() + 1), "mk")
        operand("out", (fields.group_count, m, k), "mn")[...] = _gathered(a, order)
        return None
    count = fields.group_count if fields.b_stride_batch else 1
    plain = np.stack([_stacked(matrices, fields.b + i * size, blocks, n, k) for i in range(count)])
    plain = np.ascontiguousarray(plain, DTYPES[kernel.dtype])
    if "unpack" in kernel.name:
        operand("out", plain.shape, "mn")[...] = plain
        return None
    described = ctypes.create_string_buffer(MAP.pack(plain.ctypes.data, k, n, count, 2 * k, 2 * n * k))
    maps = maps and [*maps[:2], *[ctypes.addressof(described)] * 2, maps[-1]]
    of_b = {"b": plain.ctypes.data, "b_stride_k": 1, "b_stride_n": k, "b_stride_batch": n * k * (count > 1)}
    return emulate(kernel, maps, types.SimpleNamespace(**vars(fields) | of_b))
