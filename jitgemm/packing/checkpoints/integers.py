"""GPTQ and AWQ."""

import functools
import re

from jitgemm.errors import ArgumentError
from jitgemm.packing.checkpoints.config import Config
from jitgemm.packing.checkpoints.layer import WORDS, Layer, check_whole, groups_of, only_reading
from jitgemm.packing.fields import FLOATS, Field, Quantised
from jitgemm.spec.packing import WHOLE_ROW, group_size_for


def read_gptq(layer: Layer, config: Config) -> Quantised:
    dynamic, schemes = config.section("dynamic"), {"the default": config}
    for pattern in dynamic.values:
        if not str(pattern).startswith("-:"):  # those modules are not quantised
            schemes[str(pattern)] = Config(config.name, {**config.values, **dynamic.section(pattern).values})
    if len(schemes) > 1:
        layer.tensor("qzeros", WORDS)  # only its shape tells the bits
    return only_reading("dynamic", {name: functools.partial(_gptq, layer, each) for name, each in schemes.items()})


def _gptq(layer: Layer, config: Config) -> Quantised:
    version = config.choice(("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    config.choice("is_marlin_format", [False], False)
    bits, is_symmetric = config.choice("bits", (4, 8)), config.flag("sym", True)
    *experts, words, n = layer.matrix("qweight", WORDS)
    per_word, format = 32 // bits, f"int{bits}"
    shape = (*experts, n, k := words * per_word)
    codes = layer.codes("qweight", WORDS, shape, "kn", per_word)
    size = group_size_for(format, config.need("group_size"), k) or WHOLE_ROW

    held = layer.matrix("scales", FLOATS)[-2]
    groups = layer.groups("g_idx", shape, size, "scales", held, config.flag("desc_act", True))
    if config.flag("desc_act", False) and not config.flag("static_groups", False) and held > 1:
        layer.need_index("g_idx", "desc_act")
    scales = layer.field("scales", FLOATS, shape, "kn", groups=groups)

    if "qzeros" in layer.names or not is_symmetric:
        zeros = layer.field("qzeros", WORDS, shape, "kn", groups=groups, rows_per_element=per_word, packed_axis="n")
    if is_symmetric:  # checkpoints mislabel their version, which then does not matter
        zeros = Field(None, addend=1 << bits - 1)
    elif version == "gptq":
        _check_borrows(layer, config, bits)
        zeros = zeros._replace(addend=0x11111111 if bits == 4 else 0x01010101)
    return Quantised(format, size, shape, codes, scales, zeros, group_of_column=groups.of_column)


def _check_borrows(layer: Layer, config: Config, bits: int) -> None:
    """Version 1 stores z - 1. For z = 0, GPTQModel borrows from the word's next field, and others overwrite it."""
    writers = re.findall(r"gptqmodel:(\d+)\.(\d+)", str(config.section("meta").get("quantizer")).lower())
    if any((int(major), int(minor)) >= (0, 9) for major, minor in writers):
        return
    words, top = layer.values("qzeros"), (1 << bits) - 1
    if any((words >> shift & top == top).any() for shift in range(0, 32, bits)):
        raise ArgumentError(
            "qzeros has a zero point of 0, which the writers of version 1 store in different ways, and meta.quantizer "
            "does not name gptqmodel 0.9 or later; if these are version 2's, set checkpoint_format to 'gptq_v2'"
        )


def read_awq(layer: Layer, config: Config) -> Quantised:
    config.choice(("version", "format", "checkpoint_format"), ["gemm"], "gemm")
    config.choice(("bits", "w_bit"), [4])
    config.choice("zero_point", [True], True)
    *experts, k, words = layer.matrix("qweight", WORDS)
    shape = (*experts, 8 * words, k)
    size = group_size_for("int4", config.need(("group_size", "q_group_size")), k) or WHOLE_ROW
    check_whole(groups := groups_of(k, size), k, "qweight")
    nibbles = functools.partial(layer.field, rows_per_element=8, packed_axis="n", is_interleaved=True)
    codes, zeros = nibbles("qweight", WORDS, shape, "kn"), nibbles("qzeros", WORDS, shape, "kn", groups=groups)
    return Quantised("int4", size, shape, codes, layer.field("scales", FLOATS, shape, "kn", groups=groups), zeros)
