"""Lets the real vLLM load a model on a machine with no GPU, while it believes that it is on an H100.

vLLM then loads plugins, chooses a kernel for each layer and processes the weights, which stay on the CPU. Its own
kernels only shape their results. Nothing is undone afterwards.
"""

import ctypes
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from tests.servers import fake_gpu
from tests.servers.fake_gpu import H100

# What vLLM's extensions link against.
_DRIVER_CALLS = """
cuInit cuCtxGetCurrent cuCtxSetCurrent cuDeviceGetAttribute cuDevicePrimaryCtxRetain cuGetErrorString
cuGetProcAddress_v2 cuMemAddressFree cuMemAddressReserve cuMemCreate cuMemGetAllocationGranularity cuMemMap
cuMemRelease cuMemSetAccess cuMemUnmap cuPointerGetAttribute cuTensorMapEncodeTiled
"""
_NO_DEVICE = 100


def install():
    """Before vLLM is imported."""
    source = "".join(f"int {name}(void) {{ return {_NO_DEVICE}; }}\n" for name in _DRIVER_CALLS.split())
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", f"{folder}/libcuda.so.1"]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(command[-1])
    fake_gpu.answer_queries()
    for name in ("current_device_index", "max_memory_allocated", "empty_cache", "synchronize"):
        setattr(torch.accelerator, name, lambda *_: 0)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM turns Triton off for want of a driver
    for version in "23":  # built for one torch alone
        sys.modules[f"vllm.vllm_flash_attn._vllm_fa{version}_C"] = ModuleType("attention")
    _replace_nvml()

    from vllm import _custom_ops
    from vllm.model_executor.models import registry
    from vllm.utils import deep_gemm

    deep_gemm.transform_sf_into_required_layout = lambda sf, *_, **__: sf
    _custom_ops.scaled_fp8_quant = _quantised
    registry._run_in_subprocess = lambda inspect: inspect()  # a child would see no GPU


def _quantised(weight, scale=None, **_):
    """In place of the kernel with which vLLM quantises weights as they load."""
    scale = weight.float().abs().max().reshape(1) / 448 if scale is None else scale
    return (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _replace_nvml():
    """vLLM chooses its platform while it is being imported, so its copy of pynvml is loaded and altered first."""
    package = sys.modules["vllm.third_party"] = ModuleType("vllm.third_party")
    package.__path__ = [str(Path(importlib.util.find_spec("vllm").origin).with_name("third_party"))]
    nvml = importlib.import_module("vllm.third_party.pynvml")
    nvml.nvmlInit = nvml.nvmlShutdown = lambda: None
    nvml.nvmlDeviceGetCount = lambda: 1
    nvml.nvmlDeviceGetHandleByIndex = lambda index: H100
    nvml.nvmlDeviceGetName = lambda device: device.name
    nvml.nvmlDeviceGetCudaComputeCapability = lambda device: (device.major, device.minor)
    nvml.nvmlDeviceGetMemoryInfo = lambda device: SimpleNamespace(total=device.total_memory)


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = fake_gpu.on_cpu(args, kwargs)
        if not str(function).startswith(("_C.", "_moe_C.")):
            return function(*args, **kwargs)
        if not getattr(function, "default", function)._schema.returns:
            return None
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        return tree_map_only(torch.Tensor, lambda each: torch.zeros_like(each, device="cpu"), function(*args, **kwargs))
