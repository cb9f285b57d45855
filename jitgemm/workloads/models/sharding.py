"""A built model's weights as one rank holds them, both as transformers stores them and as servers fuse them."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from jitgemm.errors import ArgumentError
from jitgemm.spec.basics import ceil_div
from jitgemm.workloads.models.layers import (
    Layer,
    cuts_of_experts,
    fused,
    head,
    share,
    summed_over_ranks,
    whole_layer,
)
from jitgemm.workloads.models.names import FUSED
from jitgemm.workloads.models.weights import Weight

# Servers cut layers of these names in these ways, whatever transformers' plan has for them.
_ALONG_N = r"(q|k|v|qkv|q_b|kv_b|gate|up|gate_up)_proj|qkv|(linear_)?fc1|in_proj(_\w+)?|c_attn|c_fc"
_ALONG_K = r"(o|out|down|c)_proj|(linear_)?fc2"

_ALWAYS_FUSED = ("qkv_proj", "gate_up_proj", "fused_qkv_a_proj")  # the rest differ among servers
_KEYS_AND_VALUES = ("k_proj", "v_proj")


def layers_of(weights: Sequence[Weight], tp: int, ep: int) -> list[Layer]:
    """Equal layers are listed once, with all their modules."""
    families: dict[str, list[Weight]] = {}
    for weight in weights:
        families.setdefault(weight.parent, []).append(weight)
    if tp > 1:
        _check_planned(weights, tp)
    modules: dict[Layer, list[str]] = {}
    for siblings in families.values():
        for layer in _in_tower(siblings, tp) if siblings[0].is_in_tower else _of_module(siblings, tp, ep):
            modules.setdefault(layer._replace(modules=()), []).extend(layer.modules)
    return [layer._replace(modules=tuple(dict.fromkeys(paths))) for layer, paths in modules.items()]


def _axis(weight: Weight) -> str | None:
    name, style = weight.layer.name, weight.style or ""
    if weight.layer.kind != "dense" or (name.startswith("gate_") and not weight.layer.gate):
        return None
    if re.fullmatch(_ALONG_N, name):
        return "n"
    if re.fullmatch(_ALONG_K, name) or "rowwise" in style or (name == "proj" and weight.parent.endswith("attn")):
        return "k"
    return "n" if "colwise" in style else None


def _check_planned(weights: Sequence[Weight], tp: int) -> None:
    """In an attention or an MLP that is cut, the layers with no rule are whole on every rank, as MLA's first are."""
    blocks: dict[str, list[Weight]] = {}
    for weight in weights:
        found = re.match(r".*?\.\d+\.[^.]+(?=\.)", weight.path)
        if found and weight.layer.kind == "dense" and not weight.is_in_tower:
            blocks.setdefault(found[0], []).append(weight)
    for block, members in blocks.items():
        if not {"n", "k"} <= set(map(_axis, members)):
            raise ArgumentError(
                f"transformers has no plan that cuts {block} among tp = {tp} ranks, so a rank's shapes are not known; "
                "leave tp out, or record a run with JITGEMM_RECORD"
            )


def _in_tower(siblings: Sequence[Weight], tp: int) -> Iterator[Layer]:
    """Servers cut a tower or keep it whole, as their settings say."""
    layers = list(_of_module(siblings, 1, 1))
    with contextlib.suppress(ArgumentError):
        layers += list(_of_module(siblings, tp, 1))
    return (layer._replace(name=f"tower {layer.name}") for layer in layers)


def _of_module(siblings: Sequence[Weight], tp: int, ep: int) -> Iterator[Layer]:
    by_name = {weight.layer.name: weight for weight in siblings}
    cut = [layer for weight in siblings for layer in _cut(weight, by_name, tp, ep)]
    parts = {layer.name: layer for layer in cut}
    if "k_proj" in parts:  # where one weight gives both the keys and the values, servers load it twice
        parts.setdefault("v_proj", parts["k_proj"])
    apart: set[str] = set()
    for whole, names in FUSED:
        if all(name in parts for name in names) and len({parts[name].k for name in names}) == 1:
            yield fused(whole, [parts[name] for name in names])
            apart.update(names if whole in _ALWAYS_FUSED else ())
    for layer in cut:
        if layer.layout == "row":  # servers transpose it as they load it
            yield from (layer._replace(layout="col"), layer._replace(is_served=False))
        else:
            yield layer._replace(is_served=False) if layer.name in apart else layer


def _cut(weight: Weight, siblings: dict[str, Weight], tp: int, ep: int) -> Iterator[Layer]:
    layer, axis = weight.layer, _axis(weight)
    if layer.kind == "head":
        yield from head(layer, tp)
    elif layer.kind == "expert":
        yield from _experts(weight, tp, ep)
    elif axis == "k":
        yield from summed_over_ranks(layer._replace(k=share(f"the K of {weight.path}", layer.k, tp)), tp)
    elif axis != "n" or tp == 1:
        yield layer
    elif layer.name == "qkv_proj" and "o_proj" in siblings:
        q = siblings["o_proj"].layer.k
        yield layer._replace(n=_heads(weight, q, tp) + 2 * _heads(weight, (layer.n - q) // 2, tp, may_copy=True))
    elif layer.name in ("q_proj", *_KEYS_AND_VALUES):
        yield layer._replace(n=_heads(weight, layer.n, tp, may_copy=layer.name in _KEYS_AND_VALUES))
    else:
        yield layer.with_width(share(f"the width of {weight.path}", layer.width, tp))


def _heads(weight: Weight, rows: int, tp: int, may_copy: bool = False) -> int:
    """The rows of a rank's heads. With more ranks than heads of keys and values, each rank has a copy of one."""
    if not weight.head_dim or rows % weight.head_dim:
        return share(f"the width of {weight.path}", rows, tp)
    heads = rows // weight.head_dim
    is_copied = may_copy and tp % heads == 0
    return weight.head_dim * (1 if is_copied else share(f"the number of heads in {weight.path}", heads, tp))


def _experts(weight: Weight, tp: int, ep: int) -> Iterator[Layer]:
    whole, name = weight.layer, f"the width of {weight.path}"
    cuts = cuts_of_experts(whole.groups, tp, ep)
    layer = whole._replace(groups=ceil_div(whole.groups, ep), top_k=None)
    if layer.name.endswith("down_proj"):
        yield from summed_over_ranks(layer._replace(k=share(name, layer.k, cuts)), cuts)
        return
    if cuts > 1 and not whole.hidden_act:
        raise ArgumentError(f"jitgemm does not know how tp = {tp} cuts {weight.path}; pass an ep as large as tp")
    yield (layer := layer.with_width(share(name, layer.width, cuts)))
    if whole.top_k:
        yield whole_layer(layer, whole.top_k, whole.groups)
