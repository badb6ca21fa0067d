"""Whether a job's pods fit the nodes and the namespace's quotas."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from rtj.api.model import Json
from rtj.api.units import ONE, Amounts, amounts_in
from rtj.cli.doctor.findings import Finding, failed, ok, skipped, warning
from rtj.cluster.jobs import Job
from rtj.cluster.nodes import NodeCapacity, requests_of
from rtj.policy.observed_state import ObservedState, PolicySettings
from rtj.policy.scheduling import reasons
from rtj.policy.scheduling.reasons import measure_fit

_QUOTA_REMEDY = "Raise the quota, free some of it, or ask for less."


def check_room(
    job: Job,
    pod_spec: Json,
    nodes: Sequence[Json] | None,
    used: Mapping[str, Amounts] | None,
    settings: PolicySettings,
    autoscales: bool,
) -> Finding:
    """`used` has what other pods take of each node, if the user may know that."""
    if nodes is None:
        return skipped("You may not list nodes.")
    rooms = [replace(room, used=(used or {}).get(room.name, Amounts())) for room in map(NodeCapacity.from_json, nodes)]
    troubled = [room.name for room in rooms if settings.signals.read(room.taints)]
    room = measure_fit(rooms, pod_spec, requests_of(pod_spec), own={}, avoided={}, troubled=troubled)
    observed, spec = ObservedState(job, (), 0.0, settings=settings), job.spec
    if room.places < spec.sizes[0]:
        reason, remedy = reasons.explain_poor_fit(observed, room, spec.sizes[0])
        if autoscales:
            return warning(f"{reason.message} An autoscaler may yet add nodes.", remedy)
        return (failed if reason.name == reasons.NEVER_FITS else warning)(reason.message, remedy)
    counts = reasons.describe_fit(observed, room)
    if room.places < spec.replicas + spec.spares:
        message = f"{counts} It would start with {min(room.places, spec.replicas)} pod(s), and lack the rest."
        return warning(message, "Add nodes, or lower replicas or spares.")
    return ok(counts if used is not None else f"{counts} You may not see what other pods take of them.")


def check_quotas(job: Job, pod_spec: Json, quotas: Sequence[Json] | None, own_pods: int) -> Iterator[Finding]:
    """`own_pods` are those that the job has already, which the quotas count as used."""
    if quotas is None:
        yield skipped("You may not list the namespace's quotas.")
        return
    charges, least, most = _charges(pod_spec), job.spec.sizes[0], job.spec.replicas + job.spec.spares
    limits = []
    for quota in (each for each in quotas if _applies(each["spec"], pod_spec)):
        hard, used = amounts_in(quota["spec"].get("hard")), amounts_in(quota.get("status", {}).get("used"))
        for key in sorted(hard.keys() & charges.keys()):
            ever = hard[key] // charges[key]
            now = min(ever, max(0, hard[key] - used[key]) // charges[key] + own_pods)
            limits.append((ever >= least, now, ever, f"The quota {quota['metadata']['name']}", key))
    if not limits:
        yield ok("No quota limits it.")
        return
    _, now, ever, quota_name, key = min(limits)
    if ever < least:
        yield failed(f"{quota_name} allows {ever} of the {least} pod(s) that it needs, by {key}.", _QUOTA_REMEDY)
    elif now < most:
        yield warning(f"{quota_name} has room for {now} of its {most} pod(s) at present, by {key}.", _QUOTA_REMEDY)
    elif now == most and not job.spec.spares:
        message = f"{quota_name} has room for its {most} pod(s) and no more, by {key}."
        yield warning(message, "Allow one more, so that a replacement need not wait for the old pod to be gone.")
    else:
        yield ok(f"{quota_name} has room for {now} of its pods.")


def _charges(pod_spec: Json) -> Amounts:
    """What one pod counts for, by a quota's keys."""

    def by_limits(part: Json) -> Json:
        return {**part, "resources": {"limits": (part.get("resources") or {}).get("limits")}}

    containers = {key: [*map(by_limits, pod_spec.get(key) or ())] for key in ("containers", "initContainers")}
    requests, limits = requests_of(pod_spec), requests_of({**by_limits(pod_spec), **containers})
    charges = Counter({"pods": ONE, "count/pods": ONE})
    charges.update({f"requests.{name}": amount for name, amount in requests.items()})
    charges.update({name: amount for name, amount in requests.items() if "/" not in name})
    charges.update({f"limits.{name}": amount for name, amount in limits.items() if "/" not in name})
    return +charges


def _applies(quota_spec: Json, pod_spec: Json) -> bool:
    """The sidecar has requests, so no pod is BestEffort."""
    priority, has_deadline = pod_spec.get("priorityClassName"), "activeDeadlineSeconds" in pod_spec
    traits = {"Terminating": has_deadline, "NotTerminating": not has_deadline, "NotBestEffort": True}
    traits["PriorityClass"] = bool(priority)

    def holds(term: Json) -> bool:
        if term["operator"] in ("In", "NotIn"):
            return bool(
                (term["scopeName"] == "PriorityClass" and priority in term["values"]) == (term["operator"] == "In")
            )
        return bool(traits.get(term["scopeName"], False) == (term["operator"] == "Exists"))

    terms = [{"scopeName": scope, "operator": "Exists"} for scope in quota_spec.get("scopes", ())]
    return all(map(holds, terms + quota_spec.get("scopeSelector", {}).get("matchExpressions", [])))
