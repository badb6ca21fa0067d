"""The policy for injected pods: those that another controller runs, and to which the webhook added rtj's sidecar.

Their own controller restarts them, so rtj only reports hangs and stragglers, asks for saves, and may evict a straggler.
The pods of one owner form a group. The policies for hangs and stragglers read their settings from a job's spec, so
`as_job` presents the group as a job that stays in its first attempt. Its state is only in the operator's memory.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rtj.api import names
from rtj.api.defaults import with_defaults
from rtj.api.model import Json
from rtj.api.policy_state import CurrentAttempt, StoredAttemptState
from rtj.api.spec import JobSpec
from rtj.api.status import JobStatus
from rtj.api.stragglers import StragglerStatus
from rtj.cluster.injected import InjectedPod
from rtj.cluster.jobs import Job, Owner
from rtj.cluster.pods import Pod
from rtj.cluster.signals import SignalClass
from rtj.policy import hangs, preemption
from rtj.policy.decision import Decision, Event
from rtj.policy.desired_state import scores_for
from rtj.policy.observed_state import ObservedState
from rtj.policy.stragglers import reporting
from trainer_sidecar.protocol.pod import CheckpointConfig, DesiredPodState

_ATTEMPT = 1
_EVICTIONS_AN_HOUR = 2
_HOUR = 3600.0
_REQUEUE_SECONDS = 5.0
_UNWATCHED_SECONDS = 90.0


@dataclass
class InjectedGroupState:
    """All that the operator remembers of a group between reconciles."""

    status: JobStatus = field(default_factory=lambda: JobStatus(attempt=_ATTEMPT))
    node_ranks: dict[str, int] = field(default_factory=dict)  # of the pods that train, by uid
    members_digest: str | None = None  # of those pods, and of when their processes started
    is_hung: bool = False
    signals: frozenset[tuple[str, str]] = frozenset()  # each with its pod's uid
    save_request: str = ""
    evictions: dict[str, float] = field(default_factory=dict)  # when, by node
    counts: Counter[str] = field(default_factory=Counter)  # of events, by reason


@dataclass
class InjectedGroupDecision:
    """A `Decision`, with the group's new state and what only groups need."""

    record: InjectedGroupState
    decision: Decision
    ongoing_events: list[Event] = field(default_factory=list)  # listed for as long as they hold, and emitted once
    evict: Pod | None = None
    members_changed: bool = False  # so the timings gathered so far are of other processes


def as_job(injected: InjectedPod, owner: Owner, record: InjectedGroupState, defaults: Json) -> Job:
    """Return the group as a job, with the settings from the pod's annotations and the cluster's defaults."""
    template = {"spec": {"containers": [{"name": names.TRAINER_CONTAINER}]}}
    policies: Json = {name: defaults[name] for name in ("stragglers", "hangs") if name in defaults}
    spec = JobSpec.model_validate(with_defaults({"replicas": 1, "template": template, **injected.policies}, policies))
    return Job(injected.pod.namespace, owner.name, injected.pod.job_uid, spec, record.status, injected_owner=owner)


def decide_for_group(
    observed: ObservedState, injected_pods: Sequence[InjectedPod], before: InjectedGroupState
) -> InjectedGroupDecision:
    """Return what to do about a group of injected pods. `before` is the state that the last reconcile returned."""
    record = copy.deepcopy(before)
    outcome = InjectedGroupDecision(record, Decision(record.status))
    members = _update_members(observed, record)
    outcome.members_changed = record.members_digest != before.members_digest
    observed = replace(observed, assessment=None if outcome.members_changed else observed.assessment)
    if _have_duplicate_ranks(observed, members):
        message = "Several pods have the same rank, so they don't train together, and their speeds are not compared."
        outcome.ongoing_events.append(Event("SeparateRuns", message))
        observed = replace(observed, assessment=None)
    _report_unwatched_and_stopped(observed, outcome, injected_pods)
    _record_steps(observed, record.status)
    _report_hang(observed, outcome, members)
    _request_save_on_signal(observed, outcome, members)
    _report_stragglers(observed, outcome, injected_pods)
    record.counts.update(event.reason for event in outcome.decision.events)
    outcome.decision.desired_states = {pod.uid: _desired_state(observed, record, pod) for pod in observed.pods}
    if members:
        outcome.decision.requeue_at(observed.now + _REQUEUE_SECONDS)
    return outcome


def _update_members(observed: ObservedState, record: InjectedGroupState) -> list[Pod]:
    """Return the pods in which torch runs. If that is another set of processes than before, reset the group's state."""
    runs = [(pod, observed.run(pod, _ATTEMPT)) for pod in sorted(observed.pods, key=lambda pod: pod.name)]
    training = [(pod, run) for pod, run in runs if run and run.alive and run.heartbeat and not pod.all_ended]
    status, identity = record.status, names.digest([(pod.uid, run.started_at) for pod, run in training])
    if identity != record.members_digest:
        record.members_digest, status.replicas = identity, len(training)
        status.current = CurrentAttempt(
            state=StoredAttemptState.LIVE, size=len(training), master_addr="", master_port=0
        )
        status.stragglers = StragglerStatus()
        record.node_ranks = {pod.uid: index for index, (pod, _) in enumerate(training)}
        record.is_hung = False
    return [replace(pod, node_rank=record.node_ranks[pod.uid]) for pod, _ in training]


