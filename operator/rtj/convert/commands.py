"""Makes the training command behave under rtj as it did under the other operator.

Those operators run the command once per pod, and leave torchrun's options alone. rtj by default runs a Python script
once per rank, and overrides torchrun's size and restart limit. So this sets the launcher, and copies those options
into the spec.
"""

import re
from pathlib import PurePosixPath

from rtj.api.names import TORCHRUN_CALL
from rtj.api.units import requests_in
from rtj.convert.draft import Draft, Role, torchrun_option
from rtj.convert.fields import is_number, texts_in
from rtj.text import plural
from trainer_sidecar.protocol.launching import LauncherKind

_PYTHON = re.compile(r"python[0-9.]*t?")
_PROGRAM = re.compile(rf"{_PYTHON.pattern}|torchrun|mpirun|mpiexec|horovodrun|accelerate|deepspeed|(ba)?sh")
_NEEDS_SSH = re.compile(r"(?:^|[;&|]|\bexec)[^\S\n]*(deepspeed|horovodrun)\s", re.MULTILINE)
_PYTHON_TARGET = re.compile(r"\S+\n(?:-[WX]\n.*\n|-(?!m.).*\n)*(?:-m)?(.*)")  # in a command line, a word a line
_TPU = "google.com/tpu"
_COUNTED_BY_RTJ = ("nvidia.com/gpu", "amd.com/gpu", "aws.amazon.com/neuron", "aws.amazon.com/neuroncore", _TPU)


def adapt_command(draft: Draft) -> None:
    """Choose the launcher and the ranks per pod, and warn of commands that can't work under rtj."""
    role = draft.role
    if draft.launcher == LauncherKind.MPI.value:
        _ensure_command(role, is_auto_unsafe=False)
        return
    asked = +requests_in(role.trainer.get("resources"))
    if role.accelerators > 1 and not asked.keys() & _COUNTED_BY_RTJ:
        draft.spec.setdefault("nprocPerNode", role.accelerators)
    has_several = draft.spec.get("nprocPerNode", 1) > 1 or role.accelerators > 1 or "aws.amazon.com/neuron" in asked
    is_auto_unsafe = has_several or any("PET_" in text for text in texts_in(role.trainer))
    _ensure_command(role, is_auto_unsafe)
    if is_auto_unsafe:
        keep_one_process_per_pod(draft)
    if role.pods > 1 and _TPU in asked:
        role.warn(
            "nothing gives the new pods TPU_WORKER_ID and TPU_WORKER_HOSTNAMES: for torch-xla on one slice, "
            "set launcher.kind to XLA",
            near=_TPU,
        )
    if role.pods > 1 and (call := _NEEDS_SSH.search(role.command_line)) and "--no_ssh" not in role.command_line:
        role.warn(f"{call[1]} can't reach the other pods, which have no ssh: call torchrun instead", near=call[1])


def keep_one_process_per_pod(draft: Draft) -> None:
    """Set the launcher Process for `python train.py`, which the launcher Auto would run once per rank."""
    words, call = draft.role.words, _PYTHON_TARGET.match(draft.role.command_line)
    if not (call and _PYTHON.fullmatch(PurePosixPath(words[0]).name)):
        return
    if not (TORCHRUN_CALL.search(call[1]) or call[1].startswith("accelerate.commands")):
        draft.spec["launcher"] = {"kind": LauncherKind.PROCESS.value}


def warn_about_ranks_per_cpu(draft: Draft) -> None:
    role, line = draft.role, draft.role.command_line
    is_counted = "nprocPerNode" in draft.spec or role.accelerators or torchrun_option(line, "nproc-per-node")
    if not is_counted and (call := TORCHRUN_CALL.search(line)):
        role.warn(
            "with no GPUs, torchrun's `auto` started a rank for each CPU of the node, and rtj starts one per pod: "
            "set nprocPerNode for more",
            near=call[0],
        )


def read_torchrun_options(draft: Draft) -> None:
    """Copy `--max-restarts` and `--nnodes` into the spec, since rtj overrides them."""
    role, line = draft.role, draft.role.command_line
    if draft.launcher or not TORCHRUN_CALL.search(line):
        return
    if (restarts := _value_of(role, "max-restarts")) and is_number(restarts):
        draft.allow_restarts(int(restarts), "torchrun")
    nodes = "1" if "--standalone" in line else _value_of(role, "nnodes")
    if not (nodes and (match := re.fullmatch(r"(\d{1,18})(?::(\d{1,18}))?", nodes))):
        return
    fewest, most = int(match[1]), int(match[2] or match[1])
    if not fewest <= role.pods <= most and "elasticPolicy" not in draft.spec:
        role.warn(
            f"torchrun's number of nodes was {nodes}, and rtj makes it use {plural(role.pods, 'pod')}: "
            "change replicas if that is wrong",
            near="--standalone" if "--standalone" in line else "nnodes",
        )
    elif 0 < fewest < role.pods and match[2] and "elasticPolicy" not in draft.spec:
        draft.allow_resizing("elasticPolicy", {"minReplicas": fewest})


def _value_of(role: Role, option: str) -> str | None:
    """Return the value of one of torchrun's options, following a reference to a variable of the template."""
    value = torchrun_option(role.command_line, option) or f"$PET_{option.upper().replace('-', '_')}"
    if reference := re.fullmatch(r"\$[({]?(\w+)[)}]?", value):
        text: str | None = (role.variable(reference[1]) or {}).get("value")
        return text
    return value


def _ensure_command(role: Role, is_auto_unsafe: bool) -> None:
    trainer = role.trainer
    if trainer.get("command"):
        return
    if role.words and _PROGRAM.fullmatch(PurePosixPath(role.words[0]).name):
        trainer["command"] = trainer.pop("args")
        role.warn(
            "the container has no command, so its args are taken for one: "
            "if the image's ENTRYPOINT does something that training needs, put it in front"
        )
    else:
        further = "; if that is `python script.py`, also set launcher.kind to Process" if is_auto_unsafe else ""
        role.warn(
            "the container has no command, and kubectl apply will refuse the job, since rtj can't see an image's: "
            f"set command to the ENTRYPOINT{'' if role.words else ' and CMD'} that "
            f"`docker inspect {trainer.get('image', 'IMAGE')}` shows{further}"
        )
