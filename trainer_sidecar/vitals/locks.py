"""What a file's source says about who can hold or release a lock. Pure, but for reading the source.

A lock has no owner that could be asked. It is released only by a call of `release`, or at the end of a `with` block.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
from dataclasses import dataclass

_MAY_TAKE = re.compile(r"with\b|.*\.acquire\(")
_RELEASES = re.compile(r"\.release\b|\b__exit__\b|\benter_context\b")
_CALLS_OF_TAKING = ("acquire", "Lock", "RLock")


@dataclass(frozen=True)
class Source:
    takes: frozenset[int]  # the lines that can block only on a lock
    in_block: frozenset[int]  # the lines of all `with` blocks
    in_lock: frozenset[int]  # of those that call nothing to get their object, as in `with self._lock:`
    releases_freely: bool  # somewhere other than at the end of a block that is on a stack


def may_take(line: str) -> bool:
    """A quick test, before a file is parsed."""
    return bool(_MAY_TAKE.match(line))


@functools.lru_cache(maxsize=128)
def source_of(file: str) -> Source | None:
    text = "".join(linecache.getlines(file))
    try:
        return parse(text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def parse(text: str) -> Source:
    takes: set[int] = set()
    in_block: set[int] = set()
    in_lock: set[int] = set()
    other_calls: set[int] = set()
    releases_freely = bool(_RELEASES.search(text))
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.With):
            in_block.update(_lines(node))
            if any(not isinstance(item.context_expr, ast.Call) for item in node.items):
                in_lock.update(_lines(node))
                if node.body[0].lineno > node.lineno:
                    takes.add(node.lineno)
                releases_freely |= any(
                    isinstance(each, ast.Yield | ast.YieldFrom | ast.Await) for each in ast.walk(node)
                )
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if name == "acquire":
                takes.add(node.lineno)
            elif name not in _CALLS_OF_TAKING:
                other_calls.update(_lines(node))
    return Source(frozenset(takes - other_calls), frozenset(in_block), frozenset(in_lock), releases_freely)


def _lines(node: ast.With | ast.Call) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
