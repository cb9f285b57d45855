"""How one layer of a checkpoint is quantised, in jitgemm's terms, from the settings of each method."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jitgemm.errors import UnsupportedError
from jitgemm.packing.checkpoints.config import Config
from jitgemm.spec import checks
from jitgemm.spec.formats import FP8, SCALE_BLOCK
from jitgemm.spec.packing import LEAST_GROUP, PACKED_FORMATS, WHOLE_ROW
from jitgemm.spec.traits import MAX_EXTENT

# Servers scale activations by the tensor or by the token as they see fit, and widen a weight's scale to match.
UNBLOCKED = ("tensor", "row")


class Scheme(NamedTuple):
    codes: str  # a packed format, or e5m2
    group_size: int | None = WHOLE_ROW
    scalings: tuple[str, ...] = ()  # if activations are quantised too, for a product of two 8-bit arrays
    has_act_order: bool = False

    @property
    def is_shuffled(self) -> bool:
        """Act-order means nothing to a row of one group."""
        return self.has_act_order and self.group_size != WHOLE_ROW

    def packed(self, k: int) -> dict[str, Any]:
        """The fields of the `PackedWeight` that `from_checkpoint` makes of a whole layer."""
        is_sorted = self.is_shuffled and (self.group_size or k) < k
        return {"b_format": self.codes, "group_size": self.group_size, "act_order_k": k if is_sorted else None}


class Uncovered(NamedTuple):
    """A scheme that no kernel reads."""

    reason: str


BY_ROW = Scheme("e4m3", scalings=("row",))
MXFP4, NVFP4 = (Scheme(format, PACKED_FORMATS[format].group_size) for format in ("mxfp4", "nvfp4"))


def gptq(config: Config) -> Scheme:
    config.choice(("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    config.choice("is_marlin_format", [False], False)
    is_shuffled = config.flag("desc_act", False) and not config.flag("static_groups", False)
    return Scheme(f"int{config.choice('bits', (4, 8))}", _group(config.need("group_size")), (), is_shuffled)


def awq(config: Config) -> Scheme:
    config.choice(("version", "format", "checkpoint_format"), ["gemm"], "gemm")
    config.choice(("bits", "w_bit"), [4])
    config.choice("zero_point", [True], True)
    return Scheme("int4", _group(config.need(("group_size", "q_group_size"))))


def fp8(config: Config) -> Scheme:
    codes = config.choice("fmt", FP8, "e4m3")
    if config.get("weight_block_size") is None:
        return Scheme(codes, scalings=UNBLOCKED)
    return _in_blocks(codes, config, "weight_block_size")


_MODELOPT = {
    "fp8": Scheme("e4m3", scalings=UNBLOCKED),
    "fp8_per_channel_per_token": BY_ROW,
    "fp8_pb_wo": Scheme("e4m3", SCALE_BLOCK, ("block",)),  # which vLLM runs with quantised activations
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
}


def modelopt(config: Config) -> Scheme:
    scheme = _MODELOPT[config.choice("quant_algo", _MODELOPT)]
    if scheme == NVFP4:
        config.choice("group_size", [NVFP4.group_size], NVFP4.group_size)
    return scheme


def compressed_tensors(group: Config) -> Scheme:
    weights, activations = group.section("weights"), group.section("input_activations")
    kind, bits = weights.choice("type", ("int", "float"), "int"), weights.choice("num_bits", (4, 8), 8)
    if "marlin" in str(group.get("format")):
        raise UnsupportedError(f"the format {group.get('format')} is not covered")
    size = weights.get("group_size")
    if (kind, bits) == ("float", 4):
        by_size = {scheme.group_size: scheme for scheme in (MXFP4, NVFP4)}
        return by_size[weights.choice("group_size", by_size)]
    implied = "tensor" if size is None else "channel" if size == WHOLE_ROW else "group"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), implied)
    codes = "e4m3" if kind == "float" else f"int{bits}"
    if strategy == "block":
        scheme = _in_blocks(codes, weights, "block_structure")
    elif strategy == "group":
        is_shuffled = weights.get("actorder") in ("group", "dynamic", True)
        scheme = Scheme(codes, _group(weights.need("group_size")), (), is_shuffled)
    else:
        scheme = Scheme(codes, scalings=UNBLOCKED if strategy == "tensor" else ("row",))
    # The 8-bit kernels have no zero points. Any other layer is served packed, with 16-bit activations.
    is_alike = bits == 8 and (activations.get("type", "int"), activations.get("num_bits")) == (kind, bits)
    is_symmetric = weights.flag("symmetric", True) and activations.flag("symmetric", True)
    return scheme if is_alike and is_symmetric else scheme._replace(scalings=())


def overridden(config: Config, changes: Mapping[str, Any]) -> Config:
    return Config(config.name, {**config.values, **changes})


def _in_blocks(codes: str, config: Config, key: str) -> Scheme:
    block = checks.integers(key, config.need(key), "NK", MAX_EXTENT)
    if codes in FP8 and block == (SCALE_BLOCK, SCALE_BLOCK):
        return Scheme(codes, SCALE_BLOCK, ("block",))
    if codes not in PACKED_FORMATS:
        raise UnsupportedError(f"{codes} in blocks of {block[0]} x {block[1]} is not covered")
    return Scheme(codes, _group(block[1]))


def _group(size: Any) -> int:
    checked = checks.integer("group_size", size, WHOLE_ROW, MAX_EXTENT)
    if checked != WHOLE_ROW and (not checked or checked % LEAST_GROUP):
        raise UnsupportedError(f"groups of {checked} are not covered, only multiples of {LEAST_GROUP}")
    return checked
