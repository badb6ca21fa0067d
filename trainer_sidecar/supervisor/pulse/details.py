"""Gets a quiet rank's `Details`: from its sampler, or from faulthandler if the sampler can't get the GIL."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, ProtocolError, decode
from trainer_sidecar.reading import read_at_most
from trainer_sidecar.supervisor.children import send_signal
from trainer_sidecar.supervisor.pulse import procfs
from trainer_sidecar.supervisor.pulse.roster import Member
from trainer_sidecar.vitals import stacks
from trainer_sidecar.vitals.sheet import CRASH_SUFFIX, DETAILS_SUFFIX, DUMP_SIGNAL, DUMP_SUFFIX, Details

FRESH_SECONDS = 2.0


class DetailsReader:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._has_asked = False

    def read(self, member: Member, now: float, silent_seconds: float) -> Details:
        """`silent_seconds` is how long the process has been free to run, and its sampler has not."""
        sheet, last = member.sheet, Details()
        with contextlib.suppress(OSError, ProtocolError):
            last = decode(read_at_most(member.path + DETAILS_SUFFIX, MAX_MESSAGE_BYTES), Details)
        if not sheet.is_detailed or sheet.is_closed:
            last = Details(service_threads=last.service_threads)
        elif now - sheet.detailed_at < FRESH_SECONDS:
            return last
        frames = self._dump(member) if silent_seconds >= FRESH_SECONDS else []
        if not frames:
            return replace(last, sequences=(), bystanders=None)
        waiting = last.waiting or stacks.is_waiting(frames, has_peers=False)
        launching = stacks.is_launching(frames)
        return Details(waiting, (), stacks.render(frames), is_launching=launching, service_threads=last.service_threads)

    def forget_dump(self) -> None:
        self._has_asked = False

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


def traceback_of(member: Member) -> str:
    try:
        return read_at_most(member.path + CRASH_SUFFIX, MAX_MESSAGE_BYTES).decode(errors="replace")
    except OSError:
        return ""
