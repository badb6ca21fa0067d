"""Translates a JobSet, on its own or as the template of a TrainJob's runtime.

The replicated job that trains becomes the new job, together with any others that have its image. One that must complete
before it becomes a plain Job, and the rest are left out with a warning. The failure policies of the JobSet and of its
Job become `backoffLimit` and `rules`.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rtj.api.model import Json
from rtj.api.names import TORCHRUN_CALL
from rtj.convert import mpi_job
from rtj.convert.draft import METADATA_SHAPE, UNLIMITED_RESTARTS, Draft, Role, merge_roles, read_role, torchrun_option
from rtj.convert.fields import Fields, present, texts_in
from rtj.convert.kubeflow import read_manager
from trainer_sidecar.protocol.launching import MPIRUN, LauncherKind

_PREFIX = "jobset.sigs.k8s.io"
_COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_INDEX_VARIABLE = "JOB_COMPLETION_INDEX"
_JOB_INDICES = [f"{_PREFIX}/job-{each}" for each in ("index", "global-index", "group-index")]
_JOB_COUNTS = [f"{_PREFIX}/{each}-replicas" for each in ("replicatedjob", "global", "group")]
_ACTIONS = {
    "FailJobSet": "Fail",
    "RestartJobSet": "Restart",
    "RestartJob": "Restart",
    "RestartJobSetAndIgnoreMaxRestarts": "RestartFree",
    "RestartJobAndIgnoreMaxRestarts": "RestartFree",
}
_CRASH, _POD_RULE = "BackoffLimitExceeded", "PodFailurePolicy"
_ADVICE = "runPolicy.rules can choose by exit code and message, for all pods alike"


@dataclass
class ReplicatedJob:
    fields: Fields
    role: Role
    jobs: int
    starts_after: list[str]
    """The replicated jobs that must be ready or complete before this one starts."""
    runs_after: list[str]
    """Those that must have completed."""

    @property
    def name(self) -> str:
        return self.role.name

    @property
    def metadata(self) -> Fields:
        return self.fields.part("template").part("metadata")

    @property
    def job_spec(self) -> Fields:
        return self.role.fields


def translate(draft: Draft, spec: Fields) -> None:
    jobs = read_jobs(draft, spec)
    main = max(reversed(jobs), key=_training_likelihood)
    concurrent = [job for job in jobs if job.name not in main.runs_after and main.name not in job.runs_after]
    launcher = next((job for job in concurrent if job is not main and MPIRUN.search(job.role.command_line)), None)
    if launcher:
        members = [main, launcher]
        mpi_job.merge_launcher(draft, launcher.role, main.role, slots=main.role.accelerators or 1)
        launcher.role.warn(
            f"nprocPerNode, the slots of each pod, is taken to be {draft.spec['nprocPerNode']}: check it"
        )
    else:
        members = [job for job in concurrent if job.role.trainer.get("image") == main.role.trainer.get("image")]
        draft.role = merge_roles([job.role for job in members])
        keep_ranks_of_torchrun(draft)
    read_shared_fields(draft, spec, jobs, members)
    keep_completion_index(draft, even_if_unused=not launcher)  # a script in the image may read it


def read_jobs(draft: Draft, spec: Fields, usual_names: Sequence[str] = ()) -> list[ReplicatedJob]:
    jobs: list[ReplicatedJob] = []
    for fields in spec.parts("replicatedJobs"):
        job_spec, count = fields.part("template").part("spec"), fields.count("replicas", 1)
        pods = job_spec.count("parallelism", 1)
        if (completions := job_spec.count("completions", pods)) > pods:
            job_spec.drop("completions", "all pods of a job run at once, so replicas follows parallelism")
        role = read_role(fields.text("name") or "", count * min(pods, completions), job_spec, usual_names)
        awaited = {each.text("name") or "": each.text("status") for each in fields.parts("dependsOn")}
        completed = [name for name, status in awaited.items() if status == "Complete"]
        # A job can depend only on those before it, so theirs are known by now.
        completed += [name for earlier in jobs if earlier.name in awaited for name in earlier.runs_after]
        if role.pods:
            jobs.append(ReplicatedJob(fields, role, count, [*awaited], completed))
        else:
            fields.warn(None, "has no pods, and is left out: give it some and convert again if you need it")
            fields.ignore_the_rest()
    if not jobs:
        spec.refuse("replicatedJobs", "needs a job with at least one pod")
    _read_claims(draft, spec, jobs)
    return jobs


def read_shared_fields(
    draft: Draft, spec: Fields, jobs: Sequence[ReplicatedJob], members: Sequence[ReplicatedJob]
) -> None:
    """Read what a JobSet and a TrainJob's runtime share. `members` are the replicated jobs that train."""
    main = next(job for job in members if job.role is draft.role)
    member_names = [job.name for job in members]
    for job in jobs:
        if job.name in member_names:
            _read_member(draft, job, main)
        elif any(job.name in member.runs_after for member in members):
            _convert_to_plain_job(draft, job)
        else:
            advice = "run it as a Job or Deployment of its own, or add its container to the template"
            job.fields.warn(None, f"({job.name}) is left out, since all of a job's pods are alike: {advice}")
            job.fields.ignore_the_rest()
    _read_failure_policy(draft, spec.part("failurePolicy"), main.job_spec, member_names)
    draft.run_policy |= present(
        activeDeadlineSeconds=main.job_spec.number("activeDeadlineSeconds"),
        ttlSecondsAfterFinished=spec.number("ttlSecondsAfterFinished"),
    )
    if spec.flag("suspend"):
        draft.spec["suspend"] = True
    read_manager(spec, f"{_PREFIX}/jobset-controller")
    _read_order(draft, spec, members)
    _read_addresses(draft, spec, jobs, members)


