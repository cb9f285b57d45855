"""Keeps the taken layers right while SGLang writes new weights, of which an update may hold any few."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jitgemm.integrations.serving.weights import Coded, InPlace
from jitgemm.integrations.sglang.forms import ROW_SCALE, widen_scales
from jitgemm.packing.packer import unpacked


def refresh(layer: Any) -> None:
    """Makes again whatever jitgemm derives from the layer's tensors."""
    for weight in layer.jitgemm.weights:
        if isinstance(form := weight.form, InPlace) and str(form.scale).endswith(ROW_SCALE):
            widen_scales(layer, form.name)
        weight.load(layer)


class Updates:
    """Lossless layers are unpacked to be written, one at a time, since the KV cache leaves room for no more."""

    def __init__(self, model: Any) -> None:
        self._layers = [each for each in model.modules() if "jitgemm" in vars(each)]
        packed = [(layer, each) for layer in self._layers for each in layer.jitgemm.weights if each.replaced]
        self.has_packed = bool(packed)
        # A packed weight does not give back its checkpoint's tensors, to write a part of.
        self.are_possible = not any(isinstance(weight.form, Coded) for _, weight in packed)
        self._unpacked: Any = None
        self._is_running = False
        self._lock = threading.Lock()  # some models load on several threads
        for layer, weight in packed:
            if isinstance(weight.form, InPlace):
                parameter = getattr(layer, weight.form.name)
                parameter.weight_loader = self._unpacking(layer, parameter.weight_loader)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inside, a layer stays unpacked until another is written. An expert layer has hundreds of writes."""
        self._is_running = True
        try:
            yield
        finally:
            self._is_running, self._unpacked = False, None
            for layer in self._layers:
                refresh(layer)

    def _unpacking(self, layer: Any, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def write(*arguments: Any, **keywords: Any) -> Any:
            with self._lock:
                self._unpack_only(layer)
                try:
                    return stock(*arguments, **keywords)
                finally:
                    self._unpack_only(layer if self._is_running else None)

        return write

    def _unpack_only(self, layer: Any) -> None:
        if self._unpacked not in (None, layer):
            refresh(self._unpacked)
        self._unpacked = layer
        for weight in () if layer is None else layer.jitgemm.weights:
            parameter, packed = getattr(layer, weight.form.name), weight.packed
            if not parameter.numel():
                parameter.data = unpacked(packed.storage, packed.packing, "bf16", packed.device)
