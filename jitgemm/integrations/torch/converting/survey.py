"""Finds what `convert` would do to a model, and changes nothing. The model may be on any device, even the meta one."""

import fnmatch
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver
from jitgemm.integrations.torch.converting import (
    attention,
    checkpoints,
    convolutions,
    dense,
    experts,
    fp8,
    fusion,
    mxfp4,
    norms,
)
from jitgemm.integrations.torch.converting.change import Change, Context, Left, class_name
from jitgemm.integrations.torch.functional import autocast_dtype
from jitgemm.integrations.torch.layer import Linear
from jitgemm.integrations.torch.operator import PLAIN
from jitgemm.integrations.torch.served import HALVES, Format
from jitgemm.planning.experts import resolve_layer
from jitgemm.planning.resolve import resolve
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem

# A quantised layer may be a torch.nn.Linear too, so those come first.
_KINDS = (checkpoints, fp8, mxfp4, experts, attention, convolutions, dense)

# Parameters with several dimensions that are added or looked up.
_NOT_MULTIPLIED = ("bias", "embed", "token", "scale", "pos_", "A_log")


class Survey(NamedTuple):
    changes: dict[Any, Change]  # by module; a module's fusion comes after its layers
    left: dict[Any, str]  # the reason, for each other module that multiplies by weights
    names: dict[Any, str]
    norms: dict[Any, Change]  # apart from the others, since they need none of our kernels

    @property
    def problems(self) -> list[Problem]:
        """All that the converted model's forward pass calls, each with an M of 1."""
        return list(dict.fromkeys(problem for change in self.changes.values() for problem in change.problems))


def survey(
    model: Any,
    *,
    format: Format | None = None,
    fuse: bool = True,
    skip: Iterable[str] = (),
    options: Mapping[str, Any] | None = None,
) -> Survey:
    """Follows the autocast and tf32 settings now in force."""
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    names = {module: name for name, module in model.named_modules()}
    parents = {child: module for module in names for child in module.children()}
    context = Context(options or {}, format, _activations_dtype(model), _tied(names), parents)
    fusable = {module: each for module in names if (each := norms.change_of(module))}
    skipped = _skipped(model, skip, fusable)
    found = Survey({}, {}, names, {module: each for module, each in fusable.items() if fuse and module not in skipped})
    for module in filter(weight_count, names):
        if is_part_of_attention(module, parents):
            continue
        try:
            if module in skipped:
                raise Left("it is skipped")
            found.changes[module] = _change_of(module, context)
        except (Left, ArgumentError, ArgumentTypeError) as reason:
            found.left[module] = str(reason)
    _leave_all_or_no_compressed_layers(found)
    for module in names if fuse else ():
        change = None if module in found.changes else fusion.change_of(module, found.changes, context)
        if change and not change.clashes():
            found.changes[module] = change
    return found


def _change_of(module: Any, context: Context) -> Change:
    change: Change | None = next(filter(None, (kind.change_of(module, context) for kind in _KINDS)), None)
    if not change:
        raise Left("it multiplies by its weights in a way of its own")
    if clashes := change.clashes():
        raise Left(f"it already has an attribute {clashes[0]}")
    if change.like.is_cuda and change.adapter is not Linear:  # some GPUs have no kernel for FP8, say
        target, options = driver.device(change.like.get_device()).target, Options(**context.options)
        for problem in change.problems:
            (resolve_layer if problem.top_k else resolve)(problem, target, options)
    return change


def is_part_of_attention(module: Any, parents: Mapping[Any, Any]) -> bool:
    """`MultiheadAttention` reads its `out_proj`'s weight and never calls it, so the two count as one layer."""
    return isinstance(parent := parents.get(module), torch.nn.MultiheadAttention) and parent.out_proj is module


def weight_count(module: Any) -> int:
    """How many of the module's own weights it multiplies by, however they are stored."""
    if class_name(module) == "transformers.Mxfp4GptOssExperts":
        return int(3 * module.num_experts * module.hidden_size * module.intermediate_size)
    if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag, torch.nn.LayerNorm, torch.nn.RMSNorm)):
        return 0
    if isinstance(module, torch.nn.utils.parametrize.ParametrizationList):
        return 0
    sizes = [getattr(module, name, None) for name in ("in_features", "out_features")]
    is_layer = isinstance(module, torch.nn.Linear) or any(
        hasattr(module, name) for name in ("qweight", "weight_packed")
    )
    if (
        is_layer
        and not any(isinstance(each, torch.nn.Linear) for each in module.children())
        and all(type(x) is int for x in sizes)
    ):
        return int(sizes[0] * sizes[1])  # type: ignore[operator]
    own = module.named_parameters(recurse=isinstance(module, torch.nn.MultiheadAttention))
    return sum(
        each.numel()
        for name, each in own
        if not torch.nn.parameter.is_lazy(each) and each.dim() > 1 and not any(x in name for x in _NOT_MULTIPLIED)
    )


def _skipped(model: Any, patterns: Iterable[str], fusable: Container[Any]) -> set[Any]:
    # A layer that is used in several places has several names, and any of them may be skipped.
    modules = model.named_modules(remove_duplicate=False)
    named = {name: each for name, each in modules if weight_count(each) or each in fusable}
    skipped = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(named, pattern)):
            raise ArgumentError(f"skip has {pattern!r}, which names no linear layer; the first are {list(named)[:3]}")
        skipped |= {named[name] for name in matches}
    attentions = (each for each in named.values() if isinstance(each, torch.nn.MultiheadAttention))
    return skipped | {each for each in attentions if each.out_proj in skipped}


def _tied(modules: Iterable[Any]) -> frozenset[int]:
    def memory(tensor: Any) -> int:
        has_memory = type(tensor) in PLAIN and tensor.layout is torch.strided
        return (has_memory and tensor.data_ptr()) or id(tensor)

    tensors = [each for module in modules for table in (module._parameters, module._buffers) for each in table.values()]
    owners = Counter(map(memory, tensors))
    return frozenset(id(each) for each in tensors if owners[memory(each)] > 1)


def _activations_dtype(model: Any) -> torch.dtype:
    """For layers whose weights do not tell it. It is the embedding's, or else that of any 16-bit tensor."""
    tables = [x for each in model.modules() if isinstance(each, torch.nn.Embedding) for x in each.parameters()]
    dtypes = [each.dtype for each in tables if each.itemsize > 1 and each.is_floating_point()]
    dtypes += [each.dtype for each in (*model.parameters(), *model.buffers()) if each.dtype in HALVES]
    return autocast_dtype(dtypes[0] if dtypes else torch.bfloat16)


def _leave_all_or_no_compressed_layers(found: Survey) -> None:
    """compressed-tensors decompresses a whole model in its first forward pass, which a layer that is left needs."""
    compressed = list(filter(checkpoints.is_compressed, found.names))
    if (blocking := next((each for each in compressed if each not in found.changes), None)) is not None:
        for module in compressed:
            if found.changes.pop(module, None):
                found.left[module] = f"the model will be decompressed for the sake of {found.names[blocking]}"
