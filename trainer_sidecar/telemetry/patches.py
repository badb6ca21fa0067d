"""Wraps torch's functions so that `torch.compile` neither traces our bookkeeping nor compiles it as a frame."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

Function = Callable[..., Any]


def hide(function: Function, *, with_callees: bool) -> None:
    """Keep dynamo from compiling `function` where it is called between graphs. Unlike `disable`, this costs nothing."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if with_callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)


def hide_methods(*classes: type) -> None:
    for each in classes:
        for member in vars(each).values():
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, FunctionType):
                hide(function, with_callees=True)


def replace(owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    """Put `wrap(original)` in its place. Much of this is private, so a name that this torch lacks is passed over."""
    with contextlib.suppress(Exception):
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(wrap(original))
        # By this name, pybind knows not to take the wrapper for a subclass's override and call it again.
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)  # type: ignore[attr-defined]
        hide(wrapper, with_callees=False)
        setattr(owner, name, wrapper)


def bracket(owner: Any, name: str, begin: Callable[[], bool], end: Callable[[], None]) -> None:
    """Call `begin` before a function or method, and `end` after it if `begin` asked for that."""
    is_traced = sys.modules["torch"].compiler.is_dynamo_compiling

    def wrap_function(original: Function) -> Function:
        def bracketed(*arguments: Any, **options: Any) -> Any:
            if is_traced() or not begin():
                return original(*arguments, **options)
            try:
                return original(*arguments, **options)
            finally:
                end()

        return bracketed

    def wrap_method(original: Function) -> Function:
        def bracketed(self: Any, *arguments: Any, **options: Any) -> Any:  # pybind looks for `self` too
            if is_traced() or not begin():
                return original(self, *arguments, **options)
            try:
                return original(self, *arguments, **options)
            finally:
                end()

        return bracketed

    replace(owner, name, wrap_method if isinstance(owner, type) else wrap_function)
