"""The supervisor's part in profiling: it passes requests on, starts ranks under nsys, and reports their traces.

The ranks capture and write the traces themselves (`telemetry/profiler.py`). The supervisor never touches the traces'
volume, which could block it.
"""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import Diagnostic
from trainer_sidecar.protocol.profiling import (
    NSYS_REPORT_ENV,
    ProfileRequest,
    Trace,
    breaks_the_rank,
    long_flag,
    matches,
    worker_name,
    write_request,
)
from trainer_sidecar.protocol.telemetry_file import RecentTraces, read_message
from trainer_sidecar.supervisor.output import log

_REPORT_SUFFIX = ".nsys-rep"
_DEFAULT_NSYS_FLAGS = {
    "trace": "cuda,cudnn,cublas,nvtx",
    "capture-range": "cudaProfilerApi",
    "capture-range-end": "stop",  # the default would end the rank too
    "stop-on-exit": "true",
    "cuda-graph-trace": "node",
    "sample": "none",  # needs rights that a pod seldom has
    "force-overwrite": "true",
    "wait": "primary",  # not for daemons that the rank leaves behind
}
_NSYS_FAILED = Diagnostic(
    "NsysFailed",
    "nsys did not start, so torch.profiler is used. The pod's log has its error: "
    "check profiling.options, and that the folder for traces can be written to.",
)


class ProfilingMonitor:
    """Passes one attempt's requests on to its ranks, and collects their traces."""

    def __init__(self, folder: Path, request: ProfileRequest | None) -> None:
        """With the first request, the folder's parent is cleared of what earlier attempts left."""
        self._folder = folder
        self._traces: dict[str, tuple[Trace, ...]] = {}  # by telemetry file
        self._refused = str(folder / "refused")
        self._request: ProfileRequest | None = None
        self._steps: tuple[int, int] | None = None  # of the newest request, which may have been withdrawn
        self._has_used_nsys = False
        self._problem: Diagnostic | None = None
        self.env = {constants.PROFILE_ENV: str(folder)}  # for every process that is started as a rank
        self.set_request(request)

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        """These name no rank, so that any number of pods make one event."""
        refusal = _NSYS_FAILED if self._has_used_nsys and os.path.exists(self._refused) else None
        return tuple(warning for warning in (self._problem, refusal) if warning)

    def set_request(self, request: ProfileRequest | None) -> None:
        """Publish `request` for the ranks if it has changed. None withdraws the last one."""
        if request == self._request:
            return
        try:
            if self._steps is None:
                shutil.rmtree(self._folder.parent, ignore_errors=True)
                self._folder.mkdir(parents=True)
                self._folder.chmod(0o777)  # the command may switch user
            self._steps = (request.start, request.stop) if request else self._steps
            write_request(str(self._folder), request)
        except OSError as error:
            self._problem = Diagnostic("ProfileFailed", f"The ranks can't be asked for a profile: {error.strerror}.")
        else:
            self._request, self._problem = request, None

    def command_prefix(self, rank: int, env: Mapping[str, str]) -> Sequence[str]:
        """Return the arguments that start this rank under nsys, or none. A rank with a prefix starts cold."""
        request = self._request
        if not (request and request.may_wrap and matches(request.workers, rank)):
            return ()
        if (program := shutil.which("nsys", path=env.get("PATH", os.defpath))) is None:
            return ()
        log(f"rank {rank} starts under {program}")
        self._has_used_nsys = True
        return nsys_prefix(program, request, rank, str(self._folder / f"started-{rank}"), self._refused)

    def traces(self, telemetry_files: Sequence[str]) -> tuple[Trace, ...]:
        """Return each rank's trace of the newest range. It is remembered when the rank's telemetry file is gone."""
        if self._steps is None:
            return ()
        for path in telemetry_files:
            if published := read_message(path, RecentTraces):
                self._traces[path] = published.traces
        known = (trace for traces in self._traces.values() for trace in traces)
        by_rank = {trace.rank: trace for trace in known if (trace.start, trace.stop) == self._steps}
        return tuple(by_rank[rank] for rank in sorted(by_rank))


def nsys_flags(request: ProfileRequest, rank: int) -> dict[str, str]:
    """Return nsys's flags: the defaults, with the user's options on top. An empty value removes a flag."""
    own = {long_flag(name): value for name, value in request.options.items() if not breaks_the_rank(name, value)}
    name = own.pop("output", "").replace("{worker}", worker_name(rank))
    name = name.replace("{range}", f"{request.start}-{request.stop}") or request.file_stem(rank, "%p")
    flags = {
        **_DEFAULT_NSYS_FLAGS,
        **own,
        "output": os.path.join(request.path, name.removesuffix(_REPORT_SUFFIX)) + _REPORT_SUFFIX,
    }
    has_range = flags["capture-range"] not in ("", "none")
    flags["capture-range-end"] = (flags["capture-range-end"] or "stop") if has_range else ""
    return {flag: value for flag, value in flags.items() if value}


def nsys_prefix(nsys: str, request: ProfileRequest, rank: int, started: str, refused: str) -> list[str]:
    """Return the arguments to put before the rank's command. They create one of the files `started` and `refused`.

    If nsys ends without having started the rank, as it does on a flag that it doesn't know, the rank runs without it.
    """
    flags = nsys_flags(request, rank)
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
