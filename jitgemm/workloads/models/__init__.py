"""The GEMMs of a model, from its Hugging Face config.json."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from jitgemm.process import log
from jitgemm.spec.documents import within
from jitgemm.spec.request import Request
from jitgemm.workloads.models.converted import converted_requests
from jitgemm.workloads.models.model import Model
from jitgemm.workloads.models.servers import served_requests
from jitgemm.workloads.models.storage import Storage
from jitgemm.workloads.models.variants import every_request
from jitgemm.workloads.scope import SERVERS, Scope


def requests_for(config: Mapping[str, Any], name: str, scope: Scope) -> Iterator[Request]:
    if scope.engine in SERVERS:
        return served_requests(config, name, scope)
    if scope.engine:
        return converted_requests(config, name, scope)
    return _for_any_program(Model(config), name, scope)


def _for_any_program(model: Model, name: str, scope: Scope) -> Iterator[Request]:
    storage = Storage(model, scope)
    if storage.dtype == "fp32" and not storage.asked:
        log.warning("this model is stored in fp32 and is taken as such; if it is served in bf16, pass that dtype")
    for tp, ep in product(scope.tp, scope.ep):
        for layer in model.layers(tp, ep):
            with within(layer.name):
                yield from every_request(layer, layer.label(name, tp, ep), storage, scope)
