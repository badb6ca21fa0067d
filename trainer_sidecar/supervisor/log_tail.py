"""The end of a process's stderr, without the dumps that would push its error out of a report. Pure."""

from __future__ import annotations

import re

KEPT_BYTES = 256 * 1024
_TAIL_BYTES = 3000
# After an error of CUDA's, each event that is freed repeats it.
_NATIVE_FRAME_OR_EVENT = re.compile(rb"^(\[rank\d+\]: ?)?(frame #\d+: .*|\[W.*\(function ~CUDAEvent\))\n", re.MULTILINE)
# faulthandler's. Of the thread that crashed, the innermost frames stay.
_OTHER_THREAD = re.compile(rb"^Thread 0x[0-9a-f]+.*:\n(  .*\n)*\n?|^Extension modules: .*\n", re.MULTILINE)
_CURRENT_THREAD = re.compile(rb"^(Current thread.*:\n(?:  .*\n){8})(?:  .*\n)+", re.MULTILINE)
# torchrun's own traceback, and its list of the ranks that it ended. The root cause stays.
_TORCHRUN = re.compile(
    rb"^Traceback \(most recent call last\):\n(  .*\n)+torch\.distributed\.elastic\.[\w.]+\.ChildFailedError: *\n"
    rb"(.*\n)*?(?=Root Cause \(first observed failure\))",
    re.MULTILINE,
)


def cut(output: bytes) -> str:
    output = _TORCHRUN.sub(b"", output)
    output = _CURRENT_THREAD.sub(rb"\1", _OTHER_THREAD.sub(b"", _NATIVE_FRAME_OR_EVENT.sub(b"", output)))
    return output[-_TAIL_BYTES:].decode(errors="replace")
