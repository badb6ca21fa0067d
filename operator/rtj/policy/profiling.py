"""`spec.profiling`: what the pods are asked to profile, and `status.profiling`, which says where the traces are.

A request is tried in at most two attempts, since the profiler itself may be what ends them.
"""

import functools
from collections.abc import Sequence

from rtj.api.profiling import MAX_LISTED_TRACES, ProfilePhase, ProfilingStatus, TraceFile
from rtj.api.status import JobStatus
from rtj.cluster.pods import Pod
from rtj.policy.decision import Decision
from rtj.policy.observed_state import ObservedState
from rtj.text import plural
from trainer_sidecar.protocol.pod import AttemptReport
from trainer_sidecar.protocol.profiling import ProfileRequest, Trace, TraceState, matches, worker_name

_MAX_TRIES = 2
_MAX_PATH_CHARACTERS = 1200
_MAX_NOTE_CHARACTERS = 400
_FINAL_PHASES = (ProfilePhase.DONE, ProfilePhase.FAILED)


def request_for(observed: ObservedState, status: JobStatus) -> ProfileRequest | None:
    """Return the request to send to the pods, or None if there is nothing left to capture."""
    spec, record = observed.job.spec, status.profiling
    if record is None or not record.workers:
        return None
    earlier_tries = record.tries - (record.tries > 0 and record.attempt == status.attempt)
    if record.attempt != status.attempt and (record.phase in _FINAL_PHASES or earlier_tries >= _MAX_TRIES):
        return None
    is_past = (status.checkpoint_step or 0) >= record.steps.stop - 1
    # If it is nsys that makes the ranks fail, that must not fail the job.
    is_last_chance = status.restarts_counted >= max(1, spec.run_policy.backoff_limit)
    return ProfileRequest(
        tuple(record.workers),
        record.steps.start,
        record.steps.stop,
        record.path,
        spec.profiling.options,
        may_wrap=not (is_past or is_last_chance),
        is_retry=earlier_tries > 0,
    )


def update_status(observed: ObservedState, decision: Decision) -> None:
    """Update `status.profiling` from the spec and the pods' traces, and emit an event when a capture ends."""
    status = decision.status
    status.profiling = before = _reconcile_with_spec(observed, status.profiling)
    if before is None:
        return
    record = before.model_copy(deep=True)
    runs = [(pod, run) for pod in observed.pods if (run := observed.run(pod, status.attempt))]
    _update_from_traces(observed, status, record, runs)
    if (record.phase, record.attempt) != (before.phase, before.attempt):
        _emit_outcome(record, decision)
    elif record != before and all(run.alive for _, run in runs):
        # The traces of many pods come in one by one, and are written along with progress.
        due = (status.update_time or 0) + observed.settings.status_seconds
        if not decision.due_or_requeue(due, observed.now):
            return
    status.profiling = record


def _reconcile_with_spec(observed: ObservedState, record: ProfilingStatus | None) -> ProfilingStatus | None:
    """Return the record for the spec's request: the stored one if the request is the same, or else a new one."""
    spec = observed.job.spec
    asked, folder = spec.profiling, spec.profiling.folder(spec.checkpoint.path)
    if not (asked.workers and asked.steps and asked.steps.start < asked.steps.stop):
        return record.model_copy(update={"workers": []}) if record and record.tries else None
    if record and (record.workers, record.steps) == (asked.workers, asked.steps):
        return record if record.tries else record.model_copy(update={"path": folder})
    return ProfilingStatus(path=folder, workers=asked.workers, steps=asked.steps)


