"""Which processes get a rank's stop signal. A shell or a wrapper such as `conda run` would not pass it on."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trainer_sidecar.protocol import rank_file as sheets
from trainer_sidecar.protocol.rank_file import RankEvidence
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
    standing: RankEvidence = RankEvidence.NONE


def find(root: int, known: Collection[int], sheet_prefix: str, number: int) -> list[int]:
    """`known` are the processes that are in `Training`, which needs the signal in each."""
    processes = scan()
    tree = [each for each in processes if each.pid == root] + list(descendants(processes, root))
    if training := [each.pid for each in tree if each.pid in known]:
        return training
    return choose([_describe(each, sheet_prefix, number) for each in tree]) or [root]


def choose(tree: Sequence[Candidate]) -> list[int]:
    """Pure. Parents come before their children. A loader's workers must live to see the save."""
    by_pid = {each.pid: each for each in tree}

    def above(process: Candidate) -> list[Candidate]:
        parent = by_pid.get(process.parent)
        return [parent, *above(parent)] if parent else []

    pythons = [each for each in tree if each.is_python and not _HELPER.search(" ".join(each.argv))]
    wrappers = {outer.pid for each in pythons for outer in above(each) if _names(outer, each)}
    scripts = [each for each in pythons if each.pid not in wrappers]
    if trainers := [each for each in pythons if each.standing >= RankEvidence.TRAINS]:
        # A script that spawns its ranks may have the only handler, and tell them in a way of its own.
        handlers = (
            next((one for one in (each, *above(each)) if one.has_handler and (one is each or one in scripts)), each)
            for each in trainers
        )
        return list(dict.fromkeys(each.pid for each in handlers))

    def topmost(some: Sequence[Candidate]) -> list[int]:
        return [each.pid for each in some if not any(outer in some for outer in above(each))]

    def is_helper(process: Candidate) -> bool:
        """Below a script that has torch, a process without it is a logger's or the like."""
        outers = [each for each in above(process) if each in scripts]
        is_worker = _WORKER.search(" ".join(process.argv)) or any(each.argv == process.argv for each in outers)
        return bool(is_worker) or any(each.standing for each in outers)

    programs = [each for each in tree if each.argv and not _SHELL.fullmatch(os.path.basename(each.argv[0]))]
    return (
        topmost([each for each in scripts if each.has_handler and not is_helper(each)])
        or topmost(scripts)
        or topmost([each for each in programs if each.has_handler])
    )


def _names(outer: Candidate, inner: Candidate) -> bool:
    """Say whether a command line ends with that of a process below it, as a wrapper's does."""
    arguments = tuple(word for word in inner.argv[1:] if word != "-u")
    own = tuple(word for word in outer.argv[1:] if word != "-u")
    return 0 < len(arguments) < len(own) and own[-len(arguments) :] == arguments


def _describe(process: Process, sheet_prefix: str, number: int) -> Candidate:
    caught = re.search(r"^SigCgt:\s*(\w+)", _read(process.pid, "status"), re.MULTILINE)
    sheet = sheets.read_heartbeat(f"{sheet_prefix}-{process.pid}-{process.started}")
    return Candidate(
        process.pid,
        process.parent,
        tuple(_read(process.pid, "cmdline").rstrip("\0").split("\0")),
        is_python(process),
        bool(caught and int(caught[1], 16) >> (number - 1) & 1),
        max(each for each in RankEvidence if each <= (max(sheet.evidence, 0) if sheet else 0)),
    )


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
