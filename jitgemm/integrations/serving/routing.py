"""Mixes a plugin's class into the quantisation method of a taken layer, so that `isinstance` still holds."""

import functools
from typing import Any

Stock: Any = object  # the base of such a class: whichever of the server's comes next


@functools.cache
def _mixed(mixin: Any, stock: Any) -> type:
    return type(stock.__name__, (mixin, stock), {})


def route(layer: Any, mixin: type) -> None:
    """The layer gets a new method, since others may share its old one."""
    method: Any = object.__new__(_mixed(mixin, layer.quant_method.__class__))
    vars(method).update(vars(layer.quant_method))
    layer.quant_method = method
