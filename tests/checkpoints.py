"""Seeded random layers in each checkpoint format, and their values by the formats' formulas."""

from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
N, K = 40, 256


class Case(NamedTuple):
    tensors: Any
    config: dict
    expected: Any  # fp32, [N, K] or [E, N, K]
    format: str
    has_act_order: bool = False

    def given(self, **tensors):
        return self._replace(tensors=self.tensors | tensors)

    def set(self, **settings):
        return self._replace(config=self.config | settings)

    def converted(self, convert):
        def layer(tensors):
            return {name: convert(array) for name, array in tensors.items()}

        is_fused = isinstance(self.tensors, list)
        return self._replace(tensors=list(map(layer, self.tensors)) if is_fused else layer(self.tensors))

    def check(self, values, expected=None):
        """NVFP4's three factors may be multiplied in any order."""
        expected = self.expected if expected is None else expected
        assert values.shape == expected.shape
        np.testing.assert_allclose(values, expected, rtol=2**-22 * (self.format == "nvfp4"), atol=0)


def words(codes, bits, order=None):
    """Packs the last axis into int32, from the lowest bits up."""
    count = 32 // bits
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    fields = padded.reshape(*codes.shape[:-1], -1, count)[..., order or slice(None)].astype(np.uint32)
    return (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32)


def scales_of(rng, shape, dtype):
    return np.asarray(rng.uniform(0.002, 0.03, shape)).astype(dtype)


def spread(values, shape, rows, columns):
    return values.astype(np.float32).repeat(rows, -2).repeat(columns, -1)[..., : shape[-2], : shape[-1]]


def integer_layer(rng, n, k, bits, size, symmetric, shuffled=False, dtype=np.float16, least_zero=0):
    """Codes [N, K], zero points and scales [N, groups], each column's group, and the weight."""
    index = np.arange(k, dtype=np.int32) // (k if size == -1 else size)
    shape, index = (n, index[-1] + 1), np.random.default_rng(1).permutation(index) if shuffled else index
    codes, scales = rng.integers(0, 2**bits, (n, k)), scales_of(rng, shape, dtype)
    zeros = np.full(shape, 2 ** (bits - 1)) if symmetric else rng.integers(least_zero, 2**bits, shape)
    zeros[1, 0] = zeros[1, 0] if symmetric else least_zero
    return codes, zeros, scales, index, (codes - zeros[:, index]).astype("f4") * scales[:, index].astype("f4")


