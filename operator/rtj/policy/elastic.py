"""`spec.elasticPolicy` and `spec.spares`: the size at which an attempt starts, and when the job changes size.

After a fault the job goes on with the pods that are left, if the spec allows that size. Growing costs a restart, so it
waits until the new pods have stayed warm for a while, and for longer if recent growths were wasted.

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
from rtj.text import plural
from trainer_sidecar.protocol.pod import HealthVerdict

_GATHER_SECONDS = 30.0  # the longest that warm pods wait for others that are still starting
_FIRST_STABILIZATION_SECONDS = 5.0
_LONGEST_STABILIZATION_SECONDS = 600.0
_FLAP_WINDOW_SECONDS = 1800.0
_MIN_GAIN_PER_DOWNTIME = 2  # a growth should gain this many times the downtime that it causes
_NAMED_PODS = 3
_VOLUNTARY_KINDS = (IncidentKind.RESCALE, IncidentKind.STRAGGLER)  # no capacity was taken away


def plan_members(observed: ObservedState, decision: Decision, usable: Members) -> list[Pod]:
    """Return the members with which an attempt should start now, or none if the job should wait.

    If the pods that a fault has left are enough, no new pod is waited for. Otherwise the pods that are starting are
    waited for, up to a limit, since growing later would cost a restart. `status.scheduling.enough_since` times that
    wait.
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
    """Return why the live attempt should stop for one of another size, if it should. The new pods are warm by then."""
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
    """As an attempt starts, record a new size in the open incident, and emit Shrunk and SparePromoted as they apply."""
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
    """As an attempt starts, record how long its pods took to get warm. That is known only if all of them are new."""
    if all(pod.first_attempt > status.attempt for pod in members):
        scheduled_at = max(pod.scheduled_at or pod.created_at for pod in members)
        status.scheduling.warm_up_seconds = round(max(0.0, observed.now - scheduled_at), 1)


def record_warm_spares(observed: ObservedState, status: JobStatus, usable: Members) -> None:
    if not observed.job.spec.spares:
        status.spares = None
    elif status.live:
        status.spares = sum(observed.is_ready(pod, status) for pod in usable[status.live.size :])


def _start_or_check_timer(observed: ObservedState, decision: Decision, seconds: float) -> bool:
    """Start the timer `enough_since` if it is not running. Return whether `seconds` have passed, or else requeue."""
    scheduling = decision.status.scheduling
    scheduling.enough_since = scheduling.enough_since or round(observed.now, 3)
    return decision.due_or_requeue(scheduling.enough_since + seconds, observed.now)


def _is_starting(observed: ObservedState, pod: Pod) -> bool:
    link = observed.links.get(pod.uid)
    return pod.pending_reason is None and (link is None or link.lost_at is None)


def _is_briefly_unready(observed: ObservedState, status: JobStatus, pod: Pod) -> bool:
    """Return whether the pod will soon be warm again: it is checking its GPUs, or connecting to a new operator."""
    report, since = observed.report(pod), observed.cluster.listening_since
    if report is None:
        return pod.started_at is not None and pod.started_at <= since and observed.now < since + _GATHER_SECONDS
    is_checking = observed.is_connected(pod) and report.health.verdict is HealthVerdict.CHECKING
    return is_checking and observed.run(pod, status.attempt) is not None


def _can_stop_without_loss(observed: ObservedState, status: JobStatus, live: CurrentAttempt) -> bool:
    """Return whether the job can stop without losing a step. Growing is not worth one.

    What a script without `Training` saves on a signal can't be known, so such a script is taken to lose none.
    """
    runs = [run for run in observed.runs(status.attempt) if run.started_at is not None]
    is_finishing = any(not run.alive for run in runs)
    would_lose_steps = any(
        each.last_step is not None and (not each.saves_on_stop or (status.step or 0) >= each.last_step)
        for each in observed.progresses(status.attempt)
    )
    return status.recovery is None and len(runs) == live.size and not (is_finishing or would_lose_steps)


def _stabilization_seconds(observed: ObservedState, status: JobStatus, size: int) -> float:
    """Return how long new pods must stay warm before the job grows: three times longer for each wasted growth."""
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
    """Return whether a growth gained too little before the next loss, or the lost node had been lost before.

    On spot capacity one node after another is lost, which alone is no reason to leave their replacements idle.
    """
    assert growth.replicas and loss.replicas
    gained = (loss.time - growth.time) * (1 - loss.replicas / growth.replicas)
    paused = (growth.downtime_seconds or 0) + (loss.downtime_seconds or 0)
    return gained < _MIN_GAIN_PER_DOWNTIME * paused or any(each.node == loss.node for each in earlier)


def apply_fixed_size(observed: ObservedState, decision: Decision) -> ObservedState:
    """Record a size that the checkpoints depend on. Return the observed state with the spec held to that size."""
    status, spec = decision.status, observed.job.spec
    checkpoints = names.digest(spec.template_hash, spec.checkpoint.path, status.stages_done)
    has_own_template = status.live is not None and status.template_hash == spec.template_hash
    if has_own_template and any(each.fixes_size for each in observed.progresses(status.attempt)):
        status.fixed_size = status.fixed_size or FixedSize(replicas=status.replicas, checkpoints=checkpoints)
    if status.fixed_size and status.fixed_size.checkpoints != checkpoints:
        status.fixed_size = None
    if (fixed := status.fixed_size) is None or spec.sizes == [fixed.replicas]:
        return observed
    if fixed.refused != spec.replicas:
        fixed.refused = spec.replicas
        decision.warn(
            "SizeFixed",
            f"The job stays at {plural(fixed.replicas, 'pod')}: it would not go on exactly at another size, as when "
            "its ranks have weights of their own. Shard them as DTensors, or start over with a new checkpoint path.",
        )
    spec = JobSpec.model_validate({**spec.to_json(), "replicas": fixed.replicas, "elasticPolicy": None})
    return replace(observed, job=replace(observed.job, spec=spec))
