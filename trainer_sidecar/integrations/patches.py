"""Wrapping a framework's methods where its callbacks have no hook.

A wrapper goes on one object, not on its class, and is removed when the training ends. A method that is missing is an
error, so an unsupported release of the framework can't pass for a supported one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT: Any = object()


class Patches(contextlib.ExitStack):
    """A set of wrappers, all of which `close` removes."""

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper` called instead of the method, with that method as its first argument."""
        if not hasattr(owner, name):
            kind = type(owner)
            raise RuntimeError(
                f"ResilienceCallback does not support this release of {kind.__module__.partition('.')[0]}, whose "
                f"{kind.__name__} has no {name}: docs/frameworks.md names the releases that it is tested with"
            )
        self.enter_context(replaced(owner, name, functools.partial(wrapper, getattr(owner, name))))


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Set an attribute on `owner` itself for the length of the block."""
    before = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before
