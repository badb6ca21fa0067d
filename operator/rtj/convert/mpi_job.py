"""Translates Kubeflow's MPIJob, of the MPI operator (v2beta1) and of the training operator (v1).

rtj runs mpirun in the first worker's pod and needs no sshd, so `merge_launcher` makes one template of the launcher's
and the workers'. JobSets and TrainJobs that use MPI go through it too.
"""

import re

from rtj.api import names
from rtj.api.model import Json
from rtj.convert import kubeflow
from rtj.convert.draft import Draft, Role, described, differences
from rtj.convert.fields import Fields, shown, texts_in, unshared
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.launching import MPIRUN, LauncherKind

_ONLY_WAITS = re.compile(
    r"((\S*/)?(ba)?sh -\w*c )?(exec )?((\S*/)?(sshd( [^;&|\n]*)?|sleep \w+|tail -f /dev/null))?\s*"
)
_SSH_PORTS = (22, 2222, "22", "2222", "ssh")
_KUBEFLOW_HOSTFILE = "/etc/mpi/hostfile"
_NAMES_HOSTS = re.compile(
    r"(?<!\S)(-H|--?host|--?(hostfile|machinefile|rankfile)(?![=\s]+\S?\$\(RTJ_))(?=[=\s])"
    r"|\w*plm_(rsh|ssh)_agent|\w*default_hostfile|/etc/mpi/[\w.]+"
)
_OTHER_LAUNCHERS = re.compile(r"(?<![\w./-])(horovodrun|deepspeed|torchrun)(?![\w./-])")


def translate(draft: Draft, spec: Fields) -> None:
    main_container = spec.text("mainContainer") or "mpi"
    roles = kubeflow.read_roles(spec, "mpiReplicaSpecs", ("Launcher", "Worker"), usual_names=[main_container])
    if "Launcher" not in roles:
        spec.refuse("mpiReplicaSpecs", "needs a Launcher, whose command the job runs")
    launcher, worker = roles["Launcher"], roles.get("Worker")
    launcher_trains = spec.flag("runLauncherAsWorker") or worker is None
    if worker:
        worker.pods += launcher_trains
        worker.fields.ignore("restartPolicy")  # it applied to sshd
    read_implementation(spec)
    spec.ignore("launcherCreationPolicy")  # mpirun always waits for the pods
    merge_launcher(draft, launcher, worker, spec.count("slotsPerWorker", 1, least=1))
    draft.hostnames = kubeflow.hostnames_of(draft)
    if not launcher_trains:
        draft.index_keys.add(kubeflow.REPLICA_INDEX_LABEL)
    kubeflow.read_restart_policies(draft, [launcher])
    if spec.document.field("apiVersion").endswith("/v2beta1"):
        draft.fails_at_once = False  # its launcher is a Job, which makes a new pod even under Never
    kubeflow.read_run_policy(draft, spec, removed_pods=0 if launcher_trains else 1)


def read_implementation(fields: Fields) -> None:
    fields.ignore("sshAuthMountPath")
    advice = "rtj works with Open MPI only, so build the image with that, and use its mpirun's flags"
    fields.drop("mpiImplementation", advice, unless=("OpenMPI",))


def merge_launcher(draft: Draft, launcher: Role, worker: Role | None, slots: int) -> None:
    """Give the draft the workers' pods, with the launcher's command, variables and volumes."""
    draft.spec |= {"nprocPerNode": slots, "launcher": {"kind": LauncherKind.MPI.value}}
    draft.role = worker or launcher
    _check_command(launcher)
    if worker:
        _remove_sshd(worker)
        _add_launcher(worker, launcher)


def _check_command(launcher: Role) -> None:
    trainer = launcher.trainer
    for key in trainer.keys() & {"command", "args"}:
        trainer[key] = [word.replace(_KUBEFLOW_HOSTFILE, f"$({constants.HOSTFILE_ENV})") for word in trainer[key]]
    line = launcher.command_line
    for found in dict.fromkeys(
        match[0] for match in _NAMES_HOSTS.finditer(" ".join([line, *texts_in(trainer.get("env"))]))
    ):
        advice = f"remove it, since mpirun finds the pods by itself; a hostfile is at $({constants.HOSTFILE_ENV})"
        launcher.warn(f"{found} won't work under rtj: {advice}", near=found)
    if MPIRUN.search(line) or not line:
        return
    if other := _OTHER_LAUNCHERS.search(line):
        advice = "make the command the training program alone, such as `python train.py`, and rtj runs it with mpirun"
        launcher.warn(f"{other[0]} can't start ranks under the launcher MPI: {advice}", near=other[0])
    else:
        launcher.warn(
            "the launcher's command doesn't show a call of mpirun: unless a shell script that it names has one, "
            "rtj runs it once per rank; if it starts the ranks in another way, call mpirun in the command"
        )


def _remove_sshd(worker: Role) -> None:
    trainer = worker.trainer
    if not _ONLY_WAITS.fullmatch(" ".join(worker.words)):
        worker.warn(
            f"{worker.name}'s command {shown(' '.join(worker.words))} is not carried over, and no sshd is needed: "
            "move any setup that it does into the image or an init container"
        )
    for key in ("command", "args"):
        trainer.pop(key, None)
    for key in ("readinessProbe", "livenessProbe", "startupProbe"):
        if trainer.get(key, {}).get("tcpSocket", {}).get("port") in _SSH_PORTS:
            del trainer[key]


def _add_launcher(worker: Role, launcher: Role) -> None:
    ours, theirs = worker.trainer, launcher.trainer
    for key in ("command", "args", "workingDir"):
        if key in theirs:
            ours.setdefault(key, theirs[key])
    _add_missing(ours, theirs, "env", by="name")
    _add_missing(ours, theirs, "envFrom", by=None)
    _add_missing(ours, theirs, "volumeMounts", by="mountPath")
    _add_missing(worker.pod, launcher.pod, "volumes", by="name")
    _add_missing(worker.pod, launcher.pod, "imagePullSecrets", by="name")
    found = differences(_comparable(launcher), _comparable(worker))
    if lost := [each for each in found if each[1] is not None]:
        launcher.warn(
            f"there is no launcher pod, and mpirun runs in the first pod of {worker.name}: "
            f"{described(lost, launcher.name, worker.name)}; add to the template whatever mpirun needs of that"
        )


def _add_missing(ours: Json, theirs: Json, key: str, by: str | None) -> None:
    taken = [each.get(by) if by else each for each in ours.get(key, ())]
    if missing := [each for each in theirs.get(key, ()) if (each.get(by) if by else each) not in taken]:
        ours[key] = [*ours.get(key, ()), *missing]


def _comparable(role: Role) -> Json:
    template: Json = unshared(role.template)
    template["spec"]["containers"][role.trainer_index]["name"] = names.TRAINER_CONTAINER
    return template
