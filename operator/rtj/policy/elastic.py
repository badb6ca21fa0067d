"""At what size a job starts, and when it changes size.

A job whose ranks have weights of their own, as pipeline stages do, keeps its size whatever its spec says.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from rtj.api import names
from rtj.api.policy_state import CurrentAttempt, FixedSize
from rtj.api.spec import JobSpec
from rtj.api.status import Incident, IncidentKind, JobStatus
from rtj.cluster.pods import Pod
from rtj.policy import pods
from rtj.policy.decision import Decision
from rtj.policy.observed_state import Members, ObservedState
from trainer_sidecar.protocol.pod import HealthVerdict

_GATHER_SECONDS = 30.0  # the longest that warm pods wait for others that are on their way
_FIRST_STABILIZATION_SECONDS = 5.0
_LONGEST_STABILIZATION_SECONDS = 600.0
_FLAP_WINDOW_SECONDS = 1800.0
_MIN_GAIN_PER_DOWNTIME = 2  # times its pauses that a growth should gain
_NAMED_PODS = 3
_VOLUNTARY_KINDS = (IncidentKind.RESCALE, IncidentKind.STRAGGLER)  # no capacity was taken away


def members_to_start(observed: ObservedState, decision: Decision, usable: Members) -> list[Pod]:
    """If the pods that a fault has left are enough, no new one is waited for.

    Otherwise those on their way are, for a while, since growing costs a restart.
    """
    status = decision.status
    warm = pods.next_members(observed, status, usable)
    if not warm:
        status.scheduling.enough_since = None
        return []
    if len(warm) == len(usable):
        return warm

    def is_back_soon(pod: Pod) -> bool:
        return _is_briefly_unready(observed, status, pod)

    full = pods.next_members_including(
        observed, status, usable, lambda pod: is_back_soon(pod) or _is_starting(observed, pod)
    )
    if status.recovery:
        has_newcomer = any((pod.started_at or 0) > status.open_incident.time for pod in warm)
        if not (has_newcomer and len(full) > len(warm)):
            full = pods.next_members_including(observed, status, usable, is_back_soon)
    return warm if full == warm or _start_or_check_timer(observed, decision, _GATHER_SECONDS) else []


def plan_rescale(observed: ObservedState, decision: Decision, usable: Members) -> str | None:
    """Return why the live attempt is to stop for one of another size, if it is. The new pods are warm by then."""
    status, spec, live = decision.status, observed.job.spec, decision.status.live
    assert live
    size = len(pods.next_members(observed, status, usable))
    if status.scheduling.queue_group:  # a group of another size has to be admitted afresh
        size = spec.replicas
    is_by_hand = spec.replicas != (live.wanted or live.size)
    if size and (live.size not in spec.sizes or (is_by_hand and size == spec.replicas != live.size)):
        return f"The size was changed from {live.size} to {size} pods."
    if size <= live.size or not _can_stop_without_loss(observed, status, live):
        status.scheduling.enough_since = None
        return None
    more = pods.next_members_including(observed, status, usable, lambda pod: _is_starting(observed, pod))
    seconds = max(_stabilization_seconds(observed, status, size), _GATHER_SECONDS if len(more) > size else 0.0)
    if not _start_or_check_timer(observed, decision, seconds):
        return None
    status.scheduling.enough_since = None
    return f"More pods are warm, so the job grows from {live.size} to {size}."


def report_size_and_spares(observed: ObservedState, decision: Decision, members: Sequence[Pod]) -> None:
    """Call this as an attempt begins."""
    status, size, replicas = decision.status, len(members), observed.job.spec.replicas
    before = status.current.size if status.current and status.replicas else None
    if status.recovery and before != size:
        status.open_incident.replicas = size
    if size < (before or replicas) and size < replicas:
        decision.warn("Shrunk", f"The job trains with {size} of its {replicas} pods, and grows when more are warm.")
    if substitutes := [
        (pod, node_rank) for node_rank, pod in enumerate(members) if pod.node_rank >= (before or replicas)
    ]:
        moved = [f"{pod.name} takes node rank {rank}" for pod, rank in substitutes if pod.node_rank != rank]
        if moved and observed.job.spec.spares:
            more = f", and {len(moved) - _NAMED_PODS} more" if len(moved) > _NAMED_PODS else ""
            decision.emit("SparePromoted", f"Spare {', '.join(moved[:_NAMED_PODS])}{more}.")


def record_warm_up_time(observed: ObservedState, status: JobStatus, members: Sequence[Pod]) -> None:
    """Call this as an attempt begins. Only one that has waited for all of its pods shows when they got warm."""
    if all(pod.first_attempt > status.attempt for pod in members):
        scheduled_at = max(pod.scheduled_at or pod.created_at for pod in members)
        status.scheduling.warm_up_seconds = round(max(0.0, observed.now - scheduled_at), 1)


def record_warm_spares(observed: ObservedState, status: JobStatus, usable: Members) -> None:
    if not observed.job.spec.spares:
        status.spares = None
    elif status.live:
        status.spares = sum(observed.is_ready(pod, status) for pod in usable[status.live.size :])


def _start_or_check_timer(observed: ObservedState, decision: Decision, seconds: float) -> bool:
    scheduling = decision.status.scheduling
    scheduling.enough_since = scheduling.enough_since or round(observed.now, 3)
    return decision.due_or_requeue(scheduling.enough_since + seconds, observed.now)


def _is_starting(observed: ObservedState, pod: Pod) -> bool:
    link = observed.links.get(pod.uid)
    return pod.pending_reason is None and (link is None or link.lost_at is None)


def _is_briefly_unready(observed: ObservedState, status: JobStatus, pod: Pod) -> bool:
    """A survivor checks its GPUs after a fault, and a sidecar takes a moment to find a new operator."""
    report, since = observed.report(pod), observed.cluster.listening_since
    if report is None:
        return pod.started_at is not None and pod.started_at <= since and observed.now < since + _GATHER_SECONDS
    is_checking = observed.is_connected(pod) and report.health.verdict is HealthVerdict.CHECKING
    return is_checking and observed.run(pod, status.attempt) is not None


def _can_stop_without_loss(observed: ObservedState, status: JobStatus, live: CurrentAttempt) -> bool:
    """Growing is not worth a lost step. What a script without `Training` saves on a signal, rtj can't know."""
    runs = [run for run in observed.runs(status.attempt) if run.started_at is not None]
    is_finishing = any(not run.alive for run in runs)
    would_lose_steps = any(
        each.last_step is not None and (not each.saves_on_stop or (status.step or 0) >= each.last_step)
        for each in observed.progresses(status.attempt)
    )
    return status.recovery is None and len(runs) == live.size and not (is_finishing or would_lose_steps)


