"""Samples one run's ranks. While beats come, that is four small files for each rank.

The pod's beats, and the quiet spells between them. Pure.

Chooses the ranks and stacks that a report has room for. Pure.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from trainer_sidecar.protocol import rank_file
from trainer_sidecar.protocol import rank_file as sheets
from trainer_sidecar.protocol.heartbeat import Activity, Heartbeat, RankState
from trainer_sidecar.protocol.pod import Diagnostic
from trainer_sidecar.protocol.timings import Timings
from trainer_sidecar.protocol.wire import encode
from trainer_sidecar.supervisor.monitor import usage
from trainer_sidecar.supervisor.monitor.observer import RankObserver, traceback_of
from trainer_sidecar.supervisor.monitor.ranks import (
    TorchProcess,
    activity_of,
    has_lost_a_rank,
    have_started_again,
    is_looping,
    ranks_among,
    spans_pods,
    step_times,
    steps_of,
    world_of,
)
from trainer_sidecar.supervisor.monitor.timings import TimingAggregator
from trainer_sidecar.supervisor.output import Tee, log
from trainer_sidecar.supervisor.processes import Process, main_processes, scan

_SAMPLE_SECONDS = 0.9  # just under the time between reports
_HELD_UP_SECONDS = 3.0  # between samples: the supervisor was frozen or starved, and likely its ranks too
_MEASURE_AFTER_SECONDS = 1.0
_TELL_AFTER_SECONDS = 3.0
_SUFFIXES = (
    "",
    sheets.DETAILS_SUFFIX,
    sheets.DUMP_SUFFIX,
    sheets.CRASH_SUFFIX,
    rank_file.RING_SUFFIX,
    rank_file.NOTES_SUFFIX,
)
_SHEET_NAME = re.compile(r"(\d+)-(\d+)-(\d+)")


class SpawnedProcess(Protocol):
    """A process that the supervisor started as a rank."""

    rank: int
    pid: int | None
    stderr: Tee


@dataclass(frozen=True)
class _Rank:
    number: int
    watch: RankObserver
    member: TorchProcess | None

    @property
    def has_failed(self) -> bool:
        return bool(self.member and self.member.record.exit_code)


class HeartbeatMonitor:
    def __init__(self, folder: Path) -> None:
        """The folder's parent is cleared of what earlier runs left."""
        self._folder = folder
        self._warnings: list[Diagnostic] = []
        self._roots: dict[int, SpawnedProcess] = {}
        self._members: dict[str, TorchProcess] = {}
        self._watches: dict[int, RankObserver] = {}
        self._stalls = StallTracker()
        self._intervals: TimingAggregator | None = TimingAggregator()
        self._sampled_at = time.monotonic()
        self._look_at = math.inf  # a sample out of turn, as a timeout runs out
        self._cut_at = math.inf
        self._looping_since = 0.0
        self._has_exits = self._has_complained = False
        self._at_failure: list[TorchProcess] | None = None  # whose steps count, as they were when a rank failed
        self._pulse: Heartbeat | None = None
        shutil.rmtree(folder.parent, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True)

    def add(self, root: SpawnedProcess) -> str:
        """Return the value of `constants.PULSE_ENV` for this process."""
        self._roots[root.rank] = root
        return str(self._folder / str(root.rank))

    def record_exit(self, root: SpawnedProcess, failed: bool) -> None:
        """A restart may be waiting, so this reads no more than it must."""
        self._roots.pop(root.rank, None)
        self._has_exits = True
        if failed and self._at_failure is None:
            self._read_sheets()
            members = list(self._members.values())
            # The others may or may not have finished the step that the failed rank was in.
            self._at_failure = [each for each in members if each.slot == root.rank and each.trains] or members
            self._pulse = self._with_totals(self._pulse)

    def reset_if_ranks_restarted(self) -> bool:
        """Say whether the command has started its ranks again. If so, steps count from 0, as on a new pod."""
        if not have_started_again(self._members.values()):
            return False
        self._members = {name: member for name, member in self._members.items() if member.alive}
        self._stalls, self._intervals, self._looping_since = StallTracker(), TimingAggregator(), 0.0
        return True

    @property
    def timings(self) -> Timings | None:
        """The newest interval, as of the last call of `pulse`."""
        return self._intervals.newest if self._intervals else None

    @property
    def rank_files(self) -> list[str]:
        return [member.path for member in self._members.values()]

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        return tuple(self._warnings)

    @property
    def seconds_to_next_sample(self) -> float:
        return max(0.0, min(self._look_at, self._cut_at) - time.monotonic())

    def heartbeat(self, is_live: bool, report_seconds: float = 0.0, hang_seconds: float = 0.0) -> Heartbeat | None:
        """Return the newest pulse, after a sample if one is due."""
        now = time.monotonic()
        due = self._look_at if self._look_at < math.inf else self._sampled_at + _SAMPLE_SECONDS
        if not (is_live and self._roots):
            self._look_at = self._cut_at = math.inf
            self._read_sheets()  # they outlive their ranks
            self._pulse = self._with_totals(self._pulse)
        elif now >= due:
            elapsed, self._sampled_at, self._look_at = now - self._sampled_at, now, math.inf
            try:
                self._pulse = self._sample(now, elapsed if elapsed < _HELD_UP_SECONDS else 0.0, hang_seconds)
            except Exception as error:  # no evidence is better than old evidence, or a dead supervisor
                self._pulse = None
                if not self._has_complained:
                    log(f"can't watch for hangs: {error!r}")
                self._has_complained = True
            self._cut_intervals(now, report_seconds)
        elif now >= self._cut_at:
            self._cut_intervals(now, report_seconds)
        if self._pulse and self._has_exits:
            ranks = self._pulse.ranks if is_live and self._roots else ()
            return replace(self._pulse, activity=Activity.ENDING, ranks=ranks)
        return self._pulse

    def _cut_intervals(self, now: float, seconds: float) -> None:
        self._cut_at = math.inf
        if self._intervals and not self._has_exits:  # an interval must have every rank
            try:
                self._cut_at = self._intervals.advance(self._members.values(), now, seconds)
            except Exception as error:
                self._intervals = None
                log(f"can't report timings: {error!r}")

    def _sample(self, now: float, elapsed: float, hang_seconds: float) -> Heartbeat | None:
        self._read_sheets()
        members, tracker = self._members.values(), self._stalls
        lives = self._check_lives()
        activity, steps = activity_of(members), steps_of(members)
        self._note_beats(now, elapsed, activity, steps)
        limit = hang_seconds if hang_seconds and activity == Activity.STEPPING else math.inf
        is_overdue = round(tracker.quiet, 1) >= limit
        is_quiet = is_overdue or tracker.quiet >= _MEASURE_AFTER_SECONDS
        processes = scan() if is_quiet else []
        ranks = self._find_ranks(lives, processes, elapsed)
        is_down = any(rank.watch.stopped_seconds or rank.has_failed for rank in ranks.values())
        if not members and not is_down:
            return None
        self._measure(ranks, processes, elapsed)
        states = self._describe(ranks, now) if is_quiet or is_down else []
        if activity != Activity.SAVING:
            idle = max((state.idle_seconds for state in states if state.is_awaited), default=0.0)
            tracker.note_idle(min(idle, now - max((member.record.pause_ended_at for member in members), default=0.0)))
        self._look_at = now + tracker.seconds_to_next_sample(limit)
        # A rank that has yet to say where it is would pass for the one that the others wait for.
        have_said = all(rank.member and rank.member.record.is_detailed for rank in ranks.values())
        tells = is_down or (is_overdue and have_said) or round(tracker.quiet, 1) >= _TELL_AFTER_SECONDS
        heartbeat = Heartbeat(
            activity=activity,
            quiet_seconds=round(tracker.quiet, 1),
            pauses=tracker.pauses,
            longest_quiet_seconds=round(tracker.longest_quiet, 1),
            longest_idle_seconds=round(tracker.longest_idle, 1),
            ranks=shortlist(states) if tells else (),
            overdue=is_overdue,
        )
        return self._with_totals(heartbeat)

    def _describe(self, ranks: Mapping[int, _Rank], now: float) -> list[RankState]:
        is_whole = not (self._has_exits or has_lost_a_rank(self._members.values()))
        states = []
        for pid, rank in ranks.items():
            state, member = rank.watch.state(rank.number, rank.member, now, self._stalls.quiet), rank.member
            root = self._roots.get(member.slot) if member else None
            if member and root and (member.trains or pid == root.pid):
                # A script that called `sys.exit` has no traceback.
                traceback = (traceback_of(member) or root.stderr.tail()) if rank.has_failed else ""
                state = replace(state, in_loop=is_whole and is_looping(member.record), traceback=traceback)
            else:  # it may be a helper that the command can do without
                state = replace(state, blocked_seconds=0.0, exit_code=0, failed_seconds=0.0)
            states.append(state)
        return states

    def _with_totals(self, heartbeat: Heartbeat | None) -> Heartbeat | None:
        """Add what stays true when the ranks are gone."""
        if not (members := self._members.values()):
            return heartbeat
        counted = self._at_failure or members
        first_step_at, last_step_at = step_times(counted)
        world_size, joined_ranks = world_of(members)
        return replace(
            heartbeat or Heartbeat(),
            steps=steps_of(counted),
            training_seconds=self._training_seconds(),
            first_step_at=first_step_at,
            last_step_at=last_step_at,
            world_size=world_size,
            joined_ranks=joined_ranks,
            collective_timeout_seconds=max(member.record.timeout_seconds for member in members),
            spans_pods=spans_pods(members),
        )

    def _read_sheets(self) -> None:
        try:
            names = os.listdir(self._folder)
        except OSError:
            return
        for name in names:
            known = self._members.get(name)
            if (known is None or known.alive) and (parts := _SHEET_NAME.fullmatch(name)):
                path = os.path.join(self._folder, name)
                if record := sheets.read_heartbeat(path):
                    self._members[name] = TorchProcess(int(parts[1]), int(parts[2]), int(parts[3]), path, record)

    def _check_lives(self) -> dict[int, usage.Liveness]:
        lives = {}
        for member in self._members.values():
            if not member.alive:
                continue
            if (life := usage.liveness_of(member.pid)) and life.started == member.started:
                lives[member.pid] = life
                continue
            member.alive = False
            member.record = sheets.read_heartbeat(member.path) or member.record
            for suffix in _SUFFIXES:
                with contextlib.suppress(OSError):
                    os.unlink(member.path + suffix)
        return lives

    def _note_beats(self, now: float, elapsed: float, activity: Activity, steps: int) -> None:
        all_sheets = [member.record for member in self._members.values()]
        progress_at = max((record.progress_at for record in all_sheets), default=0.0)
        stepped_at = max((record.stepped_at for record in all_sheets), default=0.0)
        if activity == Activity.STEPPING and not self._looping_since:
            self._looping_since = progress_at
        self._stalls.advance(now, elapsed, progress_at, steps, stepped_at, begun=bool(steps or self._looping_since))

    def _training_seconds(self) -> float:
        all_sheets = [member.record for member in self._members.values()]
        first = min(
            (record.first_step_at for record in all_sheets if record.first_step_at), default=self._looping_since
        )
        return round(max(record.progress_at for record in all_sheets) - first, 2) if first else 0.0

    def _find_ranks(
        self, lives: Mapping[int, usage.Liveness], processes: Sequence[Process], elapsed: float
    ) -> dict[int, _Rank]:
        """Return the ranks by pid. Where none has a sheet, it is the process that a stop would be sent to."""
        members = ranks_among(self._members.values())
        found: dict[int, tuple[int, TorchProcess | None]] = {member.pid: (member.rank, member) for member in members}
        for slot in self._roots.keys() - {member.slot for member in members}:
            if pid := self._roots[slot].pid:
                found[main_processes(processes, pid, known=())[0]] = slot, None
        ranks = {}
        for pid, (number, member) in found.items():
            if life := lives.get(pid) or usage.liveness_of(pid):
                ranks[pid] = _Rank(number, self._watches.get(pid) or RankObserver(pid), member)
                ranks[pid].watch.look(life, member.record if member else sheets.HeartbeatRecord(), elapsed)
        self._watches = {pid: rank.watch for pid, rank in ranks.items()}
        return ranks

    def _measure(self, ranks: Mapping[int, _Rank], processes: Sequence[Process], elapsed: float) -> None:
        children: defaultdict[int, list[int]] = defaultdict(list)
        for process in processes:
            children[process.parent].append(process.pid)
        samplers = {int(member.record.sampler_tid) for member in self._members.values() if member.alive}
        for pid, rank in ranks.items():
            if not processes or self._stalls.quiet <= elapsed:
                rank.watch.forget_spell()
            if processes:
                rank.watch.measure(_tree(pid, children, others=ranks), samplers, elapsed)


