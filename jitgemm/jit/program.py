"""`Program`: anyone's Jinja2 CUDA, specialised, compiled, cached and launched."""

import functools
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from jitgemm import process
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver, streams
from jitgemm.jit import modules
from jitgemm.jit.arguments import Arguments
from jitgemm.jit.build import Build
from jitgemm.jit.cache.fetch import fetch, missed
from jitgemm.jit.launcher import Launcher
from jitgemm.jit.modules import Function
from jitgemm.jit.signature import Parameter, parameters_in
from jitgemm.jit.template import Template
from jitgemm.spec import checks
from jitgemm.spec.config import Triple
from jitgemm.spec.target import Target
from jitgemm.text import shown, times

Extents = int | Sequence[int]

_MAX_THREADS, _MAX_CLUSTER = 1024, 8
_ENTRY = re.compile(r"[A-Za-z_][\w:]*(?:<[\w:<>, *-]*>)?", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class CompiledProgram:
    """What `Program.compile` built, or found in the cache."""

    key: str
    arch: str
    registers: int
    cached: bool
    cubin: bytes = field(repr=False)


class Program:
    """A CUDA kernel of your own, which shares the GEMMs' cache and their rule for `sm_count`.

    Args:
        source: Jinja2 text, or the `Path` of a file. A file may include others beside it. All are read now.
        entry: The name of the `__global__` function.
        constants: The template's variables: numbers, text, None, and lists, tuples and dicts of them.
    """

    def __init__(
        self, source: str | os.PathLike[str] | Template, entry: str, *, constants: Mapping[str, Any] | None = None
    ) -> None:
        if isinstance(source, str) and "{" not in source:
            raise ArgumentError(f"source is {shown(source)}, which is not CUDA; give a file as a pathlib.Path")
        if not isinstance(source, str | os.PathLike | Template):
            raise ArgumentTypeError(f"source must be text or a Path, not {shown(source)}")
        if not isinstance(entry, str) or not _ENTRY.fullmatch(entry):
            raise ArgumentError(f"entry must be the name of a __global__ function, not {shown(entry)}")
        if not isinstance(constants := constants or {}, Mapping) or not all(type(name) is str for name in constants):
            raise ArgumentTypeError(f"constants must map names to values, not {shown(constants)}")
        if not isinstance(source, Template):  # jitgemm's own constants are plain, and a copy would slow a disk hit
            source = Template(source if isinstance(source, str) else Path(source))
            constants = {name: _plain(name, value) for name, value in constants.items()}
        self._template, self._entry, self._constants = source, entry, constants

    def __repr__(self) -> str:
        return f"<Program {self._entry} of {self._template.name}>"

    def render(self) -> str:
        """The CUDA source, with the constants filled in."""
        return self._template.render(self._constants)

    def compile(self, target: str | None = None) -> CompiledProgram:
        """Puts the kernel in the disk cache, even after `freeze`. With a `target`, such as "h100", no GPU is needed."""
        is_arch = isinstance(target, str) and re.fullmatch("sm_[0-9]+a?", target)  # no count of SMs is compiled in
        build = self.build_for(driver.target_named(f"{target}:1" if is_arch else target).arch)
        entry, compiled, _ = fetch(build)
        registers = entry.about["registers"]
        return CompiledProgram(
            key=build.key, arch=build.arch, registers=registers, cached=not compiled, cubin=entry.cubin
        )

    def launch(
        self,
        *arguments: Any,
        grid: Extents | None = None,
        block: Extents,
        cluster: Extents = 1,
        shared_bytes: int = 0,
        sm_count: int | None = None,
        stream: Any = None,
    ) -> None:
        """Queues the kernel. The first array decides the GPU and, by default, the stream.

        Args:
            arguments: For a pointer, a GPU array, an address or None. Otherwise a number, a `TensorMap`, or a struct's
                bytes. An array passes its address alone, so give the kernel any strides that it needs.
            grid: CTAs. Without it the launch is persistent: whole clusters along x, as many as can run at once.
            block: Threads in a CTA.
            cluster: CTAs in a cluster.
            shared_bytes: Dynamic shared memory for each CTA.
            sm_count: The most SMs that the launch may use. A `grid` must not have more CTAs than this.
        """
        stream = None if stream is None else streams.stream_handle(stream)
        arrays = Arguments(self._entry, arguments, stream)
        shape = (
            None if grid is None else _extents("grid", grid, 0),
            _extents("block", block, 1),
            _extents("cluster", cluster, 1),
            checks.integer("shared_bytes", shared_bytes, 0),
            None if sm_count is None else checks.integer("sm_count", sm_count, 1),
        )
        key = (self, arrays.device, shape)
        launcher, parameters = process.current.calls.get(key, self._prepare, arrays.device, *shape)
        packed = arrays.pack(parameters)
        if shape[0] is None or 0 not in shape[0]:
            launcher.launch_with(packed, arrays.stream)
            arrays.launched(parameters)

    def build_for(self, arch: str, **details: Any) -> Build:
        """For jitgemm's own use. `details` are further fields of the build."""
        return Build(self._template, self._entry, self._constants, arch, **details)

    def function_on(self, device: int, threads: int) -> Function:
        """For jitgemm's own use. It is loaded, for a `Launcher` that checks no arguments."""
        target = driver.device(device).target
        build = self.build_for(target.arch)
        symbol = modules.module_of(build, device, functools.partial(self._missed, target)).symbols[0]
        return Function(build, symbol, (threads, 1, 1), (1, 1, 1), 0)

    def _prepare(
        self, device: int, grid: Triple | None, block: Triple, cluster: Triple, shared_bytes: int, sm_count: int | None
    ) -> tuple[Launcher, list[Parameter]]:
        target = driver.device(device).target
        checks.integer("the number of threads in block", prod(block), 1, _MAX_THREADS)
        checks.integer(f"on {target.arch}, cluster", prod(cluster), 1, _MAX_CLUSTER if target.capability >= 90 else 1)
        checks.integer(f"on {target.arch}, shared_bytes", shared_bytes, 0, target.smem_per_cta())
        sm_cap = sm_count if sm_count and sm_count < target.sm_count else None
        if grid and any(ctas % size for ctas, size in zip(grid, cluster, strict=True)):
            raise ArgumentError(f"grid counts CTAs, so {times(grid)} must be a multiple of cluster, {times(cluster)}")
        if sm_cap and prod(grid or cluster) > sm_cap:
            advice = "leave grid out, and loop over the work" if grid else "use a smaller cluster"
            raise ArgumentError(f"{prod(grid or cluster)} CTAs could take more SMs than sm_count={sm_cap}; {advice}")
        build = self.build_for(target.arch)
        symbol, facts = modules.module_of(build, device, functools.partial(self._missed, target)).symbols
        function = Function(build, symbol, block, cluster, shared_bytes)
        return Launcher(function, device, sm_cap, grid=grid), parameters_in(facts)

    def _missed(self, target: Target) -> None:
        missed(f"the program {self._entry}")


def _extents(name: str, value: Extents, least: int) -> Triple:
    if not isinstance(given := value, (tuple, list)):
        return checks.integer(name, value, least, 2**31 - 1), 1, 1
    if not 1 <= len(given) <= 3:
        raise ArgumentError(f"{name} must be one to three integers, not {shown(value)}")
    x, y, z, *_ = *[checks.integer(name, extent, least, 2**31 - 1) for extent in given], 1, 1
    return x, y, z


def _plain(name: str, value: Any) -> Any:
    """A copy whose `repr` tells all that a template can see of it, as the key needs."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {_plain(name, key): _plain(name, item) for key, item in value.items()}
    if hasattr(value, "_asdict"):  # a named tuple, whose fields Jinja2 finds in a dict too
        return _plain(name, value._asdict())
    if isinstance(value, list | tuple):
        items = [_plain(name, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, numbers.Real):  # such as NumPy's
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise ArgumentTypeError(
        f"the constant {name} holds a value of type {type(value).__name__}; use numbers, text, lists and dicts"
    )
