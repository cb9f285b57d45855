"""Reads a module's `forward` for projections that one GEMM could serve, such as an attention's Q, K and V.

Two things must hold. The projections take the same tensor, with nothing between the calls that could write it. And
each result is split into heads at once, which works as well on a slice of a wider product's columns.
"""

import ast
import functools
import inspect
import textwrap
from collections import Counter
from collections.abc import Collection
from typing import Any, cast

_READS = ("shape", "size", "dtype", "device")
_SPLITS, _TURNS = ("view", "reshape"), ("transpose", "permute")


@functools.cache
def shared_projections(forward: Any, layers: frozenset[str], norms: frozenset[str]) -> tuple[str, ...]:
    """The longest run of `layers`, in the order of their calls. `norms` are the submodules that only read an input."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(forward))).body
    except (OSError, TypeError, SyntaxError, ValueError):  # a class from a prompt or a notebook may have no source
        return ()
    return _Reader(function, layers, norms).longest_run() if isinstance(function, ast.FunctionDef) else ()


class _Reader:
    def __init__(self, function: ast.FunctionDef, layers: Collection[str], norms: Collection[str]) -> None:
        self._function, self._norms = function, norms
        self._parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
        self._blocks: dict[ast.AST, list[ast.stmt]] = {
            statement: block
            for node in ast.walk(function)
            if isinstance(node, (ast.FunctionDef, ast.If))
            for block in (node.body, getattr(node, "orelse", []))
            for statement in block
        }
        uses = Counter(map(_member, ast.walk(function)))
        calls = [node for node in ast.walk(function) if isinstance(node, ast.Call) and _member(node.func) in layers]
        calls = [node for node in calls if uses[_member(node.func)] == 1 and _input_of(node) and self._is_split(node)]
        self._calls = sorted(calls, key=lambda node: (node.lineno, node.col_offset))

    def longest_run(self) -> tuple[str, ...]:
        count = len(self._calls)
        runs = [self._calls[first:end] for first in range(count) for end in range(first + 2, count + 1)]
        return tuple(str(_member(call.func)) for call in max(filter(self._shares_input, runs), key=len, default=[]))

    def _statement_of(self, node: ast.AST) -> ast.stmt:
        return node if isinstance(node, ast.stmt) else self._statement_of(self._parents[node])

    def _shares_input(self, calls: list[ast.Call]) -> bool:
        statements, name = [self._statement_of(call) for call in calls], _input_of(calls[0])
        block = self._blocks.get(statements[0], [])
        if any(each not in block for each in statements) or any(_input_of(call) != name for call in calls):
            return False
        for statement in block[block.index(statements[0]) : block.index(statements[-1]) + 1]:
            if not isinstance(statement, ast.Assign) or not all(map(_target_is_name, statement.targets)):
                return False
            for node in ast.walk(statement):
                if isinstance(node, (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension, ast.NamedExpr)):
                    return False
                if isinstance(node, ast.Call) and node not in calls and not self._only_reads(node):
                    return False
                if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
                    return False
        return True

    def _only_reads(self, call: ast.Call) -> bool:
        method = call.func.attr if isinstance(call.func, ast.Attribute) else None
        return method in self._norms if _member(call.func) else method in (*_READS, *_SPLITS, *_TURNS, "contiguous")

    def _is_split(self, value: ast.AST, has_heads: bool = False) -> bool:
        """Follows a result until it is [batch, tokens, heads, size] with its axes turned, and so strided anyway."""
        user = self._user_of(value)
        if isinstance(user, ast.Call) and _member(user.func) in self._norms:
            return self._is_split(user, has_heads)
        if not (isinstance(user, ast.Attribute) and isinstance(call := self._parents[user], ast.Call)):
            return False
        if has_heads:
            return user.attr in _TURNS
        return user.attr in _SPLITS and self._is_by_head(call.args) and self._is_split(call, True)

    def _user_of(self, value: ast.AST) -> ast.AST | None:
        """The node that takes the value. Through a variable, it is the only one in the next statement to name it."""
        holder = self._parents[value]
        parent = self._parents[holder] if isinstance(holder, ast.Tuple) else holder
        if not isinstance(parent, ast.Assign):
            return holder
        block, (target, *others) = self._blocks.get(parent, [parent]), parent.targets
        if isinstance(holder, ast.Tuple):
            if not isinstance(target, ast.Tuple) or len(target.elts) != len(holder.elts):
                return None
            target = dict(zip(holder.elts, target.elts, strict=True))[cast(ast.expr, value)]
        if others or not isinstance(target, ast.Name):
            return None
        for statement in block[block.index(parent) + 1 :]:
            if uses := [each for each in ast.walk(statement) if self._takes(each, target.id)]:
                # The variable must not be left holding the slice for later code.
                is_replaced = isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == target.id
                everywhere = sum(self._takes(each, target.id) for each in ast.walk(self._function))
                return self._parents[uses[0]] if len(uses) == 1 and (is_replaced or everywhere == 1) else None
        return None

    def _takes(self, node: ast.AST, name: str) -> bool:
        is_loaded = isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)
        return is_loaded and getattr(self._parents[node], "attr", None) not in _READS

    def _is_by_head(self, sizes: list[ast.expr]) -> bool:
        """Whether the sizes are the leading ones and two more, rather than ones that run across rows."""
        if len(sizes) != 1:
            return len(sizes) == (3 if sizes and isinstance(sizes[0], ast.Starred) else 4)
        shape = sizes[0].value if isinstance(sizes[0], ast.Starred) else sizes[0]
        if isinstance(shape, ast.Name):
            assignments = [node for node in ast.walk(self._function) if isinstance(node, ast.Assign)]
            values = [node.value for node in assignments if ast.unparse(node.targets[0]) == shape.id]
            return bool(values) and all(isinstance(each, ast.Tuple) and self._is_by_head(each.elts) for each in values)
        return isinstance(shape, ast.Tuple) and len(shape.elts) > 1 and self._is_by_head(shape.elts)


def _member(node: ast.AST) -> str | None:
    """The name in `self.name`."""
    is_member = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
    return node.attr if is_member else None  # type: ignore[attr-defined]


def _input_of(call: ast.Call) -> str | None:
    return call.args[0].id if len(call.args) == 1 and isinstance(call.args[0], ast.Name) and not call.keywords else None


def _target_is_name(target: ast.expr) -> bool:
    return all(map(_target_is_name, target.elts)) if isinstance(target, ast.Tuple) else isinstance(target, ast.Name)