def gptq(bits=4, size=128, sym=False, version="gptq", desc_act=False, n=N, k=K, least_zero=0, seed=0):
    rng = np.random.default_rng(seed)
    codes, zeros, scales, index, weight = integer_layer(rng, n, k, bits, size, sym, desc_act, least_zero=least_zero)
    stored = words(zeros.T, bits) - (version == "gptq") * words(np.ones_like(zeros.T), bits)
    tensors = {"qweight": words(codes, bits).T.copy(), "qzeros": stored, "scales": scales.T.copy(), "g_idx": index}
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act}
    config |= {"checkpoint_format": version, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    return Case(tensors, config, weight, f"int{bits}", desc_act)


def gptq_shard(case, start, stop, keeps_all_scales=True):
    """Columns `start` to `stop` of a 4-bit layer."""
    tensors, size = case.tensors, case.config["group_size"]
    groups = slice(None) if keeps_all_scales else slice(start // size, stop // size)
    return case._replace(expected=case.expected[:, start:stop]).given(
        qweight=tensors["qweight"][start // 8 : stop // 8],
        g_idx=tensors["g_idx"][start:stop],
        scales=tensors["scales"][groups],
        qzeros=tensors["qzeros"][groups],
    )


def awq(size=128, n=N, k=K, seed=0):
    codes, zeros, scales, _, weight = integer_layer(np.random.default_rng(seed), n, k, 4, size, False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T.copy()}
    config = {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "gemm"}
    return Case(tensors, config, weight, "int4")


def awq_rows(start, stop):
    case = awq()
    rows, packed = np.s_[:, start:stop], np.s_[:, start // 8 : stop // 8]
    tensors = {name: array[rows if name == "scales" else packed] for name, array in case.tensors.items()}
    return case._replace(tensors=tensors, expected=case.expected[start:stop])


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": None}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def compressed_integers(format="pack-quantized", bits=4, size=128, symmetric=True, actorder=None, n=N - 3, k=K, seed=0):
    rng, shuffled, middle = np.random.default_rng(seed), actorder == "group", 2 ** (bits - 1)
    codes, zeros, scales, index, weight = integer_layer(rng, n, k, bits, size, symmetric, shuffled, BF16)
    if format == "pack-quantized":
        tensors = {"weight_packed": words(codes, bits), "weight_shape": np.array([n, k])}
        stored = words(zeros.T, bits).T.copy()
    else:
        tensors, stored = {"weight": (codes - middle).astype(np.int8)}, (zeros - middle).astype(np.int8)
    tensors |= {"weight_scale": scales} | ({} if symmetric else {"weight_zero_point": stored})
    tensors |= {"weight_g_idx": index} if shuffled else {}
    strategy = {"strategy": "channel"} if size == -1 else {"strategy": "group", "group_size": size}
    config = compressed(format, num_bits=bits, type="int", symmetric=symmetric, actorder=actorder, **strategy)
    return Case(tensors, config, weight, f"int{bits}", shuffled)


def compressed_int8_by_tensor():
    codes = np.random.default_rng(0).integers(-128, 128, (N, K), np.int8)
    tensors = {"weight": codes, "weight_scale": np.float32([0.013]), "weight_zero_point": np.int8([-5])}
    config = compressed("int-quantized", num_bits=8, type="int", symmetric=False, strategy="tensor")
    return Case(tensors, config, (codes.astype("f4") + 5) * tensors["weight_scale"], "int8")


def compressed_fp8(strategy, format="float-quantized", n=N, k=K, block=(16, 128), seed=0):
    rng, (rows, columns) = np.random.default_rng(seed), {"tensor": (n, k), "channel": (1, k), "block": block}[strategy]
    codes = (rng.integers(0, 127, (n, k), np.uint8) | rng.integers(0, 2, (n, k), np.uint8) << 7).view(E4M3)
    scales = scales_of(rng, (-(-n // rows), -(-k // columns)), np.float32)
    tensors = {"weight": codes, "weight_scale": scales[0] if strategy == "tensor" else scales}
    structure = {"block_structure": list(block)} if strategy == "block" else {}
    config = compressed(format, num_bits=8, type="float", strategy=strategy, **structure)
    return Case(tensors, config, codes.astype("f4") * spread(scales, (n, k), rows, columns), "e4m3")


def fp8_by_tensor(**how):
    case = compressed_fp8("tensor", **how)._replace(config={"quant_method": "fp8", "activation_scheme": "static"})
    return case.given(weight_scale=case.tensors["weight_scale"].reshape(()), input_scale=np.ones(()))


def fp8_by_block(n=256, k=K):
    case = compressed_fp8("block", n=n, k=k, block=(128, 128))
    tensors = {"weight": case.tensors["weight"], "weight_scale_inv": case.tensors["weight_scale"]}
    return case._replace(tensors=tensors, config={"quant_method": "fp8", "weight_block_size": [128, 128]})


def fp4_layer(rng, shape):
    codes = rng.integers(0, 16, shape, np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, E2M1[codes]


def mxfp4(shape=(N, K - 32), seed=0):
    pairs, values = fp4_layer(rng := np.random.default_rng(seed), shape)
    scales = rng.integers(117, 131, (*shape[:-1], shape[-1] // 32), np.uint8)
    config = compressed("mxfp4-pack-quantized", num_bits=4, type="float", strategy="group", group_size=32)
    weight = values * spread(2.0 ** (scales - 127.0), shape, 1, 32)
    return Case({"weight_packed": pairs, "weight_scale": scales}, config, weight, "mxfp4")


def gpt_oss(prefix="gate_up_proj_", shape=(3, N, 96)):
    case = mxfp4(shape)
    blocks, scales = case.tensors["weight_packed"].reshape(*shape[:-1], -1, 16), case.tensors["weight_scale"]
    tensors = {f"{prefix}blocks": blocks, f"{prefix}scales": scales, f"{prefix}bias": np.zeros(shape[:-1])}
    return case._replace(tensors=tensors, config={"quant_method": "mxfp4"})


def nvfp4(is_modelopt, shape=(N, K - 16), seed=0):
    pairs, values = fp4_layer(rng := np.random.default_rng(seed), shape)
    scales = rng.integers(0, 127, (*shape[:-1], shape[-1] // 16), np.uint8).view(E4M3)
    factor, wide = scales_of(rng, (), np.float32) / 100, spread(scales, shape, 1, 16)
    if is_modelopt:
        tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": np.asarray(factor, "f4")}
        config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        return Case(tensors, config, values * (wide * tensors["weight_scale_2"]), "nvfp4")
    tensors = {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": np.float32([1 / factor])}
    config = compressed("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16)
    return Case(tensors, config, values * (wide / tensors["weight_global_scale"]), "nvfp4")


def fused(make):
    """Three layers with scales of their own, which share panels of rows."""
    parts = [make(n, seed) for seed, n in enumerate((40, 8, 24))]
    weight = np.concatenate([part.expected for part in parts])
    return parts[0]._replace(tensors=[part.tensors for part in parts], expected=weight)


def concatenated(case):
    """A scale for the tensor becomes one for each row."""

    def by_row(layer, name):
        return layer[name] if layer[name].size > 1 else np.full(len(layer["weight"]), layer[name])

    tensors = {name: np.concatenate([by_row(layer, name) for layer in case.tensors]) for name in case.tensors[0]}
    return case._replace(tensors=tensors)


def stacked(make):
    parts = [make(seed) for seed in range(3)]
    tensors = {name: np.stack([part.tensors[name] for part in parts]) for name in parts[0].tensors}
    return parts[0]._replace(tensors=tensors, expected=np.stack([part.expected for part in parts]))


def mixed(case, *others):
    """With the other cases' config groups before its own."""
    groups = [each.config["config_groups"]["group_0"] | {"format": each.config["format"]} for each in (*others, case)]
    return case.set(format="mixed-precision", config_groups={f"group_{i}": group for i, group in enumerate(groups)})


def with_config(case, **config):
    return case._replace(config=config)


# Those that the formats' own libraries read.
WHOLE = {
    "gptq v1": gptq,
    "gptq v2": partial(gptq, version="gptq_v2"),
    "gptq symmetric": partial(gptq, sym=True),
    "gptq act-order": partial(gptq, desc_act=True),
    "gptq 8 bits": partial(gptq, bits=8),
    "gptq 8 bits, v2, act-order": partial(gptq, bits=8, version="gptq_v2", desc_act=True),
    "gptq one group": partial(gptq, size=-1),
    "gptq short last group": partial(gptq, k=160),
    "gptq groups of 32": partial(gptq, size=32, k=544),
    "awq": awq,
    "awq groups of 32": partial(awq, size=32),
    "compressed int4": compressed_integers,
    "compressed int4 asymmetric": partial(compressed_integers, symmetric=False),
    "compressed int4 channel, padded": partial(compressed_integers, size=-1, symmetric=False, k=203),
    "compressed int4 static order": partial(compressed_integers, actorder="weight"),
    "compressed int8": partial(compressed_integers, bits=8, size=-1),
    "compressed int8 asymmetric": partial(compressed_integers, bits=8, symmetric=False),
    "compressed plain int8": partial(compressed_integers, "int-quantized", bits=8, size=-1),
    "compressed plain int4 asymmetric": partial(compressed_integers, "int-quantized", symmetric=False),
    "compressed plain int8 tensor": compressed_int8_by_tensor,
    "compressed fp8 tensor": partial(compressed_fp8, "tensor"),
    "compressed fp8 channel": partial(compressed_fp8, "channel", "naive-quantized"),
    "compressed fp8 block": partial(compressed_fp8, "block", k=200),
    "compressed mxfp4": mxfp4,
    "compressed nvfp4": partial(nvfp4, False),
    "fp8 block": fp8_by_block,
    "gpt-oss": gpt_oss,
    "modelopt": partial(nvfp4, True),
}

CASES = WHOLE | {
    "gptq symmetric, mislabelled": lambda: gptq(sym=True).set(checkpoint_format="gptq_v2"),
    "gptq v1 of another writer": lambda: gptq(least_zero=1).set(meta=None),
    "gptq in plain order": lambda: gptq().set(desc_act=True),
    "gptq quantize_config.json": lambda: with_config(
        gptq(version="gptq_v2"), bits=4, group_size=128, sym=False, format="gptq_v2"
    ),
    "gptq dynamic": lambda: gptq(bits=8).set(bits=4, dynamic={"-:.*gate": {}, "+:.*Down": {"bits": 8}}),
    "gptq K shard, own scales": lambda: gptq_shard(gptq(k=512), 256, 512, keeps_all_scales=False),
    "gptq K shard, all scales": lambda: gptq_shard(gptq(k=512), 256, 512),
    "gptq K shard inside a group": lambda: gptq_shard(gptq(k=512), 192, 384)._replace(has_act_order=True),
    "gptq K shard, act-order": lambda: gptq_shard(gptq(k=512, desc_act=True), 128, 256),
    "gptq fused, act-order": partial(fused, lambda n, seed: gptq(n=n, seed=seed, desc_act=True)),
    "gptq experts": partial(stacked, lambda seed: gptq(seed=seed)),
    "awq quant_config.json": lambda: with_config(awq(), w_bit=4, q_group_size=128, zero_point=True, version="GEMM"),
    "awq N shard": partial(awq_rows, 16, 32),
    "awq fused": partial(fused, lambda n, seed: awq(n=n, seed=seed)),
    "compressed act-order": partial(compressed_integers, symmetric=False, actorder="group"),
    "compressed experts": partial(stacked, lambda seed: compressed_integers(symmetric=False)),
    "compressed mixed formats": lambda: mixed(nvfp4(False), compressed_fp8("channel"), mxfp4()),
    "compressed mixed bits": lambda: mixed(compressed_integers(bits=8, size=32), compressed_integers(size=64)),
    "compressed equal groups": lambda: mixed(compressed_integers(), compressed_integers()),
    "fp8 tensor": fp8_by_tensor,
    "fp8 block, short": partial(fp8_by_block, 136, 200),
    "fp8 fused": partial(fused, lambda n, seed: fp8_by_tensor(n=n, seed=seed)),
    "gpt-oss, one long expert": partial(gpt_oss, "", (N, 576)),
    "modelopt hf_quant_config.json": lambda: with_config(
        nvfp4(True), producer={"name": "modelopt"}, quantization={"quant_algo": "W4A16_NVFP4", "group_size": 16}
    ),
    "modelopt fused": partial(fused, lambda n, seed: nvfp4(True, (n, K), seed)),
    "modelopt concatenated": lambda: concatenated(CASES["modelopt fused"]()),
    "modelopt experts": partial(stacked, lambda seed: nvfp4(True, seed=seed)),
}


def to_torch(array):
    import torch

    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array.copy())
    return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(getattr(torch, array.dtype.name))


def scattered(array):
    """The same values, as a view in which no axis has its usual stride."""
    return array.T[..., None].repeat(2, -1)[..., 0].T
