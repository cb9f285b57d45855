"""A program for one architecture: what the cache has a key for."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jitgemm import forks
from jitgemm.errors import CompileError
from jitgemm.jit import nvrtc, signature, toolchain
from jitgemm.jit.nvrtc import Compiled
from jitgemm.jit.template import Template
from jitgemm.spec.basics import cached_property

_OF_THE_PROBE = re.compile("jitgemm_signature|in parsing name expression|errors detected")


@dataclass(frozen=True, eq=False)
class Build:
    template: Template
    entry: str
    constants: Mapping[str, Any]
    arch: str
    about: Mapping[str, Any] = field(default_factory=dict)  # for whoever lists the cache
    reads_signature: bool = True  # False where the launcher packs a parameter whose layout the source asserts
    pins_nvrtc: bool = False  # whether only the installed NVRTC's cubin will do

    @cached_property
    def key(self) -> str:
        """A hash of all that goes into the cubin, but for NVRTC's version. It needs no rendering and holds no path."""
        # Unlike JSON, repr tells a tuple from a list, as a template can.
        inputs: list[Any] = [self.template.digest, self.entry, sorted(self.constants.items()), self.arch, nvrtc.OPTIONS]
        inputs += [self.reads_signature and signature.PROBE, self.pins_nvrtc and toolchain.version_for(self.arch)]
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]

    def render(self) -> str:
        return self.template.render(self.constants)

    @forks.postponed()
    def compile(self, form: str = "CUBIN") -> Compiled:
        source = self.render()
        probe, names = (signature.PROBE, signature.expressions(self.entry)) if self.reads_signature else ("", ())
        try:
            return nvrtc.compile_source(probe + source, self.entry, self.arch, self.template.headers, names, form)
        except CompileError as error:
            if not error.source:
                raise
            own = (each for each in error.log.split("\n\n") if not _OF_THE_PROBE.search(each))
            log = self._with_origins("\n\n".join(own), source)
            raise CompileError(f"{error}:\n{log}{self._advice(error.log)}", log, source) from None

    def _with_origins(self, log: str, source: str) -> str:
        """The log with the template's lines in place of the rendered ones."""
        origins = self.template.origins(self.constants)
        if len(origins) != source.count("\n") + 1:  # a filter has changed the lines that it was given
            return log
        places = {f"{self.entry}.cu({number})": origin for number, origin in enumerate(origins, 1) if origin}
        return re.sub(rf"{re.escape(self.entry)}\.cu\(\d+\)", lambda found: places.get(found[0], found[0]), log)

    def _advice(self, log: str) -> str:
        if "could not open source file" in log:
            return "\nOnly headers beside the source can be included. NVRTC has none of the CUDA toolkit's."
        if log.startswith("__nv_name_map"):
            return f"\nThe entry, {self.entry}, must name one __global__ function of the source."
        return "\nA kernel's parameters must be values or pointers." * ("pointer to reference" in log)
