"""Runs inside torchrun, and hands its call to the supervisor, which then starts the ranks in torchrun's place.

`take_over` replaces `launch_agent`, where torch has already parsed the options. So it works however torchrun was
reached: by its name, by `python -m`, through a wrapper, or from `accelerate launch`.

But torchrun imports torch before it reads its options, which takes several seconds for a CUDA build. A command that
runs again for each attempt would pay that at every restart. So `hand_off_before_importing_torch` parses the common
calls itself, as Python starts. Any call in doubt is left to torchrun, which also words the error for a wrong one.
"""

from __future__ import annotations

import os
import re
import socket
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from trainer_sidecar.bounded_read import read_at_most
from trainer_sidecar.protocol import constants
from trainer_sidecar.supervisor import environment, messages
from trainer_sidecar.supervisor.command_line import is_torchrun, parse_python
from trainer_sidecar.telemetry import patches
from trainer_sidecar.telemetry.patches import Function, Purpose

_COUNT, _NUMBER, _WORD = r"[1-9][0-9]*", r"[0-9]+", r"[^-\s]\S*"
_VALUES = {
    "nproc_per_node": _COUNT,
    "nnodes": rf"(1:)?{_COUNT}",
    **dict.fromkeys(("node_rank", "master_port", "max_restarts"), _NUMBER),
    **dict.fromkeys(("master_addr", "rdzv_backend", "rdzv_endpoint", "rdzv_id"), _WORD),
}
_VARIABLE_PREFIX = "PET_"
# What pip, uv and conda write around the call of an entry point.
_ENTRY_POINT_LINE = re.compile(
    r"(#.*|import (re|sys)|from torch\.distributed\.run import main|if __name__ == .__main__.:"
    r"|(if |elif )?sys\.argv\[0\].*|sys\.exit\(main\(\)\)"
    r"|'''exec' \S+ \"\$0\" \"\$@\"|' ''')?"  # in place of a long shebang
)


class Launch(NamedTuple):
    nproc: int
    python_arguments: tuple[str, ...]


def is_entry_point(source: str) -> bool:
    """Return whether a script does nothing but call torchrun, unlike a wrapper of the same name."""
    return "main()" in source and all(_ENTRY_POINT_LINE.fullmatch(line.strip()) for line in source.splitlines())


def parse_call(arguments: Sequence[str], env: Mapping[str, str]) -> Launch | None:
    """Return what torchrun would launch, or None if the call has an option or a value that is not known here."""
    variables = (name for name in env if name.startswith(_VARIABLE_PREFIX))
    options = [(name.removeprefix(_VARIABLE_PREFIX).lower(), env[name]) for name in variables if name.isupper()]
    rest, is_module = list(arguments), False
    while rest and rest[0].startswith("-"):
        flag = rest.pop(0)
        if flag in ("-m", "--module"):
            is_module = True
        elif flag != "--standalone":
            name, equals, value = flag.partition("=")
            known = (each for each in _VALUES if name in (f"--{each}", f"--{each.replace('_', '-')}"))
            options.append((next(known, ""), value if equals or not rest else rest.pop(0)))
    if not rest or "--" in rest or not all(name in _VALUES and re.fullmatch(_VALUES[name], v) for name, v in options):
        return None
    return Launch(int(dict(options).get("nproc_per_node", 1)), ("-u", *["-m"] * is_module, *rest))


_NOT_RUN = "rtj: this call of torchrun was not run: a pod runs one at a time"
_MAX_SCRIPT_BYTES = 1 << 16