def _ranks_of(observed: ObservedState, pod: Pod) -> list[int]:
    run = observed.run(pod, _ATTEMPT)
    return [each.rank for each in run.timings.ranks] if run and run.timings else []


def _have_duplicate_ranks(observed: ObservedState, members: Sequence[Pod]) -> bool:
    ranks = [rank for pod in members for rank in _ranks_of(observed, pod)]
    return len(ranks) > len(set(ranks))


def _report_unwatched_and_stopped(
    observed: ObservedState, outcome: InjectedGroupDecision, injected_pods: Sequence[InjectedPod]
) -> None:
    for injected in injected_pods:
        pod = injected.pod
        if injected.not_watched_reason:
            outcome.ongoing_events.append(Event("NotWatched", injected.not_watched_reason, warning=True))
        elif pod.started_at and observed.report(pod) is None:
            since = max(pod.started_at, observed.cluster.listening_since)
            if outcome.decision.due_or_requeue(since + _UNWATCHED_SECONDS, observed.now):
                message = "A pod runs unwatched: its image has no Python 3.10 or newer, or it can't reach the operator."
                outcome.ongoing_events.append(Event("NotWatched", message, warning=True))
    for progress in observed.progresses(_ATTEMPT):
        if (step := progress.stopped_step) is not None and step == progress.saved_step:
            outcome.ongoing_events.append(Event("SavedAndStopped", f"All ranks saved at step {step}, and stopped."))
        elif step is not None:
            outcome.ongoing_events.append(
                Event("SaveMissed", f"The ranks stopped at step {step}, unsaved.", warning=True)
            )


def _record_steps(observed: ObservedState, status: JobStatus) -> None:
    if (step := observed.reported_step(_ATTEMPT)) is not None:
        status.step = step
    saved = [each.saved_step for each in observed.progresses(_ATTEMPT) if each.saved_step is not None]
    status.checkpoint_step = max(saved, default=status.checkpoint_step)


def _report_hang(observed: ObservedState, outcome: InjectedGroupDecision, members: Sequence[Pod]) -> None:
    record, scratch = outcome.record, Decision(outcome.record.status)
    hangs.record_pauses(observed, record.status)
    hang = hangs.check_for_hang(observed, scratch, [*members])
    outcome.decision.events += scratch.events
    if hang and not record.is_hung:
        outcome.decision.warn("Hang" if hang.exit_code is None else "Crash", hang.message)
    elif record.is_hung and not hang:
        outcome.decision.emit("HangEnded", "Training no longer looks hung.")
    if scratch.requeue_time and not hang:
        outcome.decision.requeue_at(scratch.requeue_time)
    record.is_hung = hang is not None


def _request_save_on_signal(observed: ObservedState, outcome: InjectedGroupDecision, members: Sequence[Pod]) -> None:
    """Ask for a save when a new node signal appears.

    The ranks are not asked to stop: a script that exits before its eviction may look finished to its controller.
    """
    record, meanings = outcome.record, (SignalClass.ADVICE, *preemption.UNFIT)
    signals = {
        (pod.uid, classified.signal.key): preemption.describe_signal(pod, classified)
        for pod in members
        if not pod.deleting
        for classified in preemption.signals_about(observed, pod, *meanings)
    }
    if new := sorted(signals.keys() - record.signals):
        record.save_request = names.digest(observed.now)
        can_save = any(each.saves_on_stop for each in observed.progresses(_ATTEMPT))
        remedy = "Asking for a save." if can_save else "The script can't be asked to save, since it has no Training."
        outcome.decision.warn("NodeNotice", f"{signals[new[0]]}. {remedy}")
    record.signals = frozenset(signals)


def _report_stragglers(
    observed: ObservedState, outcome: InjectedGroupDecision, injected_pods: Sequence[InjectedPod]
) -> None:
    record, state, now = outcome.record, outcome.record.status.stragglers, observed.now
    record.evictions = {node: time for node, time in record.evictions.items() if now < time + _HOUR}
    if observed.assessment is None:
        return
    reporting.update_scores(state, observed.assessment)
    reporting.update_slow_ranks(outcome.decision, observed.assessment)
    if len(record.evictions) >= _EVICTIONS_AN_HOUR or any(injected.pod.deleting for injected in injected_pods):
        return
    for suspect in (each for each in state.suspects if each.proven and each.node not in record.evictions):
        for injected in injected_pods:
            is_member = injected.pod.uid in record.node_ranks
            if injected.evicts_stragglers and is_member and suspect.rank in _ranks_of(observed, injected.pod):
                outcome.evict = injected.pod
                return


def _desired_state(observed: ObservedState, record: InjectedGroupState, pod: Pod) -> DesiredPodState:
    return DesiredPodState(
        run_id=observed.job.uid,
        node_rank=record.node_ranks.get(pod.uid, 0),
        nodes=len(record.node_ranks),
        checkpointing=CheckpointConfig(request=record.save_request),
        report_seconds=observed.job.spec.stragglers.report_seconds,
        scores=scores_for(observed, record.status) if 0 in _ranks_of(observed, pod) else None,
    )