def _stabilization_seconds(observed: ObservedState, status: JobStatus, size: int) -> float:
    """Return how long new pods must stay warm: three times longer for each recent growth that was in vain."""
    recent = [each for each in status.incidents if each.replicas and observed.now < each.time + _FLAP_WINDOW_SECONDS]
    flaps = sum(
        _was_wasted(growth, loss, earlier=recent[:index])
        for index, (growth, loss) in enumerate(pairwise(recent))
        if growth.kind is IncidentKind.RESCALE and loss.kind not in _VOLUNTARY_KINDS
    )
    if not flaps and size == observed.job.spec.replicas:
        return 0.0  # no further pod can join them
    return min(_LONGEST_STABILIZATION_SECONDS, _FIRST_STABILIZATION_SECONDS * 3.0**flaps)


def _was_wasted(growth: Incident, loss: Incident, earlier: Sequence[Incident]) -> bool:
    """On spot capacity, one node after another is lost. That is no reason to leave their successors idle."""
    assert growth.replicas and loss.replicas
    gained = (loss.time - growth.time) * (1 - loss.replicas / growth.replicas)
    paused = (growth.downtime_seconds or 0) + (loss.downtime_seconds or 0)
    return gained < _MIN_GAIN_PER_DOWNTIME * paused or any(each.node == loss.node for each in earlier)


def apply_fixed_size(observed: ObservedState, decision: Decision) -> ObservedState:
    """Return the situation with the size that the job can have."""
    status, spec = decision.status, observed.job.spec
    checkpoints = names.digest(spec.template_hash, spec.checkpoint.path, status.stages_done)
    is_as_begun = status.live is not None and status.template_hash == spec.template_hash
    if is_as_begun and any(each.fixes_size for each in observed.progresses(status.attempt)):
        status.fixed_size = status.fixed_size or FixedSize(replicas=status.replicas, checkpoints=checkpoints)
    if status.fixed_size and status.fixed_size.checkpoints != checkpoints:
        status.fixed_size = None
    if (fixed := status.fixed_size) is None or spec.sizes == [fixed.replicas]:
        return observed
    if fixed.refused != spec.replicas:
        fixed.refused = spec.replicas
        decision.warn(
            "SizeFixed",
            f"The job stays at {fixed.replicas} pod(s): it would not go on exactly at another size, as when its ranks "
            "have weights of their own. Shard them as DTensors, or start over with a new checkpoint path.",
        )
    spec = JobSpec.model_validate({**spec.to_json(), "replicas": fixed.replicas, "elasticPolicy": None})
    return replace(observed, job=replace(observed.job, spec=spec))
