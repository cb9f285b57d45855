"""`read_layers`, by reading its fields as the packing kernel does, and what `from_checkpoint` refuses."""

import ctypes
import enum
import struct
import types

import ml_dtypes
import numpy as np
import pytest

import jitgemm
from jitgemm import ArgumentError, ArgumentTypeError, UnsupportedError
from jitgemm.packing.act_order import sorted_columns
from jitgemm.packing.checkpoints import read_layers
from jitgemm.packing.fields import TYPES, Tensor
from jitgemm.spec.packing import PACKED_FORMATS
from tests import checkpoints
from tests.checkpoints import BF16, CASES, E2M1, E4M3, awq, compressed_fp8, compressed_integers, gpt_oss, gptq, nvfp4

E8M0 = ml_dtypes.float8_e8m0fnu
STORED = {"int32": "u4", "bf16": BF16, "fp16": "f2", "fp32": "f4", "e4m3": E4M3, "e8m0": E8M0}


def read(field, expert, row, column, bits=None):
    """Codes of `bits`, or else scales, from the fake GPU's memory and the struct's bytes."""
    array, layout = field.arguments
    *strides, rows, columns, type, packed_axis, is_interleaved, is_reciprocal, addend, skipped = struct.unpack(
        "4q8I", layout
    )
    if array is None:
        return addend
    along_k = column // columns + skipped
    offsets = expert * strides[0] + row // rows * strides[1] + along_k % 16 * strides[2] + along_k // 16 * strides[3]
    own = sum(index * stride for index, stride in zip(np.indices(array.shape), field.tensor.strides, strict=True))
    assert np.isin(offsets, own).all(), f"{field.tensor.name} is read outside its elements"
    dtype = np.dtype(STORED.get(list(TYPES)[type], "u1"))
    address = array.data_ptr() if hasattr(array, "data_ptr") else array.pointer
    memory = ctypes.string_at(address, int(offsets.max()) + dtype.itemsize)
    elements = np.frombuffer(memory, dtype)[offsets // dtype.itemsize]
    if not bits:
        return 1 / elements.astype("f4") if is_reciprocal else elements.astype("f4")
    place = (0, row % rows, column % columns)[packed_axis]
    place = place // 2 + place % 2 * 4 if is_interleaved else place
    return elements.view(f"u{dtype.itemsize}").astype("i8") + addend >> place * bits & (1 << bits) - 1


def values_of(part):
    part, bits = part.on_gpu(), PACKED_FORMATS[part.format].bits
    expert, row, column = np.indices((1, *part.shape)[-3:])
    group = column
    if part.group_of_column is not None:
        size, order, groups = sorted_columns(part.format, part.group_of_column)
        (stored,) = np.nonzero(order >= 0)
        group = np.full(part.shape[-1], -1)
        group[order[stored]] = groups[stored // size]
    codes, scales = read(part.codes, expert, row, column, bits), read(part.scales, expert, row, group)
    if part.format.startswith("int"):
        values = (codes - read(part.zeros, expert, row, group, bits)).astype("f4") * scales
    else:
        values = (E2M1[codes] if bits == 4 else codes.astype("u1").view(E4M3).astype("f4")) * scales
    return (values * read(part.factors, expert, row, 0) if part.format == "nvfp4" else values).reshape(part.shape)


def check(case):
    parts = read_layers(case.tensors, case.config)
    assert {(part.format, part.group_of_column is not None) for part in parts} == {(case.format, case.has_act_order)}
    case.check(np.concatenate([values_of(part) for part in parts], -2))


@pytest.mark.parametrize("name", CASES)
def test_values(gpu, name):
    check(CASES[name]())


@pytest.mark.parametrize("name", ["gptq v1", "awq", "compressed int4 asymmetric", "gpt-oss", "modelopt experts"])
def test_torch_tensors_of_any_strides(cuda, name):
    def convert(array):
        return checkpoints.to_torch(np.stack([array.T, array.T], -1))[..., 0].permute(*reversed(range(array.ndim)))

    check(CASES[name]().converted(convert))


@pytest.mark.parametrize("name", ["gptq v1", "compressed int4 asymmetric", "gpt-oss", "modelopt"])
def test_numpy_arrays_of_any_strides(gpu, name):
    check(CASES[name]().converted(checkpoints.scattered))


def test_fp4_in_its_own_dtypes(cuda):
    import torch

    case = gpt_oss("").converted(checkpoints.to_torch)
    blocks, scales = case.tensors["blocks"], case.tensors["scales"]
    check(case.given(blocks=blocks.view(torch.float4_e2m1fn_x2), scales=scales.view(torch.float8_e8m0fnu)))
    check(case.given(blocks=blocks.numpy().view("i1"), scales=scales.numpy().view(E8M0)))


def test_arrays_that_are_on_the_gpu_already(gpu):
    case = awq().converted(np.ascontiguousarray).converted(gpu.array)
    assert read_layers(case.tensors, case.config)[0].on_gpu().source.array is case.tensors["qweight"]
    check(case)


def test_tensors_on_two_gpus(gpu):
    case = awq()
    case = case.given(scales=gpu.array(case.tensors["scales"], device=1))
    with pytest.raises(ArgumentError, match="scales is on GPU 1, but the weight is on GPU 0"):
        jitgemm.PackedWeight.from_checkpoint(case.tensors, case.config)


def test_a_misaligned_tensor(gpu):
    array = jitgemm.Array(gpu.array(memory := np.zeros(9, np.int32)).pointer + 2, (2, 4), "int32", owner=memory)
    with pytest.raises(ArgumentError, match="qweight must be multiples of its 4-byte"):
        Tensor.of("qweight", array).on_gpu()


def test_a_config_object_with_enums(gpu):
    case, method = awq(), enum.Enum("Method", {"AWQ": "awq"}).AWQ
    check(case._replace(config=types.SimpleNamespace(to_dict=lambda: case.config | {"quant_method": method})))


def test_optional_tensors(gpu):
    check(gptq(sym=True).given(qzeros=None, g_idx=np.zeros(0, np.int32), bias=np.zeros(3)))
    check(gptq().given(g_idx=None).set(desc_act=True, static_groups=True))
    check(compressed_integers().given(weight_shape=None, weight_zero_point=np.zeros((37, 2), np.int8)))


def changed(case, name, change):
    return case.given(**{name: change(case.tensors[name])})


def fusing(*cases):
    return cases[0]._replace(tensors=[case.tensors for case in cases])


def with_weights(case, **weights):
    group = case.config["config_groups"]["group_0"]
    return case.set(config_groups={"group_0": group | {"weights": group["weights"] | weights}})


ACT_ORDER, PACKED = gptq(desc_act=True), compressed_integers()

REFUSALS = [
    (gptq().set(quant_method="bitsandbytes"), UnsupportedError, "quant_method='bitsandbytes'"),
    (gptq()._replace(config={"hidden_size": 8}), ArgumentError, "has no quant_method"),
    (gptq()._replace(config="gptq"), ArgumentTypeError, "quantization_config must be a dict"),
    (gptq()._replace(tensors=[]), ArgumentTypeError, "tensors must map"),
    (gptq().set(bits=3), UnsupportedError, "bits=3"),
    (gptq().set(checkpoint_format="marlin"), UnsupportedError, "checkpoint_format='marlin'"),
    (gptq().set(is_marlin_format=True), UnsupportedError, "is_marlin_format"),
    (gptq().set(format="gptq_v2"), ArgumentError, "contradicts itself"),
    (gptq().set(group_size=24), ArgumentError, "group_size must be a multiple of 16"),
    (gptq().set(group_size=None), ArgumentError, "has no group_size"),
    (gptq().set(group_size=64), ArgumentError, "g_idx is not in groups of 64"),
    (gptq().set(meta=None), ArgumentError, "qzeros has a zero point of 0"),
    (gptq(bits=8).set(meta={"quantizer": "gptqmodel:0.8.1"}), ArgumentError, "qzeros has a zero point of 0"),
    (gptq().set(dynamic={".*down": {"sym": True}}), ArgumentError, "several schemes in dynamic"),
    (gptq(sym=True).set(dynamic={".*": {"bits": 2}}).given(qzeros=None), ArgumentError, "has no qzeros"),
    (gptq().given(qweight=[[1]]), ArgumentTypeError, "qweight must be a torch"),
    (changed(gptq(), "qweight", lambda words: words[:0]), ArgumentError, "qweight must be a matrix"),
    (changed(gptq(), "qweight", lambda words: words.astype(">i4")), ArgumentTypeError, "qweight must be int32"),
    (ACT_ORDER.given(g_idx=None), ArgumentError, "sets desc_act, but tensors has no g_idx"),
    (ACT_ORDER.set(desc_act=False), ArgumentError, "there is no act-order"),
    (changed(ACT_ORDER, "g_idx", lambda index: index + 1), ArgumentError, "g_idx runs from 1 to 2"),
    (changed(gptq(), "g_idx", lambda index: index - 1), ArgumentError, "g_idx runs from -1 to 0"),
    (changed(gptq(), "g_idx", lambda index: index * 1.0), ArgumentTypeError, "g_idx must hold integers"),
    (checkpoints.stacked(lambda seed: ACT_ORDER), UnsupportedError, "the experts' columns"),
    (awq().set(version="gemv"), UnsupportedError, "version='gemv'"),
    (awq().set(zero_point=False), UnsupportedError, "zero_point=False"),
    (awq(k=192), ArgumentError, "whole groups of 128"),
    (PACKED.set(format="marlin-24"), UnsupportedError, "format='marlin-24'"),
    (PACKED.set(config_groups={}), ArgumentError, "no config_groups"),
    (with_weights(PACKED, num_bits=2), UnsupportedError, "num_bits=2"),
    (with_weights(PACKED, strategy="token"), UnsupportedError, "strategy='token'"),
    (with_weights(PACKED, actorder="group"), ArgumentError, "has no weight_g_idx"),
    (PACKED.given(weight_shape=np.array([37, 512])), ArgumentError, r"weight_shape is \[37, 512\]"),
    (PACKED.given(weight_zero_point=np.ones((5, 2), np.int32)), ArgumentError, "weights are symmetric"),
    (compressed_integers(k=192), ArgumentError, "whole groups of 128"),
    (checkpoints.mixed(nvfp4(False), PACKED)._replace(tensors={}), ArgumentError, "(?s)none of.*group_0.*group_1"),
    (CASES["compressed mixed bits"]().given(weight_shape=None), ArgumentError, "has no weight_shape"),
    (with_weights(compressed_fp8("channel"), symmetric=False), UnsupportedError, "symmetric=False"),
    (nvfp4(False).given(weight_g_idx=np.zeros(240, np.int32)), UnsupportedError, "weight_g_idx"),
    (checkpoints.fp8_by_block().given(weight_scale=np.ones(1, "f4")), ArgumentError, "either weight_scale or"),
    (checkpoints.fp8_by_block().set(weight_block_size=None), ArgumentError, "weight_scale_inv must have one value"),
    (gpt_oss().given(down_proj_blocks=np.zeros(1)), ArgumentError, "several weights"),
    (nvfp4(True).set(quant_algo="W4A8_AWQ"), UnsupportedError, "quant_algo='w4a8_awq'"),
    (nvfp4(True).given(pre_quant_scale=np.ones(240)), UnsupportedError, "pre_quant_scale"),
    (nvfp4(True).given(weight_scale_2=np.ones(3, "f4")), ArgumentError, "pass a list"),
    (fusing(awq(), awq().given(scales=None)), ArgumentError, "in layer 1, tensors has no scales"),
    (fusing(awq(), awq(k=128)), ArgumentError, r"need one \(format, group size, experts, K\)"),
    (fusing(ACT_ORDER, gptq()), ArgumentError, "need one g_idx"),
    (fusing(PACKED, PACKED), ArgumentError, "multiple of 8, not 37"),
]


@pytest.mark.parametrize(("case", "error", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_refusals_need_no_gpu(no_gpu, case, error, message):
    with pytest.raises(error, match=message):
        jitgemm.PackedWeight.from_checkpoint(case.tensors, case.config)


@pytest.mark.parametrize("name", checkpoints.WHOLE)
def test_each_tensor_is_checked(name):
    case = CASES[name]()
    (part,) = read_layers(case.tensors, case.config)
    for field in (part.codes, part.scales, part.zeros, part.factors):
        if not field.tensor:
            continue
        key, array = field.tensor.name, field.tensor.array
        with pytest.raises(ArgumentError, match=key.removeprefix("gate_up_proj_")):
            read_layers(case.given(**{key: None}).tensors, case.config)
        with pytest.raises(ArgumentTypeError, match=f"{key} must be .*, but is fp64"):
            read_layers(case.given(**{key: array.astype("f8")}).tensors, case.config)
        for axis in range(array.ndim * (field is not part.codes)):
            with pytest.raises(ArgumentError, match=key):
                read_layers(case.given(**{key: np.delete(array, 0, axis)}).tensors, case.config)