def keep_completion_index(draft: Draft, even_if_unused: bool = False) -> None:
    """Define JOB_COMPLETION_INDEX where a container uses it, since Kubernetes sets it only in a Job's pods."""
    source = {"fieldRef": {"fieldPath": f"metadata.annotations['{_COMPLETION_INDEX}']"}}
    for container in draft.role.containers:
        is_used = any(_INDEX_VARIABLE in text for text in texts_in(container))
        is_set = any(each.get("name") == _INDEX_VARIABLE for each in container.get("env", ()))
        if not is_set and (is_used or (even_if_unused and container is draft.role.trainer)):
            container.setdefault("env", []).insert(0, {"name": _INDEX_VARIABLE, "valueFrom": source})


def _training_likelihood(job: ReplicatedJob) -> tuple[bool, bool, int]:
    return bool(job.role.accelerators), bool(TORCHRUN_CALL.search(job.role.command_line)), job.role.pods


def keep_ranks_of_torchrun(draft: Draft) -> None:
    """Keep torchrun's defaults of one rank on one node, which applied since JobSet sets none of its variables."""
    role, line = draft.role, draft.role.command_line
    if (
        role.accelerators > 1
        and not torchrun_option(line, "nproc-per-node")
        and not role.variable("PET_NPROC_PER_NODE")
    ):
        draft.spec["nprocPerNode"] = 1
    is_sized = torchrun_option(line, "nnodes") or role.variable("PET_NNODES") or "--standalone" in line
    if role.pods > 1 and (call := TORCHRUN_CALL.search(line)) and not is_sized:
        advice = "for separate runs, make a job of each"
        role.warn(f"torchrun had no --nnodes, and now all {role.pods} pods train together: {advice}", near=call[0])


def _read_member(draft: Draft, job: ReplicatedJob, main: ReplicatedJob) -> None:
    draft.add_metadata(job.metadata)
    job.fields.ignore("groupName")
    job.job_spec.ignore("completionMode", "podReplacementPolicy")
    for key in ("backoffLimit", "podFailurePolicy", "activeDeadlineSeconds") if job is not main else ():
        advice = f"all pods follow that of {main.name}, so adjust runPolicy if need be"
        job.job_spec.drop(key, advice, unless=(main.job_spec.values.get(key),))


