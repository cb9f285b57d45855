"""How a model's layers are held when it runs: as its checkpoint says, unless the caller says otherwise."""

from collections.abc import Iterator

from jitgemm.spec.formats import FP8, SCALE_BLOCK, dtype_name
from jitgemm.spec.packing import ACTIVATIONS
from jitgemm.text import clipped
from jitgemm.workloads.models.layers import Layer
from jitgemm.workloads.models.model import Model
from jitgemm.workloads.models.quantisation import Stored
from jitgemm.workloads.models.schemes import UNBLOCKED, Scheme, Uncovered
from jitgemm.workloads.scope import Scope


class Storage:
    def __init__(self, model: Model, scope: Scope, instead_of_fp32: str | None = None) -> None:
        """Servers run a model that is stored in fp32, or that does not say, in `instead_of_fp32`."""
        self._model, self._scope = model, scope
        self.asked = dtype_name("dtype", scope.fields["dtype"]) if "dtype" in scope.fields else None
        self.dtype = self.asked if self.asked and self.asked not in FP8 else model.dtype(instead_of_fp32 or "bf16")
        if instead_of_fp32 and self.dtype == "fp32" != self.asked:
            self.dtype = instead_of_fp32
        if self.dtype in FP8:  # which says how the weights are stored, and not what lies between the layers
            self.asked, self.dtype = self.asked or self.dtype, "bf16"
        self.is_packed = bool(scope.fields.get("b_format"))

    @property
    def has_scales(self) -> bool:
        """Whether any layer multiplies two 8-bit arrays."""
        return self.asked in FP8 or bool(self._scalings)

    def ways(self, layer: Layer) -> Iterator[tuple[Layer, Stored]]:
        """Each scheme that such a layer has, or None for unquantised, with the layer's shape under it."""
        stored = [None] if self.is_packed else self._model.stored(layer)
        scaling = self._scope.fields.get("scaling")
        if self.asked and self.asked in FP8 and layer.kind in ("dense", "expert", "moe"):
            own = [each for scheme in stored if isinstance(scheme, Scheme) for each in scheme.scalings]
            for each in dict.fromkeys((scaling,) if scaling else own or self._scalings or UNBLOCKED):
                scheme = Scheme(self.asked, scalings=(each,))
                # When vLLM quantises experts in blocks as it loads them, it pads both their sides to whole blocks.
                is_padded = each == "block" and not own and layer.kind != "dense"
                yield layer.padded(SCALE_BLOCK, SCALE_BLOCK) if is_padded else layer, scheme
            return
        for way in stored:
            if isinstance(way, Uncovered):
                self.report(way.reason)
            elif way and way.scalings and scaling:
                way = way._replace(scalings=(scaling,))
            yield layer, way

    def obstacle(self, layer: Layer, way: Scheme) -> str | None:
        """Why a scheme that has kernels has none that are known for this layer."""
        if not way.scalings and self.dtype not in ACTIVATIONS:
            return f"packed weights take {' or '.join(ACTIVATIONS)} and not {self.dtype}, so pass such a dtype"
        if way.is_shuffled and layer.kind in ("expert", "moe"):
            return "experts cannot have act-order"
        if way.is_shuffled and layer.is_cut_along_k:
            return "a shard of an act-order weight has a K that depends on its g_idx"
        return None

    def report(self, reason: str) -> None:
        method = clipped(self._model.quantisation.method)
        self._scope.on_uncovered(f"no kernels are warmed for layers that are quantised by {method}: {reason}")

    @property
    def _scalings(self) -> list[str]:
        """Those of the whole checkpoint."""
        rules = () if self.is_packed else self._model.quantisation.rules
        return [each for _, scheme in rules if isinstance(scheme, Scheme) for each in scheme.scalings]