def _tree(pid: int, children: Mapping[int, list[int]], others: Collection[int]) -> Iterator[int]:
    """Lightning's rank 0 starts the other ranks, whose work is not its own."""
    yield pid
    for child in children.get(pid, ()):
        if child not in others:
            yield from _tree(child, children, others)


_PAUSE_SECONDS = 3.0
_PAUSE_STEPS = 5
_WINDOW = 51
_LOOK_SECONDS = 1.0  # between samples, as a rule
_SHORTEST_LIMIT_SECONDS = 1.0


class StallTracker:
    def __init__(self) -> None:
        self.quiet = self.longest_quiet = self.longest_idle = 0.0
        self.pauses = 0
        self._beat_at = self._stepped_at = 0.0
        self._steps = 0
        self._has_begun = False
        self._idle = 0.0
        self._step_seconds: deque[float] = deque(maxlen=_WINDOW)
        self._spells: deque[float] = deque(maxlen=_WINDOW)

    def advance(
        self, now: float, elapsed: float, progress_at: float, steps: int, stepped_at: float, begun: bool
    ) -> None:
        """Take in a sample. `elapsed` is the watched time since the last, and `begun` that the first step is over."""
        self.quiet += elapsed
        if progress_at > self._beat_at:
            age = min(max(now - progress_at, 0.0), elapsed)
            if self._has_begun:
                self._end_spell(self.quiet - age, steps - self._steps)
            self.quiet, self._beat_at, self._idle = age, progress_at, 0.0
        if steps != self._steps:
            if 0 < self._steps < steps:
                self._step_seconds.append((stepped_at - self._stepped_at) / (steps - self._steps))
            self._steps, self._stepped_at = steps, stepped_at
        self._has_begun = begun

    def seconds_to_next_sample(self, limit: float) -> float:
        """When to sample next, so that a sample falls on the moment at which the spell has lasted `limit` seconds.

        None comes hard upon another: over so short a time, a rank that is idle can't be told from one at work.
        """
        left, look = limit - self.quiet, min(_LOOK_SECONDS, max(limit, _SHORTEST_LIMIT_SECONDS) * 2 / 3)
        if not 0 < left < 2 * look:
            return math.inf
        return left / 2 if left > look else max(left, look / 2)

    def note_idle(self, seconds: float) -> None:
        self._idle = max(self._idle, seconds)

    def _end_spell(self, seconds: float, new_steps: int) -> None:
        usual = self._step_seconds or (() if self._steps else self._spells)
        step = statistics.median(usual) if usual else None
        # A sample shows only the last of its beats, so the steps before that one are taken off.
        if step is not None:
            seconds = max(seconds - max(new_steps - 1, 0) * step, min(seconds, step))
            self.pauses += seconds >= max(_PAUSE_SECONDS, _PAUSE_STEPS * step)
        self._spells.append(seconds)
        self.longest_quiet = max(self.longest_quiet, seconds)
        self.longest_idle = max(self.longest_idle, self._idle)