def hand_off_before_importing_torch() -> None:
    """If this process is a common call of torchrun, hand the call over and exit. Otherwise return."""
    call = parse_python(sys.orig_argv)
    if call is None or not is_torchrun(sys.orig_argv):
        return
    if not (call.target == "torch.distributed.run" if call.is_module else _is_entry_point(call.target)):
        return
    if launch := parse_call(call.arguments, os.environ):
        argv = (os.environ.get("PYTHON_EXEC", sys.executable), *launch.python_arguments)
        has_run = _hand_off(argv, launch.nproc, role="default", is_virtual=False, rank_cpus=())
        if not has_run:
            print(_NOT_RUN, file=sys.stderr, flush=True)
        os._exit(int(not has_run))  # Python is still starting, and would take SystemExit for a crash


def _is_entry_point(path: str) -> bool:
    try:
        return is_entry_point(read_at_most(path, _MAX_SCRIPT_BYTES).decode(errors="replace"))
    except OSError:
        return False


def take_over(launcher_api: Any, set_by_telemetry: Collection[str]) -> None:
    """Replace `launch_agent` in `torch.distributed.launcher.api`.

    The variables in `set_by_telemetry` are left out of the call. Only a command that runs as a worker has them, so its
    next call would differ and cost a new fork server. Each rank sets them for itself.
    """
    original = launcher_api.launch_agent
    patches.install(Purpose.TORCHRUN, lambda original: _wrap_launch_agent(original, set_by_telemetry))
    if launcher_api.launch_agent is original:  # the real torchrun would start ranks outside any attempt
        raise RuntimeError("rtj can't take over this release of torchrun: set spec.launcher.kind to Process")


def _wrap_launch_agent(original: Function, set_by_telemetry: Collection[str]) -> Function:
    from trainer_sidecar.telemetry.rank import telemetry

    def launch_agent(config: Any, entrypoint: Any, args: list[Any], *more: Any, **options: Any) -> Any:
        if getattr(entrypoint, "__name__", None) == "run_script_path":  # --run-path
            entrypoint = sys.executable
        if not isinstance(entrypoint, str):  # a function can't be run by another process
            return original(config, entrypoint, args, *more, **options)
        telemetry.close()  # this process is no rank after all
        for name in set_by_telemetry:
            os.environ.pop(name, None)
        is_virtual = getattr(config, "virtual_local_rank", False)  # since torch 2.10
        if is_virtual and (gpus := environment.visible_gpus(os.environ)) and len(gpus) < config.nproc_per_node:
            sys.exit(f"rtj: --virtual-local-rank needs a GPU for each rank, and CUDA_VISIBLE_DEVICES has {len(gpus)}")
        argv = (entrypoint, *map(str, args))
        if not _hand_off(argv, config.nproc_per_node, config.role, is_virtual, _numa_cpus(config)):
            sys.exit(_NOT_RUN)
        return dict.fromkeys(range(config.nproc_per_node))

    return launch_agent


def _numa_cpus(config: Any) -> tuple[tuple[int, ...], ...]:
    """Return the CPUs that torchrun would bind each rank to."""
    if (options := getattr(config, "numa_options", None)) is None:  # since torch 2.9
        return ()
    try:
        choose = sys.modules["torch.numa.binding"]._get_logical_cpus_to_bind_to
        return tuple(
            tuple(sorted(choose(gpu_index=each, numa_options=options))) for each in range(config.nproc_per_node)
        )
    except Exception as error:
        print(f"rtj: --numa-binding has no effect: {error!r}", file=sys.stderr)
        return ()


def _hand_off(
    argv: tuple[str, ...], nproc: int, role: str, is_virtual: bool, rank_cpus: tuple[tuple[int, ...], ...]
) -> bool:
    """Block until training has finished. Return False if the supervisor refuses the call."""
    call = messages.Handoff(
        argv,
        dict(os.environ),
        os.getcwd(),
        nproc,
        role,
        sys.executable,
        virtual_local_rank=is_virtual,
        rank_cpus=rank_cpus,
        attributes=messages.own_attributes(),
    )
    sys.stdout.flush()
    sys.stderr.flush()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[constants.SUPERVISOR_SOCKET_ENV])
        messages.send(connection, call, fds=[1, 2])
        return bool(connection.recv(4096))
