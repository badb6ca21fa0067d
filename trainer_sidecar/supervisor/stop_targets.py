"""Chooses which processes below a worker get the stop signal.

The worker itself may be a shell or a wrapper such as `conda run`, which would not forward the signal. A data loader's
workers must not get it, since they have to stay alive until the checkpoint is saved. So the signal goes to the first of
these that exists:

1. the processes that are in a `Training` block or a framework's callback
2. the processes that have joined a process group or stepped an optimizer, or their parent if only that has a handler
3. the topmost Python scripts, preferring those with a handler
4. the topmost other programs with a handler
5. the worker
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trainer_sidecar import procfs
from trainer_sidecar.protocol.telemetry_file import RankCertainty, read_heartbeat
from trainer_sidecar.supervisor.processes import Process, descendants, is_python, scan

_SHELL = re.compile(r"(a|ba|da|k|z)?sh")
_HELPER = re.compile(r"from multiprocessing\.(resource_tracker|forkserver)")
_WORKER = re.compile(r"from multiprocessing\.spawn")


@dataclass(frozen=True)
class Candidate:
    pid: int
    parent: int
    argv: tuple[str, ...]
    is_python: bool = True
    has_handler: bool = False
    evidence: RankCertainty = RankCertainty.NONE


def find(root: int, session_pids: Collection[int], rank_file_prefix: str, signal_number: int) -> list[int]:
    """Return the pids to signal for the worker whose pid is `root`."""
    processes = scan()
    tree = [each for each in processes if each.pid == root] + list(descendants(processes, root))
    if training := [each.pid for each in tree if each.pid in session_pids]:
        return training
    return choose([_describe(each, rank_file_prefix, signal_number) for each in tree]) or [root]


def choose(tree: Sequence[Candidate]) -> list[int]:
    """Apply rules 2 to 4 to `tree`, in which parents come before their children."""
    by_pid = {each.pid: each for each in tree}

    def ancestors(process: Candidate) -> list[Candidate]:
        parent = by_pid.get(process.parent)
        return [parent, *ancestors(parent)] if parent else []

    pythons = [each for each in tree if each.is_python and not _HELPER.search(" ".join(each.argv))]
    wrappers = {outer.pid for each in pythons for outer in ancestors(each) if _wraps(outer, each)}
    scripts = [each for each in pythons if each.pid not in wrappers]
    if trainers := [each for each in pythons if each.evidence >= RankCertainty.TRAINS]:
        # A script that spawns its ranks may have the only handler, and tell them in a way of its own.
        handlers = (
            next((one for one in (each, *ancestors(each)) if one.has_handler and (one is each or one in scripts)), each)
            for each in trainers
        )
        return list(dict.fromkeys(each.pid for each in handlers))

    def topmost(some: Sequence[Candidate]) -> list[int]:
        return [each.pid for each in some if not any(outer in some for outer in ancestors(each))]

    def is_helper(process: Candidate) -> bool:
        """A worker of multiprocessing, or a process below a script that has imported torch, such as a logger's."""
        outers = [each for each in ancestors(process) if each in scripts]
        is_worker = _WORKER.search(" ".join(process.argv)) or any(each.argv == process.argv for each in outers)
        return bool(is_worker) or any(each.evidence for each in outers)

    programs = [each for each in tree if each.argv and not _SHELL.fullmatch(os.path.basename(each.argv[0]))]
    return (
        topmost([each for each in scripts if each.has_handler and not is_helper(each)])
        or topmost(scripts)
        or topmost([each for each in programs if each.has_handler])
    )


def _wraps(outer: Candidate, inner: Candidate) -> bool:
    """Return whether the arguments of `outer` end with those of `inner`, as a wrapper's do."""
    arguments = tuple(word for word in inner.argv[1:] if word != "-u")
    own = tuple(word for word in outer.argv[1:] if word != "-u")
    return 0 < len(arguments) < len(own) and own[-len(arguments) :] == arguments


def _describe(process: Process, rank_file_prefix: str, signal_number: int) -> Candidate:
    stat = procfs.read_stat(process.pid)
    record = read_heartbeat(f"{rank_file_prefix}-{process.pid}-{process.started}")
    return Candidate(
        process.pid,
        process.parent,
        tuple(procfs.read_text(f"/proc/{process.pid}/cmdline").rstrip("\0").split("\0")),
        is_python(process),
        stat is not None and stat.catches(signal_number),
        max(each for each in RankCertainty if each <= (max(record.evidence, 0) if record else 0)),
    )
