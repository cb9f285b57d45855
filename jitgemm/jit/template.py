"""Jinja2 CUDA with everything that it includes.

The files are found by reading the text, so a cache hit needs no Jinja2. Rendering sees only those files, so nothing
can go into a kernel that its key leaves out.
"""

import functools
import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jitgemm import forks
from jitgemm.errors import ArgumentError, CompileError
from jitgemm.spec.basics import cached_property
from jitgemm.text import clipped, shown

_JINJA_INCLUDE = re.compile(r"\{%[-+]?\s*(?:include|import|from|extends)\b(.*?)%\}", re.DOTALL)
_QUOTED = re.compile(r"""["']([^"'\n]+)["']""")
_C_INCLUDE = re.compile(r'#[ \t]*include[ \t]*["<]([^">\n]+)')
# NVRTC would read an absolute path from the disk, and a macro may stand for one.
_UNSEEN_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include(?:[ \t]*["<](?=/)|[ \t]+(?=\w))([^">\n]+)', re.MULTILINE)
_LINE_MARK = re.compile("\0([^\0]*)\0")

_TEXT_NAME = "<source>"


class Template:
    """`source` is text, or a file. Names of includes are relative to the file that has them."""

    @forks.postponed()  # Python imports a codec on first use
    def __init__(self, source: str | Path) -> None:
        self.name = _TEXT_NAME if isinstance(source, str) else source.name
        self._folder = None if isinstance(source, str) else source.parent
        self._files: dict[str, str] = {}
        self.headers: dict[str, str] = {}  # C's, by the name that `#include` gives
        self._header_paths: dict[str, str] = {}
        self._add(self.name, source if isinstance(source, str) else _read(source))
        inputs = [_own_source(), self.name, self._files, self.headers]
        self.digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()

    def render(self, constants: Mapping[str, Any]) -> str:
        source = self._render(self._environment, constants)
        for included in _UNSEEN_INCLUDE.findall("\n".join([source, *self.headers.values()])):
            if included not in self.headers:
                raise CompileError(f"there is no file {shown(included)} to #include; write its whole name in quotes")
        return source

    def origins(self, constants: Mapping[str, Any]) -> list[str]:
        """For each rendered line, the place that it came from, as `file(line)`."""
        lines = self._render(self._new_environment(marks_lines=True), constants).split("\n")
        return [(_LINE_MARK.findall(line) or [""])[-1] for line in lines]

    def _add(self, name: str, text: str) -> None:
        if "\0" in text:
            raise ArgumentError(f"{name} holds a null character; save it as UTF-8 text")
        self._files[name] = text
        for tag in _JINJA_INCLUDE.findall(text):
            for included in _QUOTED.findall(tag):
                if (other := _beside(name, included)) not in self._files and (found := self._find(other)) is not None:
                    self._add(other, found)
        self._add_headers(name, text)

    def _add_headers(self, name: str, text: str) -> None:
        for included in _C_INCLUDE.findall(text):
            if (found := self._find(path := _beside(name, included))) is None:
                continue
            if self._header_paths.setdefault(included, path) != path:
                raise ArgumentError(f"#include {shown(included)} names two different files; rename one of them")
            if included not in self.headers:
                # `#pragma once` goes by name, so a file's other names lead to its first.
                first = next(each for each, place in self._header_paths.items() if place == path)
                self.headers[included] = found if first == included else f'#include "{first}"\n'
                self._add_headers(path, found)

    def _find(self, name: str) -> str | None:
        path = (self._folder or Path()) / name
        return _read(path) if (self._folder or path.is_absolute()) and os.path.isfile(path) else None

    @forks.postponed()
    def _render(self, environment: Any, constants: Mapping[str, Any]) -> str:
        import traceback

        import jinja2

        try:
            return str(environment.get_template(self.name).render(constants))
        except Exception as error:  # a template's own expressions can raise anything
            reason = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
            if isinstance(error, jinja2.TemplateNotFound):
                advice = "write its whole name in quotes" if self._folder else "give the source as a Path"
                reason = f"there is no file {shown(error.name)} to include; if it exists, {advice}"
            elif isinstance(error, jinja2.TemplateSyntaxError):
                reason += "; if a `{{`, `{%` or `{#` is meant for CUDA, put a space after its brace"
            elif isinstance(error, jinja2.UndefinedError):
                reason += f"; the constants are {clipped(str(list(constants)))}"
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in self._files]
            place = f"{frames[-1].filename}({frames[-1].lineno})" if frames else self.name
            raise CompileError(f"{place}: {reason}") from None

    @cached_property
    def _environment(self) -> Any:
        return self._new_environment(marks_lines=False)

    @forks.postponed()
    def _new_environment(self, marks_lines: bool) -> Any:
        import jinja2
        import jinja2.ext

        class LineMarks(jinja2.ext.Extension):
            def filter_stream(self, stream: Any) -> Iterator[Any]:
                for token in stream:
                    if token.type == "data":
                        lines = enumerate(token.value.split("\n"), token.lineno)
                        text = "\n".join(f"{line}\0{stream.name}({number})\0" for number, line in lines)
                        token = token._replace(value=text)
                    yield token

        class Environment(jinja2.Environment):
            def join_path(self, template: str, parent: str) -> str:
                return _beside(parent, template)

        files = self._files
        return Environment(
            loader=jinja2.FunctionLoader(lambda name: (files[name], name, None) if name in files else None),
            extensions=[LineMarks] * marks_lines,
            finalize=lambda value: str(value).lower() if type(value) is bool else value,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )


def _beside(parent: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(parent), name))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")  # which also reads CRLF as LF
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read {shown(str(path))}: {getattr(error, 'strerror', error)}") from None


@functools.cache
def _own_source() -> str:
    """This module decides how a template renders."""
    return _read(Path(__file__))