def _convert_to_plain_job(draft: Draft, job: ReplicatedJob) -> None:
    name, spec = f"{draft.name}-{job.name}", job.job_spec.values | {"template": job.role.template}
    job.role.pod["restartPolicy"] = job.job_spec.values["template"]["spec"].get("restartPolicy", "OnFailure")
    if job.role.pods > 1:
        spec |= {"parallelism": job.role.pods, "completions": job.role.pods, "completionMode": "Indexed"}
    metadata = present(**{key: job.metadata.texts_by_name(key) or None for key in METADATA_SHAPE})
    draft.add_extra_object("batch/v1", "Job", name, metadata, spec)
    order = f" (it must follow {', '.join(dict.fromkeys(job.runs_after))})" if job.runs_after else ""
    job.fields.warn(
        None,
        f"becomes the Job {name}{order}, which rtj doesn't wait for, so the training is suspended: "
        f"after `kubectl wait --for=condition=Complete job/{name}`, set suspend to false",
    )
    job.fields.ignore_the_rest()


def _read_claims(draft: Draft, spec: Fields, jobs: Sequence[ReplicatedJob]) -> None:
    for policy in spec.parts("volumeClaimPolicies"):
        is_retained = policy.part("retentionPolicy").text("whenDeleted") == "Retain"
        for template in policy.parts("templates"):
            metadata: Json = template.take("metadata", {"name": str}) or {}
            volume = metadata.pop("name", None) or template.refuse("metadata", "needs a name")
            claim = f"{volume}-{draft.name}"
            template.ignore("apiVersion", "kind", "status")
            draft.add_extra_object("v1", "PersistentVolumeClaim", claim, metadata, template.take("spec", dict) or {})
            if not is_retained:
                template.warn(None, f"becomes the claim {claim}, which outlives the job: delete it when you are done")
            for role in (job.role for job in jobs):
                mounts = (mount for container in role.containers for mount in container.get("volumeMounts", ()))
                if any(mount.get("name") == volume for mount in mounts):
                    source = {"persistentVolumeClaim": {"claimName": claim}}
                    role.pod.setdefault("volumes", []).append({"name": volume, **source})


def _read_order(draft: Draft, spec: Fields, members: Sequence[ReplicatedJob]) -> None:
    startup, success, names = spec.part("startupPolicy"), spec.part("successPolicy"), {job.name for job in members}
    is_in_order = startup.text("startupPolicyOrder") == "InOrder"
    targets, needs_all = success.take("targetReplicatedJobs", [str]) or names, success.text("operator") != "Any"
    if draft.launcher == LauncherKind.MPI.value:  # mpirun waits for the pods, and its end is the job's
        return
    advice = "all pods start together, so let the command wait for what it needs"
    if is_in_order and len(members) > 1:
        startup.warn(None, f"is not carried over: {advice}")
    for job in (job for job in members if names.intersection(job.starts_after)):
        job.fields.warn("dependsOn", f"is not carried over: {advice}")
    if not (needs_all and names.issubset(targets)):
        success.warn(None, "is not carried over: the job succeeds when every pod's command has exited with 0")


def _read_addresses(
    draft: Draft, spec: Fields, jobs: Sequence[ReplicatedJob], members: Sequence[ReplicatedJob]
) -> None:
    network, advice = spec.part("network"), "pods have no DNS names; the first pod's address is $(MASTER_ADDR)"
    network.ignore("enableDNSHostnames", "publishNotReadyAddresses")
    network.drop("subdomain", advice, unless=(draft.name,))
    spec.drop("coordinator", advice)
    index, job_names = r"(\d+|\$[{(]?\w+[})]?)", "|".join(re.escape(job.name) for job in jobs)
    draft.hostnames = rf"[\w${{}}()-]+-({job_names}|\$[{{(]?\w+[}})]?)-{index}-{index}"
    if len(members) > 1:
        return
    job = members[0]
    draft.constants |= {f"{_PREFIX}/replicatedjob-name": job.name, _JOB_COUNTS[0]: str(job.jobs)}
    # The global and group-wide numbers count the other replicated jobs too.
    indices = _JOB_INDICES if len(jobs) == 1 else _JOB_INDICES[:1]
    if len(jobs) == 1:
        draft.constants |= dict.fromkeys(_JOB_COUNTS, str(job.jobs))
    if job.jobs == 1:
        draft.index_keys.add(_COMPLETION_INDEX)
        draft.constants |= dict.fromkeys(indices, "0")
    elif job.jobs == job.role.pods:
        draft.index_keys.update(indices)
        draft.constants[_COMPLETION_INDEX] = "0"


