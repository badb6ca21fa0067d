"""Follows one rank's process from sample to sample."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable
from dataclasses import replace

from trainer_sidecar.protocol.pulse import RankState
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, ProtocolError, decode
from trainer_sidecar.reading import read_at_most
from trainer_sidecar.supervisor.children import send_signal
from trainer_sidecar.supervisor.pulse import procfs
from trainer_sidecar.supervisor.pulse.effort import Usage, did_work
from trainer_sidecar.supervisor.pulse.roster import Member
from trainer_sidecar.vitals import device, stacks
from trainer_sidecar.vitals.sheet import DETAILS_SUFFIX, DUMP_SIGNAL, DUMP_SUFFIX, Details

_FRESH_SECONDS = 2.0


class Watch:
    """`elapsed` is always the watched time since the last sample: 0 if the supervisor itself was held up."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.stopped_seconds = self._idle_seconds = 0.0
        self._stop: object = None
        self._usage: dict[int, Usage] = {}
        self._sampled_at = 0.0
        self._silent_seconds = 0.0  # how long the process has been free to run, and its sampler has not
        self._has_asked = self._in_pause = False
        self._wait: str | None = None
        self._waiting_from = 0.0
        self._standstill: object = None  # where the host and the GPU were, while the GPU had work left
        self._standstill_from = 0.0

    def look(self, life: procfs.Life, sampled_at: float, elapsed: float) -> None:
        is_still_stopped = life.stop is not None and life.stop == self._stop
        self.stopped_seconds = self.stopped_seconds + elapsed if is_still_stopped else 0.0
        if sampled_at != self._sampled_at or life.stop is not None:
            self._silent_seconds, self._has_asked = 0.0, False
        elif self._stop is None:
            self._silent_seconds += elapsed
        self._stop, self._sampled_at = life.stop, sampled_at

    def forget_spell(self) -> None:
        self._usage, self._idle_seconds, self._wait, self._standstill = {}, 0.0, None, None

    def measure(self, pids: Iterable[int], samplers: Collection[int], elapsed: float) -> None:
        before = self._usage
        self._usage = {pid: procfs.usage_of(pid, samplers, before.get(pid)) for pid in pids}
        if elapsed and not did_work(before, self._usage, elapsed, self._pid if self._silent_seconds else None):
            self._idle_seconds += elapsed
        else:
            self._idle_seconds = 0.0

    def state(self, rank: int, member: Member | None, now: float, quiet: float) -> RankState:
        details = self._details(member, now) if member else Details()
        if self._in_pause and not details.in_pause:  # that idleness had its reason
            self._idle_seconds = 0.0
        self._in_pause = details.in_pause
        waiting, stalled_seconds = self._judge_gpu(member, details, quiet) if member else (False, 0.0)
        waiting |= details.waiting
        # A host that moves on is not stuck. One that only runs ahead of its GPU is soon blocked.
        wait = details.stack if waiting else None
        if wait != self._wait:
            self._wait, self._waiting_from = wait, 0.0 if wait is None else round(quiet, 1)
        return RankState(
            rank,
            stopped_seconds=round(self.stopped_seconds, 1),
            idle_seconds=round(self._idle_seconds, 1),
            waiting=waiting,
            sequences=details.sequences,
            stack=details.stack,
            waiting_from=self._waiting_from,
            in_pause=details.in_pause,
            stalled_seconds=round(stalled_seconds, 1),
        )

    def _judge_gpu(self, member: Member, details: Details, quiet: float) -> tuple[bool, float]:
        """Return whether the rank waits for another on its GPU, and for how long it is stalled outside such a wait."""
        has_open_work = bool(member.sheet.device_waits)
        position = device.read(self._pid, int(member.sheet.device_fd)) if member.sheet.device_fd else None
        if position is None:
            return has_open_work, 0.0
        standstill = (position, details.stack) if position.is_behind or details.is_launching else None
        if standstill is None or standstill != self._standstill:
            self._standstill, self._standstill_from = standstill, quiet
        if not (seconds := quiet - self._standstill_from):
            # A pipeline posts its receives ahead, and works meanwhile.
            return has_open_work and bool(self._idle_seconds or details.is_synchronizing), 0.0
        # A collective is known to have started only under TORCH_NCCL_ENABLE_TIMING.
        is_in_wait = position.is_in_wait or any(each.started > each.finished for each in details.sequences)
        return (True, 0.0) if is_in_wait else (has_open_work, seconds)

    def _details(self, member: Member, now: float) -> Details:
        sheet, last = member.sheet, Details()
        if sheet.is_detailed:
            with contextlib.suppress(OSError, ProtocolError):
                last = decode(read_at_most(member.path + DETAILS_SUFFIX, MAX_MESSAGE_BYTES), Details)
            if now - sheet.detailed_at < _FRESH_SECONDS:
                return last
        frames = self._dump(member) if self._silent_seconds >= _FRESH_SECONDS else []
        if not frames:
            return replace(last, sequences=())
        waiting = last.waiting or stacks.is_waiting(frames, has_peers=False)
        in_pause = last.in_pause or stacks.is_in_pause(frames)
        return Details(waiting, (), stacks.render(frames), in_pause, is_launching=stacks.is_launching(frames))

    def _dump(self, member: Member) -> list[stacks.Frame]:
        """Ask once, and read from the next sample on: no frame can change until the GIL is let go."""
        sheet, path = member.sheet, member.path + DUMP_SUFFIX
        with contextlib.suppress(OSError):
            if self._has_asked:
                dump = read_at_most(path, stacks.MAX_DUMP_BYTES).decode(errors="replace")
                return stacks.parse_dump(dump, int(sheet.main_thread))
            tid = int(sheet.sampler_tid)
            if os.path.exists(f"/proc/{self._pid}/task/{tid}") and procfs.has_open(self._pid, int(sheet.dump_fd), path):
                os.truncate(path, 0)
                send_signal(tid, DUMP_SIGNAL)  # Linux offers it to that thread first
                self._has_asked = True
        return []
