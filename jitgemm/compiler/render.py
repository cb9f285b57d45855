"""Renders a kernel's CUDA source."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from jitgemm.kernels.family import Kernel

if TYPE_CHECKING:
    import jinja2

_PACKAGE = Path(__file__).parent.parent

# A wheel holds the templates inside the package, and a checkout beside it.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"


def render(kernel: Kernel) -> str:
    return environment(TEMPLATES).get_template(kernel.template).render(kernel.constants)


def inputs_of(template: str) -> list[Path]:
    """The files that decide what `template` renders to."""
    folders = (TEMPLATES / "common", (TEMPLATES / template).parent)
    return [Path(__file__), *(path for folder in folders for path in sorted(folder.glob("*.cu*")))]


@functools.cache
def environment(folder: Path) -> jinja2.Environment:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
