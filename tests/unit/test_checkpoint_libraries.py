"""The formulas in tests/checkpoints.py, against the formats' own libraries. .ci/run installs those."""

import importlib.util
import runpy
from pathlib import Path

import pytest

from tests.checkpoints import WHOLE, to_torch


def folder_of(package):
    if not (found := importlib.util.find_spec(package)):
        pytest.skip(f"needs {package}")
    return Path(found.origin).parent


def imported(module):
    """A library that is installed but lacks a dependency must fail, and not skip."""
    folder_of(module.partition(".")[0])
    return importlib.import_module(module)


def by_gptqmodel(torch, tensors, config):
    linear = imported("gptqmodel.nn_modules.qlinear.torch")
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    sizes = len(tensors["g_idx"]), tensors["scales"].shape[1]
    layer = linear.TorchLinear(*(config[key] for key in ("bits", "group_size", "sym", "desc_act")), *sizes)
    layer.load_state_dict(tensors)
    if config["checkpoint_format"] == "gptq":
        convert_gptq_v1_to_v2_format_module(layer, config["bits"], torch.int32)
    return layer.dequantize_weight().T


def by_autoawq(torch, tensors, config):
    # The whole package needs triton and more, but this file needs only torch.
    dequantize = runpy.run_path(str(folder_of("awq") / "utils" / "packing_utils.py"))["dequantize_gemm"]
    return dequantize(tensors["qweight"], tensors["qzeros"], tensors["scales"], 4, config["group_size"]).T


def by_compressed_tensors(torch, tensors, config):
    compressors = imported("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    return compressors.BaseCompressor.get_value_from_registry(config["format"]).decompress(tensors, scheme)["weight"]


def by_transformers_fp8(torch, tensors, config):
    dequantize = imported("transformers.integrations.finegrained_fp8").Fp8Dequantize(None)._dequantize_one
    return dequantize(tensors["weight"], tensors["weight_scale_inv"], torch.float32)


def by_transformers_mxfp4(torch, tensors, config):
    convert = imported("transformers.integrations.mxfp4").convert_moe_packed_tensors
    return convert(tensors["gate_up_proj_blocks"], tensors["gate_up_proj_scales"]).mT


def by_modelopt(torch, tensors, config):
    quantised = imported("modelopt.torch.quantization.qtensor").NVFP4QTensor
    n, pairs = tensors["weight"].shape
    scales = {"scale": tensors["weight_scale"], "double_scale": tensors["weight_scale_2"], "block_sizes": {-1: 16}}
    return quantised(torch.Size([n, 2 * pairs]), torch.float32, tensors["weight"]).dequantize(**scales)


LIBRARIES = {
    "gptq": by_gptqmodel,
    "awq": by_autoawq,
    "compressed-tensors": by_compressed_tensors,
    "fp8": by_transformers_fp8,
    "mxfp4": by_transformers_mxfp4,
    "modelopt": by_modelopt,
}


@pytest.mark.parametrize("name", WHOLE)
def test_the_library_gives_the_same_weight(name):
    torch, case = pytest.importorskip("torch"), WHOLE[name]()
    weight = LIBRARIES[case.config["quant_method"]](torch, case.converted(to_torch).tensors, case.config)
    torch.testing.assert_close(weight, torch.from_numpy(case.expected).to(weight.dtype), rtol=0, atol=0)
