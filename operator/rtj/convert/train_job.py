"""Translates Kubeflow Trainer's TrainJob.

A TrainJob refers to a runtime, which holds a JobSet. The TrainJob's own fields and patches are applied to that JobSet,
which `job_set` then reads. If the runtime is not in the input, the job is built from the TrainJob's fields alone.
"""

import math
from collections.abc import Sequence

from rtj.api.model import Json
from rtj.api.names import VOLCANO
from rtj.api.units import ONE, requests_in
from rtj.convert import commands, job_set, kubeflow, mpi_job
from rtj.convert.documents import Document
from rtj.convert.draft import ENV_SHAPE, POD_SHAPE, RESOURCES_SHAPE, TEMPLATE_SHAPE, Draft, Role
from rtj.convert.fields import Fields, present, unshared
from rtj.convert.job_set import ReplicatedJob
from trainer_sidecar.protocol.launching import MPIRUN

RUNTIME_KINDS = ("ClusterTrainingRuntime", "TrainingRuntime")
_STEP_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"
_NODE_NAMES = ("node", "trainer-node")
_OWN_CONTROLLERS = ("trainer.kubeflow.org/trainjob-controller", "kubeflow.org/trainjob-controller")
_VOLCANO_QUEUE_ANNOTATION = "scheduling.volcano.sh/queue-name"
_COSCHEDULING_SECONDS = 60
_MERGED_LISTS = ("containers", "initContainers")
_LIST_KEYS = {
    **dict.fromkeys((*_MERGED_LISTS, "env", "volumes", "imagePullSecrets", "schedulingGates"), "name"),
    "volumeMounts": "mountPath",
}


def runtime_of(job: Document, documents: Sequence[Document]) -> Document | None:
    """Return the job's runtime. One in the job's file comes first, and of several the last, as with kubectl."""
    kind = job.field("spec", "runtimeRef", "kind") or RUNTIME_KINDS[0]
    title, namespace = f"{kind} {job.field('spec', 'runtimeRef', 'name')}", job.field("metadata", "namespace")
    fitting = [
        each
        for each in documents
        if each.title == title and (not namespace or each.field("metadata", "namespace") in ("", namespace))
    ]
    return max(reversed(fitting), key=lambda each: each.file == job.file, default=None)


def translate(draft: Draft, spec: Fields, runtime: Fields | None) -> None:
    spec.part("runtimeRef").ignore("name", "kind", "apiGroup")
    draft.metadata["labels"] = spec.texts_by_name("labels") | draft.metadata["labels"]
    draft.metadata["annotations"] = spec.texts_by_name("annotations") | draft.metadata["annotations"]
    if runtime:
        runtime.ignore("apiVersion", "kind", "metadata", "status")  # Kubeflow passes none of it on either
        _translate_with_runtime(draft, spec, runtime.part("spec"))
    else:
        _translate_without_runtime(draft, spec)
    draft.run_policy |= present(activeDeadlineSeconds=spec.number("activeDeadlineSeconds") or None)
    if spec.flag("suspend"):
        draft.spec["suspend"] = True
    kubeflow.read_manager(spec, *_OWN_CONTROLLERS)
    if draft.role.trainer.get("command") == ["tune", "run"]:
        draft.role.warn("Kubeflow chose torchtune's recipe and config: add them to the command, after `tune run`")


