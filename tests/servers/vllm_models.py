"""Loads a model as one of vLLM's workers does, on a GPU if there is one, but with no engine round it."""

import contextlib
import os

import torch

from tests.servers import fake_vllm

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
if not HAS_GPU:
    fake_vllm.install()

from vllm import EngineArgs, distributed, envs, plugins  # noqa: E402, F401
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.model_executor.model_loader import get_model, get_model_loader, reload  # noqa: E402


@contextlib.contextmanager
def _in_worker(config):
    with set_current_vllm_config(config), torch.no_grad(), contextlib.nullcontext() if HAS_GPU else fake_vllm.OnCpu():
        yield


def load(folder, tp=1, rank=0, **arguments):
    """The other ranks are absent, so a layer's result is this rank's part of it. `arguments` are those of `LLM`."""
    plugins.plugins_loaded = False
    arguments |= {"tensor_parallel_size": tp, "distributed_executor_backend": "uni"}
    config = EngineArgs(model=str(folder), skip_tokenizer_init=True, **arguments).create_engine_config()
    config.load_config.device = DEVICE
    with _in_worker(config):
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
            distributed.init_distributed_environment(world_size=1, rank=0, local_rank=0, backend="gloo")
        distributed.destroy_model_parallel()
        config.parallel_config.tensor_parallel_size = 1
        distributed.initialize_model_parallel(backend="gloo")
        config.parallel_config.tensor_parallel_size = tp
        for group in filter(None, (distributed.parallel_state._TP, distributed.parallel_state._EP)):
            vars(group).update(world_size=tp, rank_in_group=rank, all_reduce=lambda tensor: tensor)
        config.kernel_config.ir_op_priority.set_default()
        model = get_model(vllm_config=config)
    model.tested_config = config
    return model


def load_again(model, folder):
    """As `reload_weights` does."""
    config = model.tested_config
    config.model_config.model = str(folder)
    with _in_worker(config):
        weights = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
        if hasattr(model, "_ckpt_param_names"):
            reload.direct.begin_direct_reload(model)
            model.load_weights(weights)
            reload.direct.finish_direct_reload(model, config.model_config, torch.device(DEVICE))
        else:
            reload.layerwise.initialize_layerwise_reload(model)
            model.load_weights(weights)
            reload.layerwise.finalize_layerwise_processing(model, config.model_config)