_MAX_BYTES = 64 * 1024
_MAX_STACKS = 2


def shortlist(ranks: Collection[RankState]) -> tuple[RankState, ...]:
    """Return, by rank, the likeliest culprits that fit. One that waits is kept too, as the evidence against them."""
    furthest: dict[str, int] = {}
    for state in ranks:
        for sequence in state.sequences:
            furthest[sequence.group] = max(furthest.get(sequence.group, 0), sequence.queued)

    def innocence(state: RankState) -> tuple[float, ...]:
        behind = sum(furthest[sequence.group] - sequence.queued for sequence in state.sequences)
        idle = 0 if state.waiting else round(state.idle_seconds)
        proofs = -state.stopped_seconds, -state.failed_seconds, -state.blocked_seconds, not state.stalled_seconds
        # Of ranks that wait, the ones that may yet move must not be left out.
        return *proofs, state.waiting, not state.may_go_on, -idle, -behind, -state.waiting_from, state.rank

    ordered = sorted(ranks, key=innocence)
    with_stack = [state.rank for state in ordered if state.stack][:_MAX_STACKS]
    if witness := next((state for state in ordered[_MAX_STACKS:] if state.waiting), None):
        ordered.remove(witness)
        ordered.insert(_MAX_STACKS, witness)
    kept, room = [], _MAX_BYTES
    for state in ordered:
        sent = state if state.rank in with_stack else replace(state, stack="")
        if (room := room - len(encode(sent))) < 0:
            break
        kept.append(sent)
    return tuple(sorted(kept, key=lambda state: state.rank))
