"""Whether a rank's threads are in waits that can't end by themselves. In doubt they can. Pure.

One look proves nothing, since threads are read one after another. So these functions return a mark, which stays
equal only for as long as none of the threads concerned has run.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from trainer_sidecar.protocol.pulse import Blocker
from trainer_sidecar.supervisor.pulse.effort import ThreadUsage, Usage, Wait

_WORKER = "pt_data_worker"
_GLOO_WORKER = "pt_gloo_runloop"
_FUTEX_SPAN_BYTES = 48  # a condition variable has several words to wait on


def of_process(pid: int, usage: Usage, bystanders: Collection[int]) -> object:
    """Return a mark if every thread that matters waits, with no timeout, for another thread of this process."""
    threads = {tid: each for tid, each in usage.threads.items() if tid == pid or tid not in bystanders}
    if pid not in threads or usage.handles_alarms or any(each.wait is not Wait.LOCK for each in threads.values()):
        return None
    return {tid: each.wakes for tid, each in threads.items()} if threads[pid].wakes else None


def of_workers(usages: Mapping[int, Usage]) -> tuple[Blocker, object] | None:
    """Return what blocks a data loader's worker among these processes, and a mark."""
    for pid, usage in sorted(usages.items()):
        if (main := usage.threads.get(pid)) and main.name == _WORKER:
            if main.state == "T":
                return Blocker.STOPPED_WORKER, (pid, main.wakes)
            # One thread hands out the descriptors of shared tensors, and one of rtj's waits for signals.
            listeners = [tid for tid, each in usage.threads.items() if each.wait is Wait.LISTENING]
            if mark := of_process(pid, usage, listeners):
                return Blocker.DEADLOCKED_WORKER, mark
    return None


def gil_waiters(usage: Usage, sampler: int) -> set[int]:
    """Call this only while the sampler can't run. Where it waits shows where the GIL is."""
    if not (gil := usage.sampler_futex):
        return set()
    return {sampler, *(tid for tid, each in usage.threads.items() if abs(each.futex - gil) < _FUTEX_SPAN_BYTES)}


def is_in_host_collective(main: ThreadUsage, usage: Usage, is_recorded: bool) -> bool:
    """gloo waits on a condition variable: with its timeout, or for a thread of its own that does."""
    is_gloo_at_work = any(each.name == _GLOO_WORKER and each.wait is Wait.TIMED for each in usage.threads.values())
    return main.wait is Wait.TIMED or (main.wait is Wait.LOCK and (is_recorded or is_gloo_at_work))