def _translate_with_runtime(draft: Draft, spec: Fields, runtime: Fields) -> None:
    trainer, policy, template = spec.part("trainer"), runtime.part("mlPolicy"), runtime.part("template")
    jobs = job_set.read_jobs(draft, template.part("spec"), usual_names=_NODE_NAMES)
    _apply_patches(draft, spec, {job.name: job.role for job in jobs})
    draft.add_metadata(template.part("metadata"))
    steps = {job.metadata.texts_by_name("labels").get(_STEP_LABEL): job for job in jobs}
    node = next((job for job in jobs if job.name in _NODE_NAMES), None)
    launcher = next((job for job in jobs if job.name == "launcher" and "mpi" in policy.values), None)
    main = launcher or steps.get("trainer") or node or jobs[-1]
    members = [node, main] if launcher and node else [main]
    _apply_initializers(spec.part("initializer"), steps)
    _apply_trainer(trainer, main.role, [job.role for job in members])
    members[0].role.pods = trainer.count("numNodes", policy.count("numNodes", members[0].role.pods, least=1), least=1)
    members[0].jobs = 1
    if "mpi" in policy.values:
        _use_mpi(draft, trainer, policy.part("mpi"), main.role, members[0].role if len(members) > 1 else None)
    elif "torch" in policy.values:
        draft.role = main.role
        _use_torch(draft, trainer, policy.part("torch"))
    else:
        draft.role = main.role
        job_set.keep_ranks_of_torchrun(draft)
        draft.set_ranks_per_pod(trainer, "numProcPerNode")
        commands.keep_one_process_per_pod(draft)
    policy.drop("flux", "nothing starts Flux, so for an MPI program set launcher.kind to MPI")
    for key in ("jax", "xgboost"):
        policy.drop(key, "rtj sets PyTorch's variables only; derive yours from MASTER_ADDR, RANK and WORLD_SIZE")
    job_set.read_shared_fields(draft, template.part("spec"), jobs, members)
    job_set.keep_completion_index(draft)
    draft.metadata["labels"].pop(_STEP_LABEL, None)
    _read_pod_group_policy(draft, runtime.part("podGroupPolicy"))


def _translate_without_runtime(draft: Draft, spec: Fields) -> None:
    reference, trainer = spec.part("runtimeRef"), spec.part("trainer")
    kind, name = reference.text("kind") or RUNTIME_KINDS[0], reference.text("name")
    if not name:
        reference.refuse("name", "is missing")
    reference.warn(
        None,
        f"names the {kind} {name}, which is not in the input, so the job has only the TrainJob's own fields: "
        f"add a file with the output of `kubectl get {kind.lower()} {name} -o yaml`",
    )
    template = {"spec": {"containers": [{"name": _NODE_NAMES[0]}]}}
    draft.role = role = Role(_NODE_NAMES[0], trainer.count("numNodes", 1, least=1), template, 0, trainer)
    _apply_patches(draft, spec, {role.name: role})
    _apply_initializers(spec.part("initializer"), {})
    _apply_trainer(trainer, role, [role])
    no_policy = Fields(spec.document, spec.warnings, {})
    if MPIRUN.search(role.command_line):
        _use_mpi(draft, trainer, no_policy, role, None)
    else:
        _use_torch(draft, trainer, no_policy)
    draft.hostnames = r"[\w-]+-node-\d+-\d+"


def _apply_trainer(trainer: Fields, main: Role, members: Sequence[Role]) -> None:
    command, args = trainer.take("command", [str]), trainer.take("args", [str])
    main.trainer.update(present(command=command, args=args))
    for role in members:
        env, resources = trainer.take("env", ENV_SHAPE), trainer.take("resourcesPerNode", RESOURCES_SHAPE)
        _strategic_merge(role.trainer, present(image=trainer.text("image"), env=env, resources=resources))
        role.overlay = trainer


def _apply_initializers(initializers: Fields, steps: dict[str | None, ReplicatedJob]) -> None:
    for key in ("dataset", "model"):
        if not (job := steps.get(f"{key}-initializer")):
            initializers.drop(key, "no job of the runtime fetches it, so do that in an init container")
            continue
        fields = initializers.part(key)
        uri = [{"name": "STORAGE_URI", "value": value}] if (value := fields.text("storageUri")) else []
        if env := uri + (fields.take("env", ENV_SHAPE) or []):
            _strategic_merge(job.role.trainer, {"env": env})
        if secret := fields.take("secretRef", dict):
            job.role.trainer.setdefault("envFrom", []).append({"secretRef": secret})


