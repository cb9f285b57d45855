"""Converts a model's layers in place, and gets their kernels ready."""

import gc
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

import jitgemm
from jitgemm.errors import ArgumentError, ArgumentTypeError, MissError
from jitgemm.integrations.torch.converting.change import Change
from jitgemm.integrations.torch.converting.checkpoints import Compressed
from jitgemm.integrations.torch.converting.coverage import coverage_of, last_reasons
from jitgemm.integrations.torch.converting.fusion import Fused
from jitgemm.integrations.torch.converting.norms import Norm
from jitgemm.integrations.torch.converting.stacking import is_pinned
from jitgemm.integrations.torch.converting.survey import Survey, survey
from jitgemm.integrations.torch.layer import Linear
from jitgemm.integrations.torch.served import Format, layer_options, packs
from jitgemm.process import log
from jitgemm.spec import checks
from jitgemm.spec.packing import PACKED_FORMATS, group_size_for
from jitgemm.spec.problem import Problem

Model = TypeVar("Model")

_LEAST_SHARE = 0.9  # below which it warns


def convert(
    model: Model,
    *,
    pack: str | None = None,
    group_size: int | None = None,
    fuse: bool = True,
    max_tokens: int | None = None,
    skip: str | Iterable[str] = (),
    warm: bool = True,
    **options: Any,
) -> Model:
    """Runs the layers of `model` on jitgemm, warms and preloads their kernels, and returns `model`.

    The layers stay the same objects, so state dicts, hooks and tied weights are undisturbed. A bad argument or a
    missing kernel changes none of them. `coverage` tells which were taken.

    Args:
        pack: A format of `jitgemm.pack`. The weights are packed, freed and frozen, but for tied ones.
        group_size: As for `jitgemm.pack`.
        fuse: Runs projections that share an input as one GEMM, and moves their weights side by side for that.
            Also runs RMSNorm modules through torch's fused `rms_norm`.
        constant_b: Promises that no queued work will write a weight while the model runs.
        sm_count: The most SMs that a layer may use. Without it, the kernels for every cap are made ready.
        batch_invariant: Makes a row's bits independent of the other rows.
        max_tokens: The most rows that any layer will see. Without it, the kernels for every M are made ready.
        skip: Names of layers to leave alone, with shell wildcards.
        warm: False leaves each kernel to its first call, and lets the model be anywhere, such as on the meta device.
    """
    options, format, fuse = layer_options("convert", options), _format(pack, group_size), checks.flag("fuse", fuse)
    if max_tokens is not None:
        max_tokens = checks.integer("max_tokens", max_tokens, 1)
    found = survey(model, format=format, fuse=fuse, skip=[skip] if isinstance(skip, str) else skip, options=options)
    if format:
        _check_something_packs(found, format[0])
    if checks.flag("warm", warm):
        _preload(found, max_tokens, options, may_leave=not format)
    if options["constant_b"]:  # loading the weights is queued work too
        for device in {change.like.device for change in found.changes.values() if change.like.is_cuda}:
            torch.cuda.synchronize(device)
    _apply(found, options)
    _report(found, type(model).__name__)
    return model


def _format(pack: str | None, group_size: int | None) -> Format | None:
    if pack is None:
        if group_size is not None:
            raise ArgumentError("group_size describes packed weights; pass pack too")
        return None
    return pack, group_size_for(checks.choice("pack", pack, PACKED_FORMATS), group_size, 0)


def _check_something_packs(found: Survey, format: str) -> None:
    weights = [change.like for change in found.changes.values() if "_format" in change.attributes]
    if weights and not any(packs(format, each.dtype) for each in weights):
        needed = "bf16" if format == "lossless" else "bf16 or fp16"
        raise ArgumentTypeError(f"pack={format!r} needs a model in {needed}, not {weights[0].dtype}; cast it first")


