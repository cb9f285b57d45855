"""A kernel's cache key."""

import functools
import hashlib
import json

from jitgemm.compiler import nvrtc, render, toolchain
from jitgemm.kernels.family import Kernel


@functools.cache
def key_of(kernel: Kernel) -> str:
    """A hash of all that goes into the cubin, but for NVRTC's version. It needs no rendering and holds no path."""
    inputs = [sources_digest(kernel.template), kernel.template, kernel.constants, kernel.arch, nvrtc.OPTIONS]
    if kernel.pins_nvrtc:
        inputs.append(toolchain.version_for(kernel.arch))
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


@functools.cache
def sources_digest(template: str) -> str:
    digest = hashlib.sha256()
    for path in render.inputs_of(template):
        # Reading as text makes a checkout with CRLF line ends hash as it renders: the same.
        digest.update(f"{path.name}\0{path.read_text(encoding='utf-8')}\0".encode())
    return digest.hexdigest()
