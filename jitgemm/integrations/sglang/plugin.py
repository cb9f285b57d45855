"""Hooks into SGLang."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import sglang

from jitgemm import settings
from jitgemm.integrations.serving.hooks import Server, compile_key
from jitgemm.integrations.serving.operators import cap
from jitgemm.integrations.sglang.releases import NEEDED, RELEASES
from jitgemm.integrations.sglang.updates import Updates

Stock = Callable[..., Any]

_COMPONENTS = "sglang.srt.model_executor.model_runner_components"
_UPDATER, _EXPORTER = f"{_COMPONENTS}.weight_updater:WeightUpdater", f"{_COMPONENTS}.weight_exporter:WeightExporter"

_log = logging.getLogger("sglang.jitgemm")

# What to do with each model that is built. Only a model runner's are taken, and not those of SGLang's other tools.
_on_built: ContextVar[Callable[[Any], None] | None] = ContextVar("on_built", default=None)


def running() -> Server:
    return Server("SGLang", sglang.__version__, RELEASES)


@functools.cache
def install() -> None:
    release = (server := running()).release
    settings.plugin_pack()  # a mistyped one should show before the weights are read
    for path in NEEDED.values():
        server.find(path)
    updates = [f"update_weights_from_{source}" for source in ("disk", "ipc", "tensor")]
    server.wrap(
        {
            f"{_COMPONENTS}.load_model_utils:load_model_with_memory_saver": functools.partial(_load, server),
            "sglang.srt.model_loader.loader:_initialize_model": _build,
            f"{NEEDED['logits']}._compute_lm_head": _multiply_by_head,
            "sglang.srt.layers.deep_gemm_wrapper.entrypoint:configure_deep_gemm_num_sms": _leave_sms,
            "sglang.srt.compilation.backend:CompilerManager.compute_hash": _with_our_key,
            **{f"{_UPDATER}.{name}": _update for name in (*updates, release.distributed_update)},
            f"{_EXPORTER}.send_weights_to_remote_instance": _send,
            **({release.static_scale: _unless_taken} if release.static_scale else {}),
        }
    )


def _load(server: Server, stock: Stock, **keywords: Any) -> Any:
    # Not before `install` has found what this imports from SGLang.
    from jitgemm.integrations.sglang.model import Loading

    config, loadings = keywords["load_config"], {}

    def begin(model: Any) -> None:
        format = getattr(config.load_format, "value", config.load_format)
        loadings[model] = Loading(server, model, keywords["model_config"], format, keywords["is_draft_worker"])

    token = _on_built.set(begin)
    try:
        loaded = stock(**keywords)
    finally:
        _on_built.reset(token)
    if (model := loaded.model) not in loadings:  # its loader built it some other way
        begin(model)
    model.jitgemm_table = loadings[model].finish()
    model.jitgemm_updates = Updates(model)
    if not config.tp_rank:
        _log.info("%s", model.jitgemm_table)
    return loaded


def _build(stock: Stock, *arguments: Any, **keywords: Any) -> Any:
    model = stock(*arguments, **keywords)
    if begin := _on_built.get():
        begin(model)
    return model


def _multiply_by_head(stock: Stock, processor: Any, hidden_states: Any, lm_head: Any, *rest: Any, **more: Any) -> Any:
    if not hasattr(lm_head, "jitgemm") or hasattr(lm_head, "set_lora"):
        return stock(processor, hidden_states, lm_head, *rest, **more)
    return lm_head.jitgemm(lm_head, hidden_states.to(lm_head.weight.dtype))


@contextlib.contextmanager
def _leave_sms(stock: Stock, num_sms: int | None) -> Iterator[None]:
    outer = cap.sm_count
    cap.sm_count = num_sms or outer
    try:
        with stock(num_sms):
            yield
    finally:
        cap.sm_count = outer


def _with_our_key(stock: Stock, manager: Any) -> str:
    return f"{stock(manager)}-jitgemm-{compile_key()}"


def _update(stock: Stock, updater: Any, *arguments: Any, **keywords: Any) -> Any:
    updates = updater.get_model().jitgemm_updates
    if not updates.are_possible:
        return False, _refusal("quantised weights, which cannot then be updated")
    with updates.running():
        return stock(updater, *arguments, **keywords)


def _send(stock: Stock, exporter: Any, *arguments: Any, **keywords: Any) -> Any:
    if exporter.get_model().jitgemm_updates.has_packed:
        return False, _refusal("weights, in a layout that never leaves the process")
    return stock(exporter, *arguments, **keywords)


def _refusal(what: str) -> str:
    return f"jitgemm's plugin has packed this model's {what}; restart the server without JITGEMM_PLUGIN"


def _unless_taken(stock: Stock, linear: Any) -> Any:
    return None if hasattr(linear, "jitgemm") else stock(linear)
