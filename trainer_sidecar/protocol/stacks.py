"""Python stacks: what they show of a stalled rank, and how they are rendered for a report. Pure.

A rank's sampler reads its frames directly. When the sampler can't get the GIL, the supervisor parses faulthandler's
dump instead. Both then use these functions.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

MAX_CHARACTERS = 1500
MAX_DUMP_BYTES = 16 << 20  # faulthandler stops at 100 threads of 100 frames
_MAX_FRAMES = 20
_MAX_SOURCE_CHARACTERS = 160
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_TELEMETRY = f"{_PACKAGE}/telemetry/"  # whose wrappers lie between torch's frames and its native code
_OURS = (f"{_PACKAGE}/supervisor/", _TELEMETRY)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3[^/]*/|/trainer_sidecar/|/torchinductor_|^<")
_BOOTSTRAP = re.compile(r"<string>|<frozen runpy>|.*/runpy\.py")
_C10D = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/rendezvous.py")
# Only native code can be below the innermost frame, and the standard library's other `wait`s are written in Python.
_WAITS_FOR_WORK = re.compile(r"(?<!\bos)\.wait\(")
_INDUCTOR_LAUNCHERS = re.compile(r"/torch/_inductor/runtime/(static_\w+_launcher|triton_heuristics)\.py$")


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""
    module: str = ""
    names: tuple[str, ...] = ()  # of the globals and attributes that its function uses


def is_waiting(frames: Sequence[Frame], has_peers: bool) -> bool:
    """Whether the innermost frame waits for another rank. gloo's flight recorder misses sends and receives."""
    frames = [frame for frame in frames if not frame.file.startswith(_TELEMETRY)]
    if not frames:
        return False
    return frames[-1].file.endswith(_C10D) or (has_peers and bool(_WAITS_FOR_WORK.search(frames[-1].source)))


def is_synchronizing(frames: Sequence[Frame]) -> bool:
    return any(frame.function == "synchronize" and "/torch/" in frame.file for frame in frames)


def is_launching(frames: Sequence[Frame]) -> bool:
    """Whether inductor is launching a kernel. It keeps the GIL while it waits for room in the GPU's queue."""
    named = [frame for frame in frames if frame.file != "<string>"]  # it calls its launchers from generated code
    return bool(named and named[-1].function == "run" and _INDUCTOR_LAUNCHERS.search(named[-1].file))


def is_stdlib(frame: Frame) -> bool:
    return frame.module.partition(".")[0] in sys.stdlib_module_names and is_library(frame.file)


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file))


def caller(frames: Sequence[Frame]) -> str:
    """Return the innermost module outside the standard library."""
    return next((frame.module for frame in reversed(frames) if not is_stdlib(frame)), "")


def parse_dump(dump: str, thread: int) -> list[Frame]:
    """Return one thread's frames, outermost first, from what faulthandler wrote."""
    for part in dump.split("\n\n"):
        if (head := re.search(r"[Tt]hread 0x([0-9a-f]+)", part)) and int(head[1], 16) == thread:
            found = re.findall(r'^  File "(.*)", line (\d{1,10}) in (.*)$', part, re.MULTILINE)
            return [Frame(file, int(line), function) for file, line, function in reversed(found)]
    return []


def render(frames: Sequence[Frame]) -> str:
    """Return a traceback of at most `MAX_CHARACTERS`. Libraries' frames are cut first, and the script's last."""
    kept = [frame for frame in frames if not frame.file.startswith(_OURS)]
    while len(kept) > 1 and _BOOTSTRAP.fullmatch(kept[0].file):
        del kept[0]
    own = [frame for frame in kept if not is_library(frame.file)]
    pinned = own[-1:] if own and own[-1] not in kept[-_MAX_FRAMES:] else []
    kept = pinned + kept[len(pinned) - _MAX_FRAMES :]
    if len(_join(kept)) > MAX_CHARACTERS:
        kept = [frame if frame in own else frame._replace(source="") for frame in kept]
    while len(kept) > 2 and len(_join(kept)) > MAX_CHARACTERS:
        del kept[1 if kept[0] in own[-1:] else 0]
    return _join(kept)[-MAX_CHARACTERS:]


def _join(frames: Sequence[Frame]) -> str:
    return "".join(
        f'  File "{frame.file}", line {frame.line}, in {frame.function}\n'
        + (f"    {frame.source[:_MAX_SOURCE_CHARACTERS]}\n" if frame.source else "")
        for frame in frames
    )
