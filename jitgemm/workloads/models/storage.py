"""How a model's layers are held when it runs: as its checkpoint says, unless the caller says otherwise."""

from collections.abc import Iterator

from jitgemm.spec.formats import FP8, SCALE_BLOCK, dtype_name
from jitgemm.spec.packing import ACTIVATIONS
from jitgemm.text import clipped
from jitgemm.workloads.models.layers import Layer
from jitgemm.workloads.models.model import Model
from jitgemm.workloads.models.schemes import UNBLOCKED, Scheme, Uncovered
from jitgemm.workloads.scope import Scope


class Storage:
    def __init__(self, model: Model, scope: Scope) -> None:
        self._model, self._scope = model, scope
        self.asked = dtype_name("dtype", scope.fields["dtype"]) if "dtype" in scope.fields else None
        self.dtype = self.asked if self.asked and self.asked not in FP8 else model.dtype()
        if self.dtype in FP8:  # which says how the weights are stored, and not what lies between the layers
            self.asked, self.dtype = self.asked or self.dtype, "bf16"
        self.is_packed = bool(scope.fields.get("b_format"))

    @property
    def has_scales(self) -> bool:
        """Whether any layer multiplies two 8-bit arrays."""
        return self.asked in FP8 or bool(self._scalings)

    def ways(self, layer: Layer) -> Iterator[tuple[Layer, Scheme | None]]:
        """Each scheme that such a layer has, or None for unquantised, with the layer's shape under it."""
        stored = [None] if self.is_packed else self._model.stored(layer)
        scaling = self._scope.fields.get("scaling")
        if self.asked and self.asked in FP8 and layer.kind in ("dense", "expert", "moe"):
            own = [each for scheme in stored if isinstance(scheme, Scheme) for each in scheme.scalings]
            for each in dict.fromkeys((scaling,) if scaling else own or self._scalings or UNBLOCKED):
                scheme = Scheme(self.asked, scalings=(each,))
                is_padded = each == "block" and not own and layer.kind != "dense"
                yield _padded(layer) if is_padded else layer, scheme
            return
        for way in stored:
            if reason := way and self._obstacle(layer, way):
                method = clipped(self._model.quantisation.method)
                self._scope.on_uncovered(
                    f"no kernels cover the layers that are quantised by {method}: {reason}. If you pack those weights "
                    "yourself, pass their b_format and group_size"
                )
                yield layer, None
            elif not isinstance(way, Uncovered):
                yield layer, way._replace(scalings=(scaling,)) if way and way.scalings and scaling else way

    @property
    def _scalings(self) -> list[str]:
        """Those of the whole checkpoint."""
        rules = () if self.is_packed else self._model.quantisation.rules
        return [each for _, scheme in rules if isinstance(scheme, Scheme) for each in scheme.scalings]

    def _obstacle(self, layer: Layer, way: Scheme | Uncovered) -> str | None:
        if isinstance(way, Uncovered):
            return way.reason
        if not way.scalings and self.dtype not in ACTIVATIONS:
            return f"packed weights take {' or '.join(ACTIVATIONS)} and not {self.dtype}, so pass such a dtype"
        if way.is_shuffled and layer.kind in ("expert", "moe"):
            return "experts cannot have act-order"
        if way.is_shuffled and layer.is_cut_along_k:
            return "a shard of an act-order weight has a K that depends on its g_idx, so record a run"
        return None


def _padded(layer: Layer) -> Layer:
    """When vLLM quantises experts in blocks as it loads them, it pads both their sides to whole blocks."""
    width, k = (size + -size % SCALE_BLOCK for size in (layer.width, layer.k))
    return layer.with_width(width)._replace(k=k)