def _update_from_traces(
    observed: ObservedState, status: JobStatus, record: ProfilingStatus, runs: Sequence[tuple[Pod, AttemptReport]]
) -> None:
    steps = record.steps.start, record.steps.stop
    found = [(pod, trace) for pod, run in runs for trace in run.traces if (trace.start, trace.stop) == steps]
    found.sort(key=lambda each: each[1].rank)
    traces = [trace for _, trace in found]
    have_all_reported = status.current is not None and sum(run.ranks > 0 for _, run in runs) >= status.current.size
    is_ending = status.live is None or any(run.failures for _, run in runs)
    is_ending |= have_all_reported and not any(run.alive for _, run in runs)
    if not traces:
        if record.phase is ProfilePhase.CAPTURING and (is_ending or record.attempt != status.attempt):
            record.phase, record.message = ProfilePhase.INTERRUPTED, _describe_interruption(record)
        elif record.phase is ProfilePhase.WAITING and have_all_reported:
            record.message = _why_unreachable(observed, record, [run for _, run in runs])
        return
    if record.attempt != status.attempt:
        record.phase, record.message = ProfilePhase.CAPTURING, None
        record.attempt, record.tries = status.attempt, record.tries + 1
    _record_trace_files(record, [(pod, trace) for pod, trace in found if trace.state is TraceState.WRITTEN])
    is_pending = (
        not have_all_reported  # as after a restart of the operator
        or any(trace.state is TraceState.CAPTURING for trace in traces)
        or len(traces) < _count_matching(tuple(record.workers), sum(run.ranks for _, run in runs))
    )
    if record.phase is not ProfilePhase.CAPTURING or (is_pending and not is_ending):
        return
    if is_pending or any(trace.is_cut_short for trace in traces):
        record.phase, record.message = ProfilePhase.INTERRUPTED, _describe_interruption(record)
    else:
        record.phase, record.message = (
            ProfilePhase.DONE if record.traces else ProfilePhase.FAILED,
            _describe_notes(traces),
        )


def _record_trace_files(record: ProfilingStatus, written: Sequence[tuple[Pod, Trace]]) -> None:
    record.traced_workers = max(record.traced_workers, len(written))
    for pod, trace in written[:MAX_LISTED_TRACES]:
        file = TraceFile(
            worker=worker_name(trace.rank),
            pod=pod.name,
            path=trace.path[:_MAX_PATH_CHARACTERS],
            first_step=trace.first_step,
            last_step=trace.last_step,
        )
        if file not in record.traces:
            record.traces.append(file)
    record.traces.sort(key=lambda each: (len(each.worker), each.worker))
    del record.traces[MAX_LISTED_TRACES:]


def _why_unreachable(observed: ObservedState, record: ProfilingStatus, runs: Sequence[AttemptReport]) -> str | None:
    """Return why the request can never be met, if it can't."""
    # The ranks below a command that runs once per pod are not counted by their pod.
    ranks = max(sum(run.ranks for run in runs), len(runs) * observed.job.spec.ranks_per_pod)
    if not _count_matching(tuple(record.workers), ranks):
        return f"No pattern matches a worker: they are {worker_name(0)} to {worker_name(ranks - 1)}."
    last_step = runs[0].progress and runs[0].progress.last_step
    if last_step and last_step < record.steps.start:
        return f"The training loop ends at step {last_step}, before step {record.steps.start}."
    return None


def _describe_interruption(record: ProfilingStatus) -> str:
    sequel = "A restart tries once more." if record.tries < _MAX_TRIES else "They are not tried again."
    return f"Attempt {record.attempt} ended within these steps. {sequel}"


def _describe_notes(traces: Sequence[Trace]) -> str | None:
    noted = [trace for trace in traces if trace.note]
    if not noted:
        return None
    first = min(noted, key=lambda trace: trace.state is not TraceState.FAILED)
    others = f" (and {len(noted) - 1} more)" if len(noted) > 1 else ""
    return f"{worker_name(first.rank)}{others}: {first.note[:_MAX_NOTE_CHARACTERS]}."


def _emit_outcome(record: ProfilingStatus, decision: Decision) -> None:
    steps = f"steps {record.steps.start} to {record.steps.stop - 1}"
    traces = f"{plural(record.traced_workers, 'worker')} wrote a trace of {steps} to {record.path}."
    if record.phase is ProfilePhase.DONE:
        decision.emit("ProfileWritten", f"{traces} {record.message or ''}".strip())
    elif record.phase is ProfilePhase.INTERRUPTED:
        decision.warn("ProfileInterrupted", f"{traces} {record.message}")
    elif record.phase is ProfilePhase.FAILED:
        decision.warn("ProfileFailed", f"There is no trace of {steps}. {record.message}")


@functools.lru_cache(maxsize=256)
def _count_matching(patterns: tuple[str, ...], ranks: int) -> int:
    # The number of ranks comes from the pods, so it is capped: a false one must not keep the operator busy.
    return sum(matches(patterns, rank) for rank in range(min(ranks, 100_000)))
