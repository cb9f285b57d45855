"""Tensor maps: encoding them, and moving them to new addresses without the driver's help."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

import jitgemm
from jitgemm import Config
from tests.unit import fake_driver
from tests.unit.arrays import integers, product
from tests.unit.fake_driver import OK

# Both operands then need an edge map as well as a whole one.
OPTIONS = {"config": Config(tile=(64, 64, 64), cluster=(1, 1), split_k=1, swap_ab=False)}


def right_at_new_addresses(gpu):
    hosts = [(integers(72, 16) + turn, integers(80, 16).T) for turn in range(3)]
    results = [jitgemm.gemm(gpu.array(a), gpu.array(b), **OPTIONS) for a, b in hosts]
    for (a, b), result in zip(hosts, results, strict=True):
        assert_array_equal(gpu.read(result), product(a, b))


@pytest.fixture
def encodings(gpu, monkeypatch):
    seen, encode = [], gpu.cuTensorMapEncodeTiled
    monkeypatch.setattr(gpu, "cuTensorMapEncodeTiled", lambda *arguments: seen.append(1) or encode(*arguments))
    return seen


def test_maps_are_encoded_once_and_then_moved(gpu, encodings):
    right_at_new_addresses(gpu)
    assert len(encodings) == 5


def test_a_driver_that_moves_maps_another_way_encodes_every_one(gpu, encodings, monkeypatch):
    def replace(tensor_map, address):
        ctypes.c_uint64.from_address(tensor_map.getPtr()).value = address
        ctypes.c_uint8.from_address(tensor_map.getPtr() + 100).value = 1
        return (OK,)

    monkeypatch.setattr(gpu, "cuTensorMapReplaceAddress", replace)
    right_at_new_addresses(gpu)
    assert len(encodings) == 15


def test_with_one_gpu_a_thread_that_has_no_context_borrows_one(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "cuDeviceGetCount", lambda: (OK, 1))
    right_at_new_addresses(gpu)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(right_at_new_addresses, gpu).result()
        assert pool.submit(lambda: gpu.contexts).result() == []


@pytest.mark.parametrize(
    ("capability", "version", "rows", "cleared"),
    [((10, 0), 13010, 255, True), ((10, 0), 13010, 256, False), ((10, 0), 13020, 8, False), ((9, 0), 13000, 8, False)],
)
def test_an_old_drivers_faulty_bit_is_cleared_in_maps_of_small_tensors(
    gpu, monkeypatch, capability, version, rows, cleared
):
    def encode_with_the_bit(*arguments, encode=gpu.cuTensorMapEncodeTiled):
        status, encoded = encode(*arguments)
        ctypes.c_uint64.from_address(encoded.getPtr() + 8).value |= 1 << 21
        return status, encoded

    def read_maps(kernel, maps, fields):
        second_words.update(struct.unpack("2Q", ctypes.string_at(address, 16)) for address in maps)

    gpu.capability, gpu.version, second_words = capability, version, {}
    monkeypatch.setenv("JITGEMM_TCGEN05", "1")
    monkeypatch.setattr(gpu, "cuTensorMapEncodeTiled", encode_with_the_bit)
    monkeypatch.setattr(fake_driver, "emulate", read_maps)
    jitgemm.linear(a := gpu.array(integers(rows, 256)), gpu.array(integers(64, 256)))
    assert second_words[a.pointer] == 256 | (not cleared) << 21
