"""One run's profiling, as the supervisor sees it. It never touches the traces' volume, which could hold it up.

The command line that runs a rank under Nsight Systems. Pure.
"""

from __future__ import annotations

import os
import os.path
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import Diagnostic
from trainer_sidecar.protocol.profiling import (
    NSYS_REPORT_ENV,
    Mailbox,
    ProfileRequest,
    Trace,
    breaks_the_rank,
    long_flag,
    matches,
    worker_name,
)
from trainer_sidecar.supervisor.output import log

_NSYS_FAILED = Diagnostic(
    "NsysFailed",
    "nsys did not start, so torch.profiler is used. The pod's log has its error: "
    "check profiling.options, and that the folder for traces can be written to.",
)


class ProfilingMonitor:
    def __init__(self, folder: Path, order: ProfileRequest | None) -> None:
        """Once there is an order, the folder's parent is cleared of what earlier runs left."""
        self._folder = folder
        self._mailbox = Mailbox(str(folder))
        self._refused = str(folder / "refused")
        self._order: ProfileRequest | None = None
        self._steps: tuple[int, int] | None = None  # of the newest order, which may have been withdrawn
        self._has_wrapped = False
        self._problem: Diagnostic | None = None
        self.env = {constants.PROFILE_ENV: str(folder)}  # for every process that is started as a rank
        self.set_request(order)

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        """They name no rank, so that any number of pods make one event."""
        refusal = _NSYS_FAILED if self._has_wrapped and os.path.exists(self._refused) else None
        return tuple(remark for remark in (self._problem, refusal) if remark)

    def set_request(self, order: ProfileRequest | None) -> None:
        """Called at each pass."""
        if order == self._order:
            return
        try:
            if self._steps is None:
                shutil.rmtree(self._folder.parent, ignore_errors=True)
                self._folder.mkdir(parents=True)
                self._folder.chmod(0o777)  # the command may switch user
            self._steps = (order.start, order.stop) if order else self._steps
            self._mailbox.post_order(order)
        except OSError as error:
            self._problem = Diagnostic("ProfileFailed", f"The ranks can't be asked for a profile: {error.strerror}.")
        else:
            self._order, self._problem = order, None

    def command_prefix(self, rank: int, env: Mapping[str, str]) -> Sequence[str]:
        """Return the words to put before this rank's command, which then starts cold."""
        order = self._order
        if not (order and order.may_wrap and matches(order.workers, rank)):
            return ()
        if (program := shutil.which("nsys", path=env.get("PATH", os.defpath))) is None:
            return ()
        log(f"rank {rank} starts under {program}")
        self._has_wrapped = True
        return nsys_prefix(program, order, rank, str(self._folder / f"started-{rank}"), self._refused)

    def traces(self, rank_files: Sequence[str] = ()) -> tuple[Trace, ...]:
        try:
            return tuple(self._mailbox.traces(*self._steps)) if self._steps else ()
        except OSError:
            return ()


_SUFFIX = ".nsys-rep"
_FLAGS = {
    "trace": "cuda,cudnn,cublas,nvtx",
    "capture-range": "cudaProfilerApi",
    "capture-range-end": "stop",  # the default would end the rank too
    "stop-on-exit": "true",
    "cuda-graph-trace": "node",
    "sample": "none",  # needs rights that a pod seldom has
    "force-overwrite": "true",
    "wait": "primary",  # not for daemons that the rank leaves behind
}


def nsys_flags(order: ProfileRequest, rank: int) -> dict[str, str]:
    own = {long_flag(name): value for name, value in order.options.items() if not breaks_the_rank(name, value)}
    name = own.pop("output", "").replace("{worker}", worker_name(rank))
    name = name.replace("{range}", f"{order.start}-{order.stop}") or order.file_stem(rank, "%p")
    flags = {**_FLAGS, **own, "output": os.path.join(order.path, name.removesuffix(_SUFFIX)) + _SUFFIX}
    has_range = flags["capture-range"] not in ("", "none")
    flags["capture-range-end"] = (flags["capture-range-end"] or "stop") if has_range else ""
    return {flag: value for flag, value in flags.items() if value}


def nsys_prefix(nsys: str, order: ProfileRequest, rank: int, started: str, refused: str) -> list[str]:
    """Return the words before the rank's command. `started` and `refused` name files, of which one is made.

    If nsys ends without having started the rank, as it does on a flag that it doesn't know, the rank runs without it.
    """
    flags = nsys_flags(order, rank)
    report = "$$".join(map(shlex.quote, flags["output"].split("%p")))
    folder, started, refused = map(shlex.quote, (os.path.dirname(flags["output"]), started, refused))
    inner = f': >{started}; export {NSYS_REPORT_ENV}={report}; exec "$@"'
    profile = [nsys, "profile", *(f"--{flag}={value}" for flag, value in flags.items()), "/bin/sh", "-c", inner, "rtj"]
    outer = (
        f'mkdir -p {folder} && [ -w {folder} ] && {shlex.join(profile)} "$@"\n'
        f"code=$?; [ -e {started} ] && exit $code\n"
        f'true >{refused}; exec "$@"'
    )
    return ["/bin/sh", "-c", outer, "rtj"]
