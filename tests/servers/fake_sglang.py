"""Lets the real SGLang load a model on a machine with no GPU, while it believes that it is on an H100.

SGLang's own model runner then loads plugins, chooses a method for each layer and loads the weights, which stay on the
CPU. Its kernel packages are absent: they can be imported, and a call that would compute something raises.
Nothing is undone afterwards.
"""

import contextlib
import importlib.abc
import importlib.machinery
import os
import sys
from importlib.metadata import version
from types import ModuleType
from unittest.mock import MagicMock

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.servers import fake_gpu
from tests.servers.fake_gpu import H100

KERNEL_PACKAGES = {"deep_gemm", "flashinfer", "sgl_kernel"}


class _KernelPackage(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_, **__):
            if not name.startswith("set_"):
                raise NotImplementedError(f"{self.__name__}.{name} needs a GPU")

        return type(name, (), {"__new__": refuse})  # a class, since some are base classes or annotations


class _KernelFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in KERNEL_PACKAGES or name == "sgl_kernel.scalar_type":  # SGLang has a stand-in
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _KernelPackage(spec.name)

    def exec_module(self, module):
        pass


class _OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = fake_gpu.on_cpu(args, kwargs)
        return args[0] if function in (torch.Tensor.cuda, torch.Tensor.pin_memory) else function(*args, **kwargs)


def install():
    """Before SGLang is imported."""
    importlib.import_module("torch._dynamo")  # which would ask the driver about a GPU that torch said was there
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1")
    sys.meta_path.insert(0, _KernelFinder())
    blackwell = sys.modules["sglang.kernels.ops.gemm.cutedsl_dual_gemm"] = MagicMock()  # it imports the CuTe DSL
    blackwell.can_use_dual_gemm.return_value = False

    fake_gpu.answer_queries()
    cuda = torch.cuda
    cuda.is_available = lambda: True
    cuda.device_count = lambda: 8
    cuda.mem_get_info = lambda device=None: (H100.total_memory, H100.total_memory)
    cuda.is_current_stream_capturing = lambda: False
    for name in ("set_device", "synchronize", "empty_cache"):
        setattr(cuda, name, lambda *_, **__: None)  # one each, since Dynamo has a rule for each
    cuda.Stream = cuda.Event = type("Idle", (), {"__init__": lambda *_, **__: None})

    # The other ranks are absent, so no group has a communicator. torch's fake process group answers for them.
    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda ranks, **_: new_group(ranks, backend="fake")
    torch.distributed.monitored_barrier = lambda **_: None

    from sglang.srt.distributed import parallel_state

    coordinate = parallel_state.GroupCoordinator.__init__
    parallel_state.GroupCoordinator.__init__ = lambda group, **options: coordinate(
        group, **options | {name: False for name in options if name.startswith("use_")}
    )


@contextlib.contextmanager
def model_runner(folder, rank=0, **arguments):
    """One rank's runner, with the model in `folder` loaded. `arguments` are those of `sglang.Engine`."""
    from sglang.srt import runtime_context
    from sglang.srt.distributed import parallel_state
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    with _OnCpu(), torch.no_grad(), contextlib.ExitStack() as cleanup:
        cleanup.callback(runtime_context.reset_context)
        arguments = ServerArgs(model_path=str(folder), skip_tokenizer_init=True, device="cuda", **arguments)
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=arguments.tp_size)
        cleanup.callback(parallel_state.destroy_distributed_environment)
        cleanup.callback(parallel_state.destroy_model_parallel)
        yield STARTS[version("sglang")](arguments, rank, cleanup)


def _start_0_5(arguments, rank, cleanup):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed.parallel_state_wrapper import ParallelState
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.model_executor.model_runner import ModelRunner

    initialize_moe_config(arguments)
    initialize_fp8_gemm_config(arguments)
    size, experts = arguments.tp_size, arguments.ep_size
    place = ParallelState.trivial(
        tp_rank=rank,
        tp_size=size,
        attn_tp_rank=rank,
        attn_tp_size=size,
        moe_ep_rank=rank * experts // size,
        moe_ep_size=experts,
    )
    return ModelRunner(ModelConfig.from_server_args(arguments), 0.8, 0, place, 0, arguments)


def _start_1_0(arguments, rank, cleanup):
    from sglang.benchmark.model_batch import _init_process_global_configs
    from sglang.srt import runtime_context
    from sglang.srt.configs import model_execution as execution
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import bootstrap
    from sglang.srt.model_executor.model_runner import ModelRunner

    arguments.resolve_once()
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank, gpu_id=0))
    _init_process_global_configs()
    config, role = ModelConfig.from_server_args(arguments), execution.ModelRole.TARGET
    bootstrap.init_parallel_runtime(server_args=arguments, device="cuda", dist_port=0)
    bootstrap.init_layer_runtime(model_config=config)
    runtime_context.install_model_execution_configs(execution.resolve_model_execution_configs({role: config}))
    cleanup.enter_context(execution.model_role_scope(role))
    return ModelRunner(config, 0.8, 0, 0, arguments)


STARTS = {"0.5.17": _start_0_5, "1.0.1": _start_1_0}
