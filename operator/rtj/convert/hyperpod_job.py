"""Translates SageMaker HyperPod's HyperPodPyTorchJob.

Its command calls hyperpodrun, which is torchrun with an agent for HyperPod's operator and a few more options. The call
becomes one of torchrun, without those options.
"""

import re
from collections.abc import Sequence

from rtj.api import names
from rtj.api.names import TORCHRUN_CALL
from rtj.convert import commands
from rtj.convert.draft import Draft, Role, merge_roles, read_role
from rtj.convert.fields import Fields, present, texts_in

_VARIABLES = {"NNODES": "$(PET_NNODES)", "NPROC_PER_NODE": "$(PET_NPROC_PER_NODE)"}
_FOREVER = -1
_NAME = r"(?:[\w./-]*/)?hyperpodrun"
_CALL = re.compile(rf"(?<![\w./-]){_NAME}(?![\w./-])")
_SPACE = r"(?:[ \t]|\\\n)+"
_SHELL_WORD = re.compile(rf"""{_SPACE}((?:"[^"]*"|'[^']*'|\$\([^)]*\)|[^\s;&|"'\\])+)""")
_WITHOUT_VALUE = ("-m", "--module", "--no-python", "--run-path", "--standalone", "--inprocess-restart")
_ADVICE_BY_PREFIX = {
    "--server-": None,  # the agent's own port
    "--pre-train-": "run that script before torchrun, in `sh -c`",
    "--post-train-": "run that script after torchrun, in `sh -c`",
    "--inprocess-": "rtj restarts ranks as processes, so take HyperPod's in-process wrapper out of the script",
    "--shutdown-": "set preemption.signal and terminationGracePeriodSeconds instead",
}


def translate(draft: Draft, spec: Fields) -> None:
    replica_specs = spec.parts("replicaSpecs")
    roles = [read_role(each.text("name") or "", each.count("replicas", 1), each) for each in replica_specs]
    if not any(role.pods for role in roles):
        spec.refuse("replicaSpecs", "needs at least one replica")
    draft.role = role = merge_roles(roles)
    draft.set_ranks_per_pod(spec, "nprocPerNode")
    if spares := sum(each.count("spares", 0) for each in replica_specs):
        draft.allow_resizing("spares", spares)
    _read_elastic_policy(draft, spec.part("elasticPolicy"), sum(each.count("maxReplicas", 0) for each in replica_specs))
    _read_run_policy(draft, spec.part("runPolicy"))
    _replace_hyperpodrun(role)
    if role.words and not TORCHRUN_CALL.search(role.command_line):
        role.warn("the command doesn't show hyperpodrun: if a script of yours calls it, make that torchrun")
    for name, value in _VARIABLES.items():
        if any(re.search(rf"\$[({{]?{name}\b", text) for text in texts_in(role.trainer)):
            role.add_variable(name, value)
    if spec.values.get("nprocPerNode") != "cpu":
        commands.warn_about_ranks_per_cpu(draft)


def _read_elastic_policy(draft: Draft, policy: Fields, most_of_replica_specs: int) -> None:
    """Set `replicas` to HyperPod's largest size, since both operators grow a job as far as there is room."""
    if not policy.values and not most_of_replica_specs:
        return
    role, step = draft.role, policy.count("replicaIncrementStep", 1, least=1)
    listed = policy.take("replicaDiscreteValues", list) or []
    if not all(type(size) is int and size > 0 for size in listed):
        policy.refuse("replicaDiscreteValues", "must be a list of whole numbers from 1 up")
    fewest = policy.count("minReplicas", min(listed, default=role.pods), least=1)
    most = policy.count("maxReplicas", most_of_replica_specs or max(listed, default=role.pods), least=1)
    sizes = sorted(size for size in set(listed) if fewest <= size <= most) if listed else range(fewest, most + 1, step)
    if not sizes:
        policy.refuse("maxReplicas", f"allows no size from {fewest} up")
    if listed or fewest % step:
        elastic = present(minReplicas=sizes[0], sizes=list(sizes[: names.MAX_REPLICAS]))
    else:
        elastic = present(minReplicas=fewest, multipleOf=step if step > 1 else None)
    if draft.allow_resizing("elasticPolicy", elastic) and role.pods != sizes[-1]:
        policy.warn(None, f"makes replicas {sizes[-1]}, since a job grows only to replicas: lower it to take fewer")
        role.pods = sizes[-1]
    advice = "rtj waits for the save, and on a notice for as long as terminationGracePeriodSeconds allows"
    policy.drop("gracefulShutdownTimeoutInSeconds", advice)
    for key in ("scalingTimeoutInSeconds", "faultyScaleDownTimeoutInSeconds"):
        policy.drop(key, "rtj shrinks at once, and grows when the new pods are warm, so nothing need take its place")


