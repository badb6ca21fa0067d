"""The objects that `rtj doctor` sends as dry runs, and the checks that interpret the API server's answers."""

import re
from collections.abc import Collection

from rtj.api import names
from rtj.api.model import Json
from rtj.cli.doctor.results import CheckResult, failed, ok, skipped, warning
from rtj.cli.installation import ChartValues
from rtj.cluster.injected import has_sidecar
from rtj.cluster.jobs import Job
from rtj.kube.errors import ApiError
from rtj.manifests.pod import build_pod
from rtj.manifests.sidecar import SHARED_VOLUME, SidecarConfig
from rtj.text import clause, one_line

DryRunResult = Json | ApiError

CHART_SIDECAR_RESOURCES = {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}}
_FORBIDDEN = re.compile(r'User "[^"]*" cannot \w+ resource')
_OWN_DENIAL = f'admission webhook "jobs.{names.GROUP}" denied the request: '
_PREAMBLE = re.compile(
    rf'^({_OWN_DENIAL}|.* cannot be handled as a \w+: (strict decoding error: )?|\S+ "[^"]*" is \w+: )'
)
_NOISE = re.compile(r", (\S+ Invalid value: 0: \S+ accessor error|<nil>: Invalid value).*(?=\]$)")
_WEBHOOK_REMEDY = (
    "Check that the operator is ready, and that the API server can reach it on port 8443 (firewall, NetworkPolicy)."
)
_METADATA = {"generateName": "rtj-doctor-"}
_CONTAINER = {
    "name": names.TRAINER_CONTAINER,
    "image": "none",
    "command": ["python"],
    # With these, Pod Security and quotas admit the pod.
    "resources": {"limits": {"cpu": "1m", "memory": "8Mi"}},
    "securityContext": {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}

# Its volume has a name that rtj reserves. The schema allows that, so only the webhook can refuse it.
BAD_JOB: Json = {
    "apiVersion": names.API_VERSION,
    "kind": names.KIND,
    "metadata": _METADATA,
    "spec": {"replicas": 1, "template": {"spec": {"containers": [_CONTAINER], "volumes": [{"name": SHARED_VOLUME}]}}},
}
INJECTED_POD: Json = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {**_METADATA, "labels": {f"{names.GROUP}/inject": "true"}},
    "spec": {"containers": [_CONTAINER]},
}


def is_forbidden(answer: DryRunResult) -> bool:
    return isinstance(answer, ApiError) and answer.code == 403 and bool(_FORBIDDEN.search(answer.message))


def check_webhooks(job_answer: DryRunResult, pod_answer: DryRunResult, namespace: str) -> list[CheckResult]:
    if isinstance(job_answer, ApiError) and names.UNSERVED_NAMESPACE in job_answer.message:
        return [
            failed(
                f"{names.UNSERVED_NAMESPACE} {namespace}.", "Pass another with -n, or add it to the chart's namespaces."
            )
        ]
    return [check_validation(job_answer), check_injection(pod_answer)]


def check_validation(answer: DryRunResult) -> CheckResult:
    """Interpret the answer to `BAD_JOB`, which the validating webhook must refuse."""
    if not isinstance(answer, ApiError):
        return failed(
            "The webhook for jobs does not answer, so a bad job is admitted and fails later.", _WEBHOOK_REMEDY
        )
    if answer.code == 404 and answer.about_object:
        return warning(
            f"The webhooks can't be tested: {_refusal(answer)}.", "Create the namespace, or pass another with -n."
        )
    return ok("The webhook for jobs answers.") if _OWN_DENIAL in answer.message else _webhook_skipped("job", answer)


def check_injection(answer: DryRunResult) -> CheckResult:
    """Interpret the answer to `INJECTED_POD`, to which the mutating webhook must add the sidecar."""
    if isinstance(answer, ApiError):
        return _webhook_skipped("pod", answer)
    if has_sidecar(answer["spec"]):
        return ok("The webhook for pods answers.")
    return failed("The webhook for pods does not answer, so labelled pods run without rtj.", _WEBHOOK_REMEDY)


def check_job(answer: DryRunResult, exists: bool) -> CheckResult:
    """Interpret the answer to the user's job. `exists` says that the dry run was a change to a stored job."""
    if not isinstance(answer, ApiError):
        return ok(f"The cluster would accept it{', as a change to the job of that name' if exists else ''}.")
    if is_forbidden(answer):
        return skipped(f"You may not {'change' if exists else 'create'} jobs there, even in a dry run.")
    if answer.code == 404 and answer.about_object:
        return failed(f"The cluster would refuse it: {_refusal(answer)}.", "Create that, or name another namespace.")
    if answer.code == 404:
        return skipped("The cluster does not know this kind yet.")
    remedy = _remedy(answer) or "Correct the manifest; `kubectl explain rtj.spec` lists the fields."
    return failed(f"The cluster would refuse it: {_refusal(answer)}.", remedy)


def pod_of(job: Job, values: ChartValues) -> Json:
    """Return the job's first pod as the operator would build it, without an owner and with a generated name."""
    own = {
        name: value for name, value in values.sidecar.items() if name in ("image", "resources", "image_pull_secrets")
    }
    given: Json = {"image": "rtj", "resources": CHART_SIDECAR_RESOURCES, **own}
    pod = build_pod(job, SidecarConfig(operator_url="", operator_ca="", **given), "", node_rank=0, first_attempt=0)
    metadata = {key: value for key, value in pod["metadata"].items() if key not in ("name", "ownerReferences")}
    return {**pod, "metadata": {**metadata, **_METADATA}}


def check_pod(answer: DryRunResult, absent: Collection[str]) -> CheckResult:
    """Interpret the answer to that pod. `absent` names the objects that it needs and that don't exist yet."""
    if not isinstance(answer, ApiError):
        return ok("The cluster would accept its pods.")
    if is_forbidden(answer):
        return skipped("You may not create pods there, even in a dry run.")
    reason = _refusal(answer)
    is_about_absent = re.search("(?i)not found|was found", reason) and set(re.findall(r"[\w.-]+", reason)) & set(absent)
    if answer.code == 404 or "exceeded quota" in reason or is_about_absent:  # other checks report these
        return skipped(f"Its pods can't be tried yet: {reason}.")
    remedy = _remedy(answer) or "Change spec.template, or the policy that refuses it."
    return failed(f"The cluster would refuse its pods: {reason}.", remedy)


def _remedy(error: ApiError) -> str | None:
    if "cannot unmarshal" in error.message and "of type string" in error.message:
        return "Put that value in quotes."
    if "only while the job is suspended" in error.message:
        return "Suspend the job first, with `rtj suspend`, or give this one another name."
    return None


def _webhook_skipped(kind: str, error: ApiError) -> CheckResult:
    why = f"you may not create {kind}s" if is_forbidden(error) else clause(_refusal(error) or f"HTTP {error.code}")
    return skipped(f"The webhook for {kind}s is tested by a dry run, but {why}.")


def _refusal(error: ApiError) -> str:
    """Return the API server's reason for a refusal, without its boilerplate."""
    reason = _NOISE.sub("", _PREAMBLE.sub("", one_line(error.message)))
    return (reason[1:].removesuffix("]") if reason.startswith("[") else reason).rstrip(".")
