"""Keeping new pods off nodes that cause faults.

A fault that is blamed on a node is a strike against it. Enough strikes, or one proven fault, quarantine the node for a
while. Strikes are stored in the status of the job that was hit, and count only within its namespace. So one tenant's
reports can't take nodes from another, and the operator needs no right to change a node.
"""

from collections.abc import Iterable, Sequence

from rtj.api.status import JobStatus, Strike
from rtj.policy.decision import Blame, Decision, Fault
from rtj.policy.observed_state import ObservedState, PolicySettings
from rtj.text import plural

_MAX_STRIKES = 30
_MAX_REASON_CHARACTERS = 200
_SAME_FAULT_SECONDS = 60.0  # strikes of different jobs within this time are for the same fault


def record_strike(observed: ObservedState, decision: Decision, fault: Fault) -> None:
    """Record a strike if `fault` is blamed on its node, and quarantine the node if that is now due."""
    status, settings, now = decision.status, observed.settings, observed.now
    if fault.blame is Blame.NONE or fault.node is None:
        return
    new = Strike(node=fault.node, time=now, reason=fault.headline[:_MAX_REASON_CHARACTERS])
    status.strikes.append(new)
    count = _count_strikes(observed, status, fault.node)
    if fault.blame is Blame.PROVEN or count >= settings.quarantine_strikes:
        new.quarantined_until = now + settings.quarantine_seconds
        if limit := _max_quarantined(observed):
            message = (
                f"Node {fault.node} is quarantined for {settings.quarantine_seconds / 60:g} minutes, after "
                f"{plural(count, 'fault')}. At most {plural(limit, 'node')} can be quarantined at a time, the newest "
                f"first. {new.reason}"
            )
            decision.warn("NodeQuarantined", message)
    if len(status.strikes) > _MAX_STRIKES:
        status.strikes.remove(min(status.strikes[:-1], key=lambda each: each.quarantined_until is not None))


def drop_expired_strikes(observed: ObservedState, decision: Decision) -> None:
    """Remove the strikes that have expired, and those against nodes that a user has released."""
    job, strikes = observed.job, [each for each in decision.status.strikes if _is_current(observed, each)]
    for node in sorted({each.node for each in strikes if job.has_released(each)}):
        decision.emit("NodeReleased", f"A user released node {node}, so its faults no longer count against it.")
    decision.status.strikes = [each for each in strikes if not job.has_released(each)]


def expiry_of(strike: Strike, settings: PolicySettings) -> float:
    """Return when the strike stops counting."""
    return strike.quarantined_until or strike.time + settings.quarantine_seconds


def count_faults(times_by_job: Iterable[Sequence[float]]) -> int:
    """Return the number of faults, given each job's strike times. Several jobs' strikes at one time are one fault."""
    times: list[float] = []
    for own in times_by_job:
        times += [time for time in own if all(abs(time - other) > _SAME_FAULT_SECONDS for other in times)]
    return len(times)


def quarantined_nodes(observed: ObservedState, status: JobStatus) -> set[str]:
    """Return the quarantined nodes, newest first up to a cap, so that a burst of faults leaves somewhere to run."""
    strikes = [each for each in _current_strikes(observed, status) if (each.quarantined_until or 0) > observed.now]
    newest_first = dict.fromkeys(each.node for each in sorted(strikes, key=lambda each: (-each.time, each.node)))
    return set(list(newest_first)[: _max_quarantined(observed)])


def nodes_to_leave(observed: ObservedState, status: JobStatus) -> set[str]:
    """Return the nodes that this job has itself quarantined. The faults of other jobs move no running pod."""
    own = {each.node for each in status.strikes if each.quarantined_until}
    return own & quarantined_nodes(observed, status) if own else own


def is_possible(observed: ObservedState) -> bool:
    """Return whether the settings and the number of nodes allow any quarantine."""
    return _max_quarantined(observed) > 0


def suspect_nodes(observed: ObservedState, status: JobStatus) -> frozenset[str]:
    """Return the nodes with a current strike from any job of the namespace."""
    return frozenset(each.node for each in _current_strikes(observed, status))


def _max_quarantined(observed: ObservedState) -> int:
    share, nodes = observed.settings.quarantine_share, observed.cluster.node_count
    return max(0, min(max(1, int(share * nodes)), nodes - 1)) if share else 0


def _is_current(observed: ObservedState, strike: Strike) -> bool:
    return observed.now < expiry_of(strike, observed.settings)


def _current_strikes(observed: ObservedState, status: JobStatus) -> list[Strike]:
    return [each for job in (status.strikes, *observed.cluster.strikes) for each in job if _is_current(observed, each)]


def _count_strikes(observed: ObservedState, status: JobStatus, node: str) -> int:
    jobs = (status.strikes, *observed.cluster.strikes)
    return count_faults(
        [each.time for each in job if each.node == node and _is_current(observed, each)] for job in jobs
    )