def _preload(found: Survey, max_tokens: int | None, options: dict[str, Any], may_leave: bool) -> None:
    elsewhere = [change for change in found.changes.values() if not change.like.is_cuda]
    for change in elsewhere:
        if _is_required(change) or len(elsewhere) == len(found.changes):
            raise ArgumentError(
                f"{found.names[change.module] or 'the layer'} is on {change.like.device}, where its kernels cannot be "
                "loaded; move the model to the GPU first, skip the layer, or pass warm=False"
            )
    _leave(found, elsewhere, "it is not on a GPU")

    def load(changes: Iterable[Change]) -> None:
        problems: dict[tuple[int, bool], dict[Problem, None]] = defaultdict(dict)
        for change in changes:
            for problem in change.problems:  # a convolution's rows are pixels
                problems[change.like.get_device(), change.like.dim() == 4][problem] = None
        for (device, convolves), each in problems.items():
            jitgemm.preload(list(each), device=device, m="all", max_tokens=None if convolves else max_tokens, **options)

    def miss_of(changes: Iterable[Change]) -> MissError | None:
        try:
            load(changes)
        except MissError as miss:
            return miss
        return None

    if not miss_of(found.changes.values()):
        return
    # A recording of a fused model lacks the kernels for its projections one by one.
    fusions = _alike(each for each in found.changes.values() if issubclass(each.adapter, Fused))
    ready = [each for changes in fusions if not miss_of(changes) for each in changes]
    spare = {each.module._modules[name] for each in ready for name in each.attributes["_fused"]}
    needed = [each for each in found.changes.values() if each.module not in spare]
    load(each for each in needed if _is_required(each) or not may_leave)
    for changes in _alike(each for each in needed if may_leave and not _is_required(each)):
        if miss := miss_of(changes):
            log.warning("leaving %s and the layers like it as they are: %s", found.names[changes[0].module], miss)
            _leave(found, changes, "the frozen cache lacks its kernels")
    if miss := miss_of(each for each in found.changes.values() if each.module in spare):
        log.warning("the fused projections cannot run one by one, as a hook would make them: %s", miss)


def _alike(changes: Iterable[Change]) -> Iterable[list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        groups[tuple(change.problems)].append(change)
    return groups.values()


def _is_required(change: Change) -> bool:
    """Any other layer whose kernels cannot be loaded stays as it is."""
    return change.adapter in (Linear, Compressed)


def _leave(found: Survey, changes: Iterable[Change], reason: str) -> None:
    for change in changes:
        del found.changes[change.module]
        found.left[change.module] = reason


def _apply(found: Survey, options: dict[str, Any]) -> None:
    changes = found.changes
    changes.update(found.norms)
    if any(change.adapter is Compressed for change in changes.values()):
        for module in found.names:
            if (hook := vars(module).pop("ct_decompress_hook", None)) is not None:
                hook.remove()
    for module in found.names:
        if isinstance(module, (Fused, Norm)) and module not in changes:  # from an earlier call
            module._unfuse()
    for module in list(changes):
        changes.pop(module).apply(options)
    _retry_pinned(found)


def _retry_pinned(found: Survey) -> None:
    def pinned() -> list[Fused]:
        stacks = (each for each in found.names if isinstance(each, Fused) and len(each._fused) > 1)
        return [each for each in stacks if is_pinned(each._layers())]

    if modules := pinned():
        gc.collect()  # a loader's tensors may be garbage by now
        for each in modules:
            each._settle()
    if modules := pinned():
        log.warning(
            "not fusing the projections of %s and %d other modules, since other tensors share their weights' memory, "
            "such as a state dict or a result that needs gradients; drop those and convert again, or pass fuse=False",
            found.names[modules[0]] or "the model",
            len(modules) - 1,
        )


def _report(found: Survey, kind: str) -> None:
    for module, reason in found.left.items():
        log.info("left %s as it is: %s", found.names[module], reason)
    last_reasons.update(found.left)
    table = coverage_of(found.names, found.left)
    if not table.share:
        log.warning("this %s has no linear layer that jitgemm can convert", kind)
    if table.rows and table.share < _LEAST_SHARE:
        log.warning("convert has left %.0f%% of this %s's weights:\n%s", 100 * (1 - table.share), kind, table)
    else:
        log.info("converted %.1f%% of this %s's weights", 100 * table.share, kind)
