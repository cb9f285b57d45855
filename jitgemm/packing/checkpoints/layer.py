"""One layer's tensors, which become fields only once their dtypes and shapes have been checked."""

from collections.abc import Callable, Collection, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from jitgemm.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from jitgemm.packing.fields import Field, Quantised, Tensor
from jitgemm.spec import checks
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import Shape
from jitgemm.spec.packing import WHOLE_ROW
from jitgemm.spec.traits import MAX_EXTENT
from jitgemm.text import shown

WORDS = ("int32",)


class Groups(NamedTuple):
    """Which of the scales along K each column takes."""

    held: int  # how many the tensors must have
    length: int
    skipped: int = 0
    of_column: Any = None


class Layer:
    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._arrays = {name: array for name, array in tensors.items() if array is not None}
        self.names = [name for name in self._arrays if isinstance(name, str)]

    def tensor(self, name: str, dtypes: Collection[str]) -> Tensor:
        if (tensor := Tensor.of(name, self._array(name))).dtype not in dtypes:
            raise ArgumentTypeError(f"{name} must be {' or '.join(dtypes)}, but is {tensor.dtype}")
        return tensor

    def matrix(self, name: str, dtypes: Collection[str]) -> Shape:
        """The shape of the tensor that gives the weight's own."""
        shape = self.tensor(name, dtypes).shape
        if len(shape) not in (2, 3) or 0 in shape:
            raise ArgumentError(f"{name} must be a matrix, or one for each expert, but has shape {list(shape)}")
        return shape

    def values(self, name: str) -> Any:
        """A small tensor, in NumPy."""
        array = self._array(name)
        if not hasattr(array, "tolist") and not isinstance(array, list | tuple):
            raise ArgumentTypeError(f"{name} is read on the CPU, so it must be a torch, CuPy, JAX or NumPy array")
        return np.array(array.tolist() if hasattr(array, "tolist") else array)

    def field(
        self, name: str, dtypes: Collection[str], shape: Shape, axes: str, *, groups: Groups | None = None, **how: Any
    ) -> Field:
        """A matrix with these `axes` for a weight of `shape`, after any experts. `how` is the rest of the field."""
        *experts, n, k = shape
        checks.integer("each of the weight's sizes", max(shape), 1, MAX_EXTENT)
        if groups:
            how |= {"columns_per_element": groups.length, "skipped": groups.skipped}
        field = Field(tensor := self.tensor(name, dtypes), "e" * len(experts) + axes, **how)
        along_k = groups.held if groups else ceil_div(k, field.columns_per_element)
        extents = {"n": ceil_div(n, field.rows_per_element), "k": along_k}
        if tensor.shape != (wanted := (*experts, *(extents[axis] for axis in axes))):
            raise ArgumentError(
                f"{name} must have shape {list(wanted)} for a weight of {list(shape)} with this config, but has "
                f"{list(tensor.shape)}"
            )
        return field

    def codes(self, name: str, dtypes: Collection[str], shape: Shape, axes: str, count: int = 1) -> Field:
        """Each element holds `count` neighbours along K."""
        return self.field(name, dtypes, shape, axes, columns_per_element=count, packed_axis="k")

    def by_row(self, name: str, dtypes: Collection[str], shape: Shape, **how: Any) -> Field:
        """One value, one for each expert, or one for each row, as in layers that were concatenated."""
        tensor, (*experts, n, _) = self.tensor(name, dtypes), shape
        if prod(tensor.shape) == 1:
            return Field(tensor, "-" * len(tensor.shape), **how)
        lead = "e" * len(experts)
        for rest, axes in {(): "", (1,): "-", (1, 1): "--", (n,): "n", (n, 1): "n-"}.items():
            if tensor.shape == (*experts, *rest):
                return Field(tensor, lead + axes, **how)
        raise ArgumentError(
            f"{name} must have one value{' in all, one for each expert,' * len(experts)} or one for each row of "
            f"{list(shape)}, but has shape {list(tensor.shape)}; to fuse layers that have their own, pass a list"
        )

    def groups(self, name: str, shape: Shape, size: int, scales: str, held: int, may_be_unsorted: bool) -> Groups:
        """Follows the index `name`, if the layer has one. The tensor `scales` holds `held` groups."""
        *experts, _, k = shape
        plain = groups_of(k, size)
        if name not in self.names or not (index := self.values(name)).size:
            return plain
        if index.dtype.kind != "i":
            raise ArgumentTypeError(f"{name} must hold integers")
        if index.shape != (*experts, k):
            raise ArgumentError(f"{name} must have shape {[*experts, k]}, but has {list(index.shape)}")
        first, columns = int(index.flat[0]), np.arange(k)
        is_plain = first >= 0 and (index - first == columns // plain.length).all()
        if is_plain and held == plain.held:  # a shard's index may still count from the whole layer's first group
            return plain
        if index.min() < 0 or index.max() >= held:
            raise ArgumentError(
                f"{name} runs from {index.min()} to {index.max()}, but {scales} has {held} groups; a shard of an "
                "act-order layer keeps all the scales"
            )
        if is_plain:
            return Groups(held, plain.length, first)
        if experts:
            raise UnsupportedError(f"{name} reorders the experts' columns, which is not covered; pack each by itself")
        starts_inside = plain.length - np.count_nonzero(index == first)
        is_sorted = starts_inside > 0 and (index - first == (columns + starts_inside) // plain.length).all()
        if not is_sorted and not may_be_unsorted:
            raise ArgumentError(f"{name} is not in groups of {plain.length}, but the config says there is no act-order")
        return Groups(held, 1, of_column=index)

    def need_index(self, name: str, setting: str) -> None:
        if name not in self.names or not self.values(name).size:
            raise ArgumentError(f"the config sets {setting}, but tensors has no {name}")

    def _array(self, name: str) -> Any:
        if name not in self._arrays:
            raise ArgumentError(f"tensors has no {name}; it has {shown(self.names)}")
        return self._arrays[name]


def groups_of(k: int, size: int) -> Groups:
    length = k if size == WHOLE_ROW else size
    return Groups(ceil_div(k, length), length)


def check_whole(groups: Groups, k: int, name: str) -> None:
    """For formats that have no short last group, where one means that a shard was cut inside a group."""
    if groups.held > 1 and k % groups.length:
        raise ArgumentError(f"{name} has K = {k}, but a layer or its shard must be whole groups of {groups.length}")


def only_reading(key: str, readers: Mapping[str, Callable[[], Quantised]]) -> Quantised:
    """A config chooses a layer's scheme by its module's name, which is not given. The tensors must fit just one."""
    readings: dict[str, Quantised] = {}
    reasons = []
    for name, read in readers.items():
        try:
            readings[name] = read()
        except (ArgumentError, ArgumentTypeError) as error:
            if len(readers) == 1:
                raise
            reasons.append(f"\n  {name}: {error}")
    if not readings:
        raise ArgumentError(f"the tensors fit none of the schemes in {key}{''.join(reasons)}")
    first, *others = readings.values()
    # Equal readings hold the very same arrays, so tuples compare them by identity.
    if any(first._replace(group_of_column=None) != other._replace(group_of_column=None) for other in others):
        raise ArgumentError(
            f"the tensors fit several schemes in {key}, which read them differently: {', '.join(readings)}; pass a "
            "config with just this layer's"
        )
    return first
