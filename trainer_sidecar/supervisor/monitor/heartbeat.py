"""Samples a worker group about once a second, and makes the pod's `Heartbeat` from what it finds.

While the ranks make progress, a sample is a few small reads of each rank's telemetry file. Once they have stalled for a
second, it also reads their threads in /proc (`observer.py`). The supervisor only gathers evidence: the operator decides
whether a stall is a hang, since that takes every pod's view.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from trainer_sidecar.protocol import telemetry_file
from trainer_sidecar.protocol.heartbeat import REPORT_SECONDS, Activity, Heartbeat, RankState
from trainer_sidecar.protocol.pod import Diagnostic
from trainer_sidecar.protocol.telemetry_file import CrashTraceback, HeartbeatRecord, MissingPatches
from trainer_sidecar.protocol.timings import Timings
from trainer_sidecar.supervisor.monitor import ranks, usage
from trainer_sidecar.supervisor.monitor.observer import RankObserver
from trainer_sidecar.supervisor.monitor.ranks import TorchProcess
from trainer_sidecar.supervisor.monitor.stalls import StallTracker, shortlist
from trainer_sidecar.supervisor.monitor.timings import TimingAggregator
from trainer_sidecar.supervisor.output import Tee, log
from trainer_sidecar.supervisor.processes import Process, main_processes, scan

_SAMPLE_SECONDS = 0.9 * REPORT_SECONDS  # so that each of those gets a new sample
_HELD_UP_SECONDS = 3.0  # between samples: the supervisor was frozen or starved, and likely its ranks too
_MEASURE_AFTER_SECONDS = 1.0  # of a stall, after which /proc is read for each thread
_STATES_AFTER_SECONDS = 3.0  # of a stall, after which the ranks' states are sent
_FILE_NAME = re.compile(r"(\d+)-(\d+)-(\d+)")  # the spawned rank, the pid and the start time
_MAX_PATCH_WARNINGS = 3


class SpawnedProcess(Protocol):
    """A process that the supervisor started as a rank."""

    rank: int
    pid: int | None
    stderr: Tee


@dataclass(frozen=True)
class _Rank:
    number: int
    observer: RankObserver
    process: TorchProcess | None  # None if it has no telemetry file

    @property
    def has_failed(self) -> bool:
        return bool(self.process and self.process.record.exit_code)


class HeartbeatMonitor:
    """Monitors one worker group, whose telemetry files are in `folder`. It deletes earlier groups' folders."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spawned: dict[int, SpawnedProcess] = {}
        self._processes: dict[str, TorchProcess] = {}  # by file name
        self._files_to_delete: list[str] = []
        self._observers: dict[int, RankObserver] = {}  # by pid
        self._stalls = StallTracker()
        self._aggregator: TimingAggregator | None = TimingAggregator()
        self._sampled_at = time.monotonic()
        self._next_sample_at = math.inf  # finite only while a hang timeout is about to expire
        self._next_interval_at = math.inf
        self._looping_since = 0.0
        self._has_exits = self._has_logged_error = False
        self._at_failure: list[TorchProcess] | None = None  # those whose steps count, as they were when a rank failed
        self._heartbeat: Heartbeat | None = None
        self._missing_patches: dict[str, str] = {}  # the version of torch, by target
        shutil.rmtree(folder.parent, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)  # the command may switch user, but no user may replace another's files

    def add(self, spawned: SpawnedProcess) -> str:
        """Monitor this process and those below it, and return the value of `TELEMETRY_FILE_ENV` for it."""
        self._spawned[spawned.rank] = spawned
        return str(self._folder / str(spawned.rank))

    def record_exit(self, spawned: SpawnedProcess, failed: bool) -> None:
        """A restart may be waiting for this call, so it reads no more than it must."""
        self._spawned.pop(spawned.rank, None)
        self._has_exits = True
        if failed and self._at_failure is None:
            self._read_records()
            processes = list(self._processes.values())
            # The other ranks may or may not have finished the step that the failed rank was in.
            own = [each for each in processes if each.spawned_rank == spawned.rank and each.trains]
            self._at_failure = own or processes
            self._heartbeat = self._with_totals(self._heartbeat)

    def reset_if_ranks_restarted(self) -> bool:
        """Return whether the command has started its ranks again. If so, steps count from 0, as in a new pod."""
        if not ranks.have_restarted(self._processes.values()):
            return False
        self._processes = {name: process for name, process in self._processes.items() if process.alive}
        self._stalls, self._aggregator, self._looping_since = StallTracker(), TimingAggregator(), 0.0
        return True

    @property
    def timings(self) -> Timings | None:
        """The newest interval, as of the last call of `heartbeat`."""
        return self._aggregator.newest if self._aggregator else None

    @property
    def telemetry_files(self) -> list[str]:
        """The paths of the telemetry files, as of the last call of `heartbeat`."""
        return [process.path for process in self._processes.values() if process.alive] + self._files_to_delete

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        """One for each target that a rank could not patch. They name no rank, so all pods make the same event."""
        return tuple(
            Diagnostic(
                "TorchPatchMissing",
                f"rtj could not patch {target} under torch {version}. Training goes on, but its timings are "
                "unreliable, so no straggler is named from them. Use a version of torch that rtj supports.",
            )
            for target, version in sorted(self._missing_patches.items())
        )

    @property
    def seconds_to_next_sample(self) -> float:
        """When `heartbeat` should next be called, if that matters more than usual. It is infinite otherwise."""
        return max(0.0, min(self._next_sample_at, self._next_interval_at) - time.monotonic())

    def heartbeat(self, is_live: bool, report_seconds: float = 0.0, hang_seconds: float = 0.0) -> Heartbeat | None:
        """Return the newest heartbeat, after taking a sample if one is due."""
        now = time.monotonic()
        due = self._next_sample_at if self._next_sample_at < math.inf else self._sampled_at + _SAMPLE_SECONDS
        if not (is_live and self._spawned):
            self._next_sample_at = self._next_interval_at = math.inf
            self._read_records()  # they outlive their ranks
            self._read_missing_patches()
            self._heartbeat = self._with_totals(self._heartbeat)
        elif now >= due:
            elapsed, self._sampled_at, self._next_sample_at = now - self._sampled_at, now, math.inf
            try:
                self._heartbeat = self._sample(now, elapsed if elapsed < _HELD_UP_SECONDS else 0.0, hang_seconds)
            except Exception as error:  # no evidence is better than old evidence, or a dead supervisor
                self._heartbeat = None
                if not self._has_logged_error:
                    log(f"can't watch for hangs: {error!r}")
                self._has_logged_error = True
            self._aggregate_timings(now, report_seconds)
        elif now >= self._next_interval_at:
            self._aggregate_timings(now, report_seconds)
        if self._heartbeat and self._has_exits:
            states = self._heartbeat.ranks if is_live and self._spawned else ()
            return replace(self._heartbeat, activity=Activity.ENDING, ranks=states)
        return self._heartbeat

    def _aggregate_timings(self, now: float, seconds: float) -> None:
        self._next_interval_at = math.inf
        if self._aggregator and not self._has_exits:  # an interval must have every rank
            try:
                self._next_interval_at = self._aggregator.advance(self._processes.values(), now, seconds)
            except Exception as error:
                self._aggregator = None
                log(f"can't report timings: {error!r}")

    def _sample(self, now: float, elapsed: float, hang_seconds: float) -> Heartbeat | None:
        self._delete_old_files()
        self._read_records()
        self._read_missing_patches()
        processes, stalls = self._processes.values(), self._stalls
        live = self._update_liveness()
        activity, steps = ranks.activity_of(processes), ranks.steps_of(processes)
        self._track_progress(now, elapsed, activity, steps)
        timeout = hang_seconds if hang_seconds and activity == Activity.STEPPING else math.inf
        is_overdue = round(stalls.quiet, 1) >= timeout
        is_stalled = is_overdue or stalls.quiet >= _MEASURE_AFTER_SECONDS
        table = scan() if is_stalled else []
        observed = self._observe_ranks(live, table, elapsed)
        is_down = any(rank.observer.stopped_seconds or rank.has_failed for rank in observed.values())
        if not processes and not is_down:
            return None
        self._measure_usage(observed, table, elapsed)
        states = self._rank_states(observed, now) if is_stalled or is_down else []
        if activity != Activity.SAVING:
            idle = max((state.idle_seconds for state in states if state.is_awaited), default=0.0)
            stalls.record_idle(min(idle, now - max((each.record.pause_ended_at for each in processes), default=0.0)))
        self._next_sample_at = now + stalls.seconds_to_next_sample(timeout)
        # A rank that has not yet published its details would pass for the one that the others wait for.
        are_detailed = all(rank.process and rank.process.record.is_detailed for rank in observed.values())
        sends_states = is_down or (is_overdue and are_detailed) or round(stalls.quiet, 1) >= _STATES_AFTER_SECONDS
        heartbeat = Heartbeat(
            activity=activity,
            quiet_seconds=round(stalls.quiet, 1),
            pauses=stalls.pauses,
            longest_quiet_seconds=round(stalls.longest_quiet, 1),
            longest_idle_seconds=round(stalls.longest_idle, 1),
            ranks=shortlist(states) if sends_states else (),
            overdue=is_overdue,
        )
        return self._with_totals(heartbeat)

    def _rank_states(self, observed: Mapping[int, _Rank], now: float) -> list[RankState]:
        has_all_ranks = not (self._has_exits or ranks.has_lost_a_rank(self._processes.values()))
        states = []
        for pid, rank in observed.items():
            state, process = rank.observer.state(rank.number, rank.process, now, self._stalls.quiet), rank.process
            spawned = self._spawned.get(process.spawned_rank) if process else None
            if process and spawned and (process.trains or pid == spawned.pid):
                traceback = _traceback_of(process, spawned) if rank.has_failed else ""
                state = replace(state, in_loop=has_all_ranks and ranks.is_looping(process.record), traceback=traceback)
            else:  # it may be a helper that the command can do without
                state = replace(state, blocked_seconds=0.0, exit_code=0, failed_seconds=0.0)
            states.append(state)
        return states

    def _with_totals(self, heartbeat: Heartbeat | None) -> Heartbeat | None:
        """Add the fields that stay true when the ranks are gone."""
        if not (processes := self._processes.values()):
            return heartbeat
        counted = self._at_failure or processes
        first_step_at, last_step_at = ranks.step_times(counted)
        world_size, joined_ranks = ranks.world_of(processes)
        return replace(
            heartbeat or Heartbeat(),
            steps=ranks.steps_of(counted),
            training_seconds=self._training_seconds(),
            first_step_at=first_step_at,
            last_step_at=last_step_at,
            world_size=world_size,
            joined_ranks=joined_ranks,
            collective_timeout_seconds=max(each.record.timeout_seconds for each in processes),
            spans_pods=ranks.spans_pods(processes),
        )

    def _read_records(self) -> None:
        try:
            names = os.listdir(self._folder)
        except OSError:
            return
        for name in names:
            known = self._processes.get(name)
            if (known is None or known.alive) and (parts := _FILE_NAME.fullmatch(name)):
                path = os.path.join(self._folder, name)
                if path not in self._files_to_delete and (record := telemetry_file.read_heartbeat(path)):
                    self._processes[name] = TorchProcess(int(parts[1]), int(parts[2]), int(parts[3]), path, record)

    def _read_missing_patches(self) -> None:
        for path in self.telemetry_files:
            missing = telemetry_file.read_message(path, MissingPatches) or MissingPatches()
            for target in missing.targets:
                if len(self._missing_patches) < _MAX_PATCH_WARNINGS:
                    self._missing_patches[target[:200]] = missing.torch_version[:100]

    def _update_liveness(self) -> dict[int, usage.Liveness]:
        """Mark the processes that have ended, and return the others' liveness by pid."""
        live = {}
        for process in self._processes.values():
            if not process.alive:
                continue
            if (liveness := usage.liveness_of(process.pid)) and liveness.started == process.start_ticks:
                live[process.pid] = liveness
                continue
            process.alive = False
            process.record = telemetry_file.read_heartbeat(process.path) or process.record
            self._files_to_delete.append(process.path)
        return live

    def _delete_old_files(self) -> None:
        """An ended process's files stay until the next sample, so that one report reads its last steps and traces."""
        for path in self._files_to_delete:
            for name in (path, path + telemetry_file.DUMP_SUFFIX):
                with contextlib.suppress(OSError):
                    os.unlink(name)
        self._files_to_delete = []

    def _track_progress(self, now: float, elapsed: float, activity: Activity, steps: int) -> None:
        records = [process.record for process in self._processes.values()]
        progress_at = max((record.progress_at for record in records), default=0.0)
        stepped_at = max((record.stepped_at for record in records), default=0.0)
        if activity == Activity.STEPPING and not self._looping_since:
            self._looping_since = progress_at
        self._stalls.advance(now, elapsed, progress_at, steps, stepped_at, begun=bool(steps or self._looping_since))

    def _training_seconds(self) -> float:
        records = [process.record for process in self._processes.values()]
        first = min((record.first_step_at for record in records if record.first_step_at), default=self._looping_since)
        return round(max(record.progress_at for record in records) - first, 2) if first else 0.0

    def _observe_ranks(
        self, live: Mapping[int, usage.Liveness], table: Sequence[Process], elapsed: float
    ) -> dict[int, _Rank]:
        """Update each rank's observer, and return the ranks by pid.

        Where no process below a spawned one has a telemetry file, the rank is the process that a stop is sent to.
        """
        with_files = ranks.ranks_among(self._processes.values())
        found: dict[int, tuple[int, TorchProcess | None]] = {each.pid: (each.rank, each) for each in with_files}
        for number in self._spawned.keys() - {each.spawned_rank for each in with_files}:
            if pid := self._spawned[number].pid:
                found[main_processes(table, pid, known=())[0]] = number, None
        observed = {}
        for pid, (number, process) in found.items():
            if liveness := live.get(pid) or usage.liveness_of(pid):
                observed[pid] = _Rank(number, self._observers.get(pid) or RankObserver(pid), process)
                observed[pid].observer.update(liveness, process.record if process else HeartbeatRecord(), elapsed)
        self._observers = {pid: rank.observer for pid, rank in observed.items()}
        return observed

    def _measure_usage(self, observed: Mapping[int, _Rank], table: Sequence[Process], elapsed: float) -> None:
        children: defaultdict[int, list[int]] = defaultdict(list)
        for process in table:
            children[process.parent].append(process.pid)
        sampler_tids = {int(each.record.sampler_tid) for each in self._processes.values() if each.alive}
        for pid, rank in observed.items():
            if not table or self._stalls.quiet <= elapsed:
                rank.observer.reset_stall()
            if table:
                rank.observer.measure(_subtree(pid, children, other_ranks=observed), sampler_tids, elapsed)


def _subtree(pid: int, children: Mapping[int, list[int]], other_ranks: Collection[int]) -> Iterator[int]:
    """Yield `pid` and its descendants. Lightning's rank 0 starts the other ranks, whose work is not its own."""
    yield pid
    for child in children.get(pid, ()):
        if child not in other_ranks:
            yield from _subtree(child, children, other_ranks)


def _traceback_of(process: TorchProcess, spawned: SpawnedProcess) -> str:
    """A script that called `sys.exit` has no traceback, so the end of its stderr stands in."""
    crash = telemetry_file.read_message(process.path, CrashTraceback)
    return crash.text if crash and crash.text else spawned.stderr.tail()
