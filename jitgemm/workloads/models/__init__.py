"""The GEMMs of a model, from its Hugging Face config.json."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from jitgemm.process import log
from jitgemm.spec.documents import within
from jitgemm.spec.request import Request
from jitgemm.workloads.models.model import Model
from jitgemm.workloads.models.storage import Storage
from jitgemm.workloads.models.variants import every_request
from jitgemm.workloads.scope import Scope


def requests_for(config: Mapping[str, Any], name: str, scope: Scope) -> Iterator[Request]:
    model = Model(config)
    storage = Storage(model, scope)
    if storage.dtype == "fp32" and not storage.asked:
        log.warning("this model is stored in fp32 and is taken as such; if it is served in bf16, pass that dtype")
    for tp, ep in product(scope.tp, scope.ep):
        for layer in model.layers(tp, ep):
            ranks = (f"(tp {tp})" * (tp > 1), f"(ep {ep})" * (ep > 1 and layer.kind in ("expert", "moe")))
            with within(layer.name):
                yield from every_request(layer, " ".join(filter(None, (name, layer.name, *ranks))), storage, scope)
