"""Reads the fields that Kubeflow's kinds share: replica specs, restart policies, the run policy and elastic ranges."""

import re
from collections.abc import Sequence

from rtj.api.names import VOLCANO
from rtj.convert.draft import Draft, Role, read_role
from rtj.convert.fields import Fields, present
from rtj.text import plural

REPLICA_INDEX_LABEL = "training.kubeflow.org/replica-index"
_OWN_CONTROLLERS = ("kubeflow.org/training-operator", "kubeflow.org/mpi-operator")
_GANG_SCHEDULERS = (VOLCANO, "scheduler-plugins-scheduler")
_GROUP_KEYS = ("scheduling.k8s.io/group-name", "scheduling.x-k8s.io/pod-group")
_PERMANENT_EXIT_CODES = list(range(1, 128))


def read_roles(spec: Fields, key: str, wanted: Sequence[str], usual_names: Sequence[str] = ()) -> dict[str, Role]:
    """Return the roles that have pods, in the order of `wanted`. Their names are case-insensitive."""
    specs, roles = spec.part(key), {}
    for name in wanted:
        fields = specs.part(next((each for each in specs.values if each.lower() == name.lower()), name))
        if fields.values and (pods := fields.count("replicas", 1)):
            roles[name] = read_role(name, pods, fields, usual_names)
        else:
            fields.ignore_the_rest()
    if not roles:
        spec.refuse(key, f"needs a {' or a '.join(wanted)} with at least one replica")
    return roles


def hostnames_of(draft: Draft) -> str:
    return rf"{re.escape(draft.name)}-launcher|[\w${{}}()-]+-(master|worker)-(\d+|\$[{{(]?\w+[}})]?)"


def read_restart_policies(draft: Draft, roles: Sequence[Role]) -> None:
    policies = {role.name: role.fields.text("restartPolicy") or "OnFailure" for role in roles}
    chosen = policies[roles[-1].name]
    if len(set(policies.values())) > 1:
        roles[0].fields.warn(
            "restartPolicy",
            f"is not {roles[-1].name}'s {chosen}, which all pods get: adjust runPolicy.backoffLimit if need be",
        )
    draft.fails_at_once = chosen == "Never"
    if chosen == "ExitCode":
        draft.run_policy["rules"] = [{"action": "Fail", "exitCodes": _PERMANENT_EXIT_CODES}]
    elif chosen not in ("Never", "OnFailure"):
        roles[-1].fields.drop("restartPolicy", "rtj restarts after failures only, up to runPolicy.backoffLimit")


def read_run_policy(draft: Draft, spec: Fields, removed_pods: int = 0) -> None:
    """Read `runPolicy`. `removed_pods` is 1 if the source had a launcher pod that the new job does without."""
    # Older versions have these fields in the spec itself.
    for policy in (spec, spec.part("runPolicy")):
        draft.allow_restarts(policy.number("backoffLimit"), "backoffLimit")
        draft.run_policy |= present(
            cleanPodPolicy=policy.text("cleanPodPolicy"),
            activeDeadlineSeconds=policy.number("activeDeadlineSeconds"),
            ttlSecondsAfterFinished=policy.number("ttlSecondsAfterFinished"),
        )
        if policy.flag("suspend"):
            draft.spec["suspend"] = True
        read_manager(policy, *_OWN_CONTROLLERS)
        _read_scheduling_policy(draft, policy.part("schedulingPolicy"), removed_pods)


def read_manager(fields: Fields, *own_controllers: str) -> None:
    fields.drop("managedBy", "rtj runs a job in the cluster that it is applied to", unless=own_controllers)


def _read_scheduling_policy(draft: Draft, fields: Fields, removed_pods: int) -> None:
    role, least = draft.role, fields.number("minAvailable")
    fewest = draft.spec.get("elasticPolicy", {}).get("minReplicas", role.pods)
    if least == role.pods + removed_pods:
        least = role.pods
    if least is not None and not fewest <= least <= role.pods:
        advice = f"the gang is the {plural(fewest, 'pod')} that training needs; elasticPolicy allows fewer"
        fields.drop("minAvailable", advice)
        least = None
    policy = present(
        minAvailable=least,
        minResources=fields.take("minResources", dict),
        queue=fields.text("queue"),
        priorityClass=fields.text("priorityClass"),
        scheduleTimeoutSeconds=fields.number("scheduleTimeoutSeconds") or None,
    )
    metadata = role.template.get("metadata", {})
    has_group = any(key in metadata.get(part, ()) for key in _GROUP_KEYS for part in ("labels", "annotations"))
    if policy:
        draft.run_policy["schedulingPolicy"] = policy
    elif role.pod.get("schedulerName") in _GANG_SCHEDULERS and not has_group:
        draft.run_policy.setdefault("schedulingPolicy", {})
    if policy.keys() == {"scheduleTimeoutSeconds"} and not role.pod.get("schedulerName"):
        fields.warn(None, "makes no PodGroup until the template's schedulerName names your gang scheduler")


def read_elastic_range(draft: Draft, policy: Fields, fewest_key: str, most_key: str) -> None:
    role, fewest, most = draft.role, policy.number(fewest_key, least=1), policy.number(most_key, least=1)
    fewest, most = fewest or most or role.pods, most or fewest or role.pods
    if not fewest <= role.pods <= most:
        size = max(fewest, min(role.pods, most))
        pods = plural(role.pods, "pod")
        policy.warn(None, f"doesn't allow the job's {pods}, so replicas is {size}: change it if need be")
        role.pods = size
    if most > role.pods:
        policy.warn(most_key, f"is not carried over: the job grows only to replicas, {role.pods}; raise that to {most}")
    if fewest < most:
        draft.allow_resizing("elasticPolicy", {"minReplicas": fewest})
    draft.allow_restarts(policy.number("maxRestarts"), "maxRestarts")
    policy.drop("metrics", "rtj makes no autoscaler; point a HorizontalPodAutoscaler of your own at the job")