def _read_run_policy(draft: Draft, policy: Fields) -> None:
    draft.allow_restarts(policy.number("jobMaxRetryCount"), "jobMaxRetryCount")
    draft.run_policy |= present(activeDeadlineSeconds=policy.number("activeDeadlineSeconds"))
    if (clean := policy.text("cleanPodPolicy")) in ("All", "None"):
        draft.run_policy["cleanPodPolicy"] = clean
    else:
        policy.drop("cleanPodPolicy", "choose All, None or Running for runPolicy.cleanPodPolicy")
    if (seconds := policy.count("ttlSecondsAfterFinished", _FOREVER, least=_FOREVER)) > 0:
        draft.run_policy["ttlSecondsAfterFinished"] = seconds
    elif seconds == 0:  # HyperPod's default
        policy.drop(
            "ttlSecondsAfterFinished", "0 would delete the job and its logs as it ends; set it if you want that"
        )
    if policy.flag("suspend"):
        draft.spec["suspend"] = True
    policy.drop("workloadMode", "rtj has one mode, in which the job ends with its command", unless=("Job",))
    advice = "rtj restarts in place and replaces only bad pods; see runPolicy.backoffLimit and backoffResetAfter"
    policy.drop("restartPolicy", advice)
    for key in ("startupDeadlineSeconds", "faultDeadlineSeconds"):
        policy.drop(key, "a job never fails for waiting, unless you set runPolicy.activeDeadlineSeconds")
    for rule in policy.parts("logMonitoringConfiguration"):
        rule.warn(
            None, f"({rule.text('name')}) is not carried over, since rtj reads no logs: {_advice_for_log_rule(rule)}"
        )
        rule.ignore_the_rest()


def _advice_for_log_rule(rule: Fields) -> str:
    if "metricThreshold" in rule.values:
        return "it finds slow ranks by itself; for any other limit, let the script raise an error"
    if rule.values.get("faultOnMatch"):
        return "let the script exit on that error, and match its message in runPolicy.rules"
    seconds = rule.number("expectedRecurringFrequencyInSeconds")
    return f"it finds hangs by itself, or set hangs.timeout{f' to {seconds}s' if seconds else ''}"


def _replace_hyperpodrun(role: Role) -> None:
    words = role.words
    start = next((index for index, word in enumerate(words) if re.fullmatch(_NAME, word)), None)
    removed: set[int] = set()
    if start is not None:
        removed = {start + 1 + index for index in _hyperpod_options(role, words[start + 1 :])}
    words = [_replace_in_script(role, word) for word in words]
    split = len(role.trainer.get("command", ()))
    for key, indices in (("command", range(split)), ("args", range(split, len(words)))):
        if key in role.trainer:
            role.trainer[key] = [words[index] for index in indices if index not in removed]


def _replace_in_script(role: Role, script: str) -> str:
    for call in reversed(list(_CALL.finditer(script))):
        words, end = [], call.end()
        while word := _SHELL_WORD.match(script, end):
            words.append(word)
            end = word.end()
        removed = _hyperpod_options(role, [word[1] for word in words])
        kept = "".join(word[0] for index, word in enumerate(words) if index not in removed)
        script = f"{script[: call.start()]}torchrun{kept}{script[end:]}"
    return script


def _hyperpod_options(role: Role, arguments: Sequence[str]) -> list[int]:
    """Return the positions of the words that torchrun would refuse, and warn about them."""
    positions: list[int] = []
    index = 0
    while index < len(arguments) and arguments[index].startswith("-"):
        given, has_value, _ = arguments[index].partition("=")
        name = given.replace("_", "-")
        end = index + (1 if has_value or name in _WITHOUT_VALUE else 2)
        for prefix, advice in _ADVICE_BY_PREFIX.items():
            if name.startswith(prefix):
                positions += range(index, end)
                if advice:
                    option = " ".join(arguments[index:end])
                    role.warn(f"hyperpodrun becomes torchrun, which has no {option}: {advice}", near=given)
        index = end
    return positions