@dataclass(frozen=True)
class _Rule:
    action: str
    reasons: Collection[str]


def _read_failure_policy(draft: Draft, policy: Fields, job: Fields, role_names: Collection[str]) -> None:
    """Set `backoffLimit` and `rules`. `job` is the spec of the Job whose template all pods get."""
    rules = [rule for fields in policy.parts("rules") if (rule := _read_rule(fields, role_names))]
    restarts, retries = policy.number("maxRestarts"), job.number("backoffLimit")

    def action_on(reason: str) -> str:
        action = next((rule.action for rule in rules if reason in rule.reasons), "Restart")
        return "Fail" if action == "Restart" and not restarts else action

    if policy.text("restartStrategy") == "InPlaceRestart":
        policy.warn("restartStrategy", "is what rtj always does: take JobSet's restart agent out of the template")
        retries = None  # that strategy requires the maximum, so it is no real limit
    if action_on(_CRASH) == "RestartFree":
        draft.run_policy["backoffLimit"] = UNLIMITED_RESTARTS
    elif policy.values or retries is not None:
        runs_of_the_job = 1 if action_on(_CRASH) == "Fail" else 1 + (restarts or 0)
        draft.allow_restarts(runs_of_the_job * (1 + (retries or 0)) - 1, "maxRestarts")
    actions = {"FailJob": action_on(_POD_RULE), "Ignore": "RestartFree", "Count": "Restart"}
    pod_rules = (_read_pod_rule(draft, each, actions) for each in job.part("podFailurePolicy").parts("rules"))
    if translated := [rule for rule in pod_rules if rule]:
        draft.run_policy["rules"] = translated


def _read_rule(fields: Fields, role_names: Collection[str]) -> _Rule | None:
    fields.ignore("name")
    action = _ACTIONS.get(fields.text("action") or "")
    reasons = fields.take("onJobFailureReasons", [str]) or [_CRASH, _POD_RULE]
    targets = fields.take("targetReplicatedJobs", [str]) or role_names
    is_for_all = set(targets) >= set(role_names) and not fields.take("onJobFailureMessagePatterns")
    if not (action and is_for_all):
        fields.warn(None, f"is not carried over: {_ADVICE}")
        fields.ignore_the_rest()
        return None
    if others := [reason for reason in reasons if reason not in (_CRASH, _POD_RULE)]:
        fields.warn("onJobFailureReasons", f"is not carried over for {', '.join(others)}: {_ADVICE}")
    return _Rule(action, reasons)


def _read_pod_rule(draft: Draft, fields: Fields, actions: dict[str, str]) -> Json | None:
    action, exits = actions.get(fields.text("action") or ""), fields.part("onExitCodes")
    conditions = [each.get("type") for each in fields.take("onPodConditions", [dict]) or ()]
    codes, container = exits.take("values", list), exits.text("containerName")
    if action and codes and not conditions and container in (None, draft.role.trainer["name"]):
        is_in = exits.text("operator") != "NotIn"
        return {"action": action, "exitCodes": [code for code in range(1, 256) if (code in codes) == is_in]}
    if not (action == "RestartFree" and conditions == ["DisruptionTarget"]):
        fields.warn(None, f"is not carried over: a disrupted pod is always replaced for free, and {_ADVICE}")
    fields.ignore_the_rest()
    return None
