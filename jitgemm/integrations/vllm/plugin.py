"""Hooks into vLLM."""

import functools
from collections.abc import Callable
from typing import Any

import vllm
from vllm import envs
from vllm.logger import init_logger

from jitgemm import settings
from jitgemm.integrations.serving.hooks import Server, compile_key
from jitgemm.integrations.serving.operators import cap
from jitgemm.integrations.vllm.releases import NEEDED, RELEASES

Stock = Callable[..., Any]


def running() -> Server:
    return Server("vLLM", vllm.__version__, RELEASES)


@functools.cache
def install() -> None:
    release = (server := running()).release
    settings.plugin_pack()  # a mistyped one should show before the weights are read
    for path in filter(None, (*NEEDED.values(), release.pre_processed)):
        server.find(path)
    loaded = "vllm.model_executor.model_loader.utils:process_weights_after_loading"
    server.wrap(
        {
            loaded: functools.partial(_after_loading, server),
            f"{release.sm_control}.__enter__": _leave_sms,
            f"{release.sm_control}.__exit__": _take_sms_back,
            release.swept_linear: _unless_taken,
            **({release.direct_refusal: _unless_packed} if release.direct_refusal else {}),
        }
    )
    # Each entry is part of the compile cache's key, and a variable that Ray's workers inherit.
    envs.environment_variables.update(JITGEMM_PLUGIN=compile_key, JITGEMM_PLUGIN_PACK=settings.plugin_pack)


def _after_loading(server: Server, stock: Stock, model: Any, model_config: Any, *rest: Any, **keywords: Any) -> None:
    # Not before `install` has found what this imports from vLLM.
    from jitgemm.integrations.vllm.model import take_over

    process_all = functools.partial(stock, model, model_config, *rest, **keywords)
    if hasattr(model, "jitgemm_table"):  # a reload, in which each layer's method does what is needed
        process_all()
    else:
        model.jitgemm_table = take_over(server, model, model_config, process_all)
        init_logger("vllm.jitgemm").info("%s", model.jitgemm_table)


def _leave_sms(stock: Stock, control: Any) -> Any:
    cap.sm_count = control.compute_sms if control.comm_sms else None
    return stock(control)


def _take_sms_back(stock: Stock, *arguments: Any) -> Any:
    cap.sm_count = None
    return stock(*arguments)


def _unless_taken(stock: Stock, layer: Any) -> Any:
    return None if hasattr(layer, "jitgemm") else stock(layer)


def _unless_packed(stock: Stock, model: Any) -> Any:
    """vLLM then reloads layer by layer, into tensors that it makes anew."""
    return "weights that jitgemm packs" if model.jitgemm_packs else stock(model)