def _apply_patches(draft: Draft, spec: Fields, roles: dict[str, Role]) -> None:
    """Apply the TrainJob's patches to `roles`. Each release of Kubeflow Trainer has its own field for them."""

    def apply(fields: Fields, targets: Sequence[str | None], patch: Json) -> None:
        for name in targets:
            if name in roles:
                _strategic_merge(roles[name].template, patch)
                if not all(each.get("name") for each in roles[name].containers):
                    fields.refuse(None, "has a container without a name")
            else:
                fields.warn(None, f"is not carried over for {name}, which is no job of the runtime: correct the name")

    def targets_of(fields: Fields) -> list[str | None]:
        return [each.text("name") for each in fields.parts("targetJobs")] or [*roles]

    for fields in spec.parts("podSpecOverrides"):
        pod = {key: fields.take(key, POD_SHAPE.get(key)) for key in fields.values if key != "targetJobs"}
        apply(fields, targets_of(fields), {"spec": pod})
    for fields in spec.parts("podTemplateOverrides"):
        apply(
            fields, targets_of(fields), present(**{key: fields.take(key, each) for key, each in TEMPLATE_SHAPE.items()})
        )
    for fields in reversed(spec.parts("runtimePatches")):  # the last one wins
        draft.add_metadata(fields.part("trainingRuntimeSpec").part("template").part("metadata"))
    for fields in spec.parts("runtimePatches"):
        fields.ignore("manager", "time")
        for job in fields.part("trainingRuntimeSpec").part("template").part("spec").parts("replicatedJobs"):
            draft.add_metadata(job.part("template").part("metadata"))
            apply(job, [job.text("name")], job.part("template").part("spec").take("template", TEMPLATE_SHAPE) or {})


def _use_torch(draft: Draft, trainer: Fields, torch: Fields) -> None:
    role = draft.role
    draft.set_ranks_per_pod(trainer if "numProcPerNode" in trainer.values else torch, "numProcPerNode")
    torch.ignore("numProcPerNode")
    if "nprocPerNode" not in draft.spec and not role.accelerators:
        cpus = math.ceil(requests_in(role.trainer.get("resources"))["cpu"] / ONE)
        draft.spec |= {"nprocPerNode": cpus} if cpus > 1 else {}
    if torch.values.get("elasticPolicy"):
        kubeflow.read_elastic_range(draft, torch.part("elasticPolicy"), "minNodes", "maxNodes")
    torch.drop("envInjection", "only the container that trains gets PET_*, so move what needs them into its command")
    commands.keep_one_process_per_pod(draft)  # such a script ran once per pod, with PET_* and no RANK


def _use_mpi(draft: Draft, trainer: Fields, policy: Fields, launcher: Role, worker: Role | None) -> None:
    mpi_job.read_implementation(policy)
    policy.ignore("runLauncherAsNode")  # numNodes counts the pods that train either way
    slots = policy.count("numProcPerNode", 1, least=1)
    if slots == 1:
        slots = (worker or launcher).accelerators or 1
    mpi_job.merge_launcher(draft, launcher, worker, slots)
    draft.set_ranks_per_pod(trainer, "numProcPerNode")


def _read_pod_group_policy(draft: Draft, policy: Fields) -> None:
    if "volcano" in policy.values:
        policy.part("volcano").drop("networkTopology", "use pod affinity to keep the pods close")
        queue = draft.metadata["annotations"].get(_VOLCANO_QUEUE_ANNOTATION)
        draft.run_policy["schedulingPolicy"] = present(queue=queue)
        draft.role.pod.setdefault("schedulerName", VOLCANO)
    elif "coscheduling" in policy.values:
        seconds = policy.part("coscheduling").number("scheduleTimeoutSeconds", _COSCHEDULING_SECONDS)
        draft.run_policy["schedulingPolicy"] = {"scheduleTimeoutSeconds": seconds}
        draft.role.pod.setdefault("schedulerName", "default-scheduler")  # without a name, rtj makes no PodGroup


def _strategic_merge(target: Json, patch: Json) -> None:
    """Apply `patch` to `target` as Kubernetes' strategic merge does, for the fields that a TrainJob can patch."""
    for key, value in unshared(patch).items():
        old = target.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            _strategic_merge(old, value)
        elif key in _LIST_KEYS and _are_mappings(old) and _are_mappings(value):
            _merge_items(target[key], value, key)
        else:
            target[key] = value


def _are_mappings(items: object) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) for item in items)


def _merge_items(items: list[Json], patches: list[Json], key: str) -> None:
    for patch in patches:
        old = next((item for item in items if item.get(_LIST_KEYS[key]) == patch.get(_LIST_KEYS[key])), None)
        if old is None:
            items.append(patch)
            continue
        if key not in _MERGED_LISTS:  # a variable or a volume has one source only
            old.clear()
        _strategic_merge(old, patch)
