"""A command that runs once per pod.

The words of a call of torchrun that say where to resume, so that the operator can compare the pods' calls.

Calls differ for many harmless reasons, such as a time in a run's name, so only plain signs of a checkpoint count.
"""

from __future__ import annotations

import asyncio
import os
import re
import signal
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from trainer_sidecar.protocol import constants, log_lines
from trainer_sidecar.protocol.pod import DesiredPodState, RelaunchMode, RelaunchRequest, TorchrunCall
from trainer_sidecar.supervisor import environment, messages, processes
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import is_launcher, is_torchrun, shell_scripts
from trainer_sidecar.supervisor.output import Tee, log
from trainer_sidecar.supervisor.processes import send_signal
from trainer_sidecar.supervisor.spawner import SupervisorContext, WorkerSpawner
from trainer_sidecar.supervisor.worker_group import RankProcess, WorkerGroup

_SWEEP_SECONDS = 0.01


class CommandLauncher:
    """Until the command reaches torchrun it counts as the pod's one rank, and is run again for each attempt.

    From then on it is blocked in that call, and the call's program gives the ranks. It outlives attempts only while
    what it found stays true: otherwise it is killed and run again, and its next call gets the same fork server.
    Without `takes_over`, torchrun is a program like any other.
    """

    shell_port = 0

    def __init__(
        self,
        context: SupervisorContext,
        command: Sequence[str],
        env: Mapping[str, str],
        nproc: int,
        takes_over: bool = True,
    ) -> None:
        self._context = context
        self._command = command
        self._nproc = nproc
        self._env = {"PYTHONUNBUFFERED": "1", **environment.with_shims(env, context.layout)}
        if takes_over:
            self._env[constants.HANDOFF_ENV] = "1"
        self._running = self._is_called_off = False
        self._round = 0  # in which the command began, or went on from its last call
        self._rerun_for: WorkerGroup | None = None  # until the command is back at its call
        self._kept: WorkerSpawner | None = None  # the program of that call, meanwhile
        self._last_words: tuple[int, str] | None = None  # of a command that could not run a second time
        self._scripts: list[str] = []
        self._resume_point = TorchrunCall(0)
        self._orders: DesiredPodState | None = None
        self._values: Mapping[str, str] = {}
        self._as_rank: tuple[WorkerGroup, RankProcess] | None = None
        self._calls = self._stages_done = 0
        self._caller: Channel | None = None
        self.program: WorkerSpawner | None = None
        self.reaches_torchrun = takes_over and is_torchrun(command)
        self.done = False
        self.failure: tuple[int, str] | None = None

    @property
    def ready_stage(self) -> int | None:
        if self.reaches_torchrun:
            return self._calls if self.program and self.program.ready else None
        return None if self.done else 1

    @property
    def call(self) -> TorchrunCall | None:
        if self.program is None or is_launcher(self._command):
            return None
        is_outdated = self._orders and self._orders.attempt and self._outdated(self._orders)
        return replace(self._resume_point, round=0 if is_outdated else self._round)

    @property
    def delays_exit(self) -> bool:
        """The part of the command that follows training may finish."""
        return self._running and self._calls > 0 and self._caller is None and self._rerun_for is None

    def follow(self, orders: DesiredPodState) -> None:
        self._orders, self._stages_done = orders, orders.stages_done
        if self._caller and (self._calls <= orders.stages_done or self._caller.closed):
            if self.program:  # not a call that is skipped: what came before that may have run beside the ranks
                self._round = orders.round or 0
            self._release()
        if self._as_rank is None:
            self.reaches_torchrun |= orders.prestart
        if self._is_called_off:
            self._is_called_off = not self._kill_command()
        if self._last_words:
            if self._rerun_for and self._rerun_for.aborted_at is not None:
                self.failure = self._last_words
        elif self.reaches_torchrun and not (
            self._running or self._is_called_off or self.done or self.failure or orders.leave
        ):
            self._spawn(environment.command_variables(orders, self._nproc), Tee(2), orders)
        elif not self.reaches_torchrun and orders.stages_done:
            self.done = True

    def start(self, run: WorkerGroup, orders: DesiredPodState) -> None:
        assert orders.attempt
        if self.reaches_torchrun:
            if self._caller and (names := self._outdated(orders)):
                # What follows torchrun may be for rank 0 alone, and a shell can't be told that it now has that rank.
                message = f"The command uses {names[0]}, which has changed, so it runs again from its start."
                self._context.warn("CommandRerun", message)
                self._call_off(run)
            elif self._caller and orders.round and orders.round != self._round and not is_launcher(self._command):
                log(f"attempt {run.number}: running the command again, since it may look for a checkpoint")
                self._call_off(run)
            elif self.program and self.ready_stage == run.stage and orders.attempt.may_start:
                self.program.start(run, orders)
            return
        log(log_lines.command_marker(run.number, orders.node_rank))
        run.begin()
        run.free_store_port()  # the command's own rank 0 hosts the store
        process = run.add(orders.node_rank, 2)
        process.nproc, self._as_rank = self._nproc, (run, process)
        values = {**environment.command_variables(orders, self._nproc), **process.env}
        process.pid = self._spawn(values, process.stderr, orders)

    def hand_off(self, channel: Channel, call: messages.Handoff) -> None:
        if self._caller and self._caller.closed:
            self._release()
        if self._caller or self._is_called_off or (self._as_rank and self._as_rank[0].aborted_at is not None):
            channel.close()
            return
        if self._as_rank:
            run, process = self._as_rank
            run.disown(process)
            self._as_rank = None
        self.reaches_torchrun = True
        self._calls += 1
        self._caller = channel
        if self._calls <= self._stages_done:
            log(f"call {self._calls} of torchrun finished on an earlier pod: skipping it")
            return
        if self._kept:
            self._kept.renew(self._reopened(call), *channel.take_fds())
        self.program = self._kept or WorkerSpawner(self._context, self._reopened(call), *channel.take_fds())
        self._kept = self._rerun_for = None
        self._resume_point = self._read_resume_point(call)
        words = " ".join(self._command)
        scripts = [*shell_scripts(words), *shell_scripts(words, call.cwd)]
        self._scripts = [*scripts, *shell_scripts(" ".join(scripts), call.cwd)]

    def _read_resume_point(self, call: messages.Handoff) -> TorchrunCall:
        given = {**self._env, **environment.with_references(self._env, self._values)}
        variables = {name: text for name, text in call.env.items() if given.get(name) != text}
        named, host = resume_arguments(call.argv[1:], variables), socket.gethostname()
        found = existing_resume_arguments(named, call.cwd)
        return TorchrunCall(0, without_hostname(named, host), without_hostname(found, host))

    def _outdated(self, orders: DesiredPodState) -> list[str]:
        texts = (*self._command, *self._env.values(), *self._scripts)
        return environment.outdated_references(texts, self._values, environment.command_variables(orders, self._nproc))

    def _call_off(self, run: WorkerGroup) -> None:
        assert self._caller
        self._is_called_off, self._rerun_for, self._kept = True, run, self.program
        self._kill_command()
        self._caller.close()
        self._caller, self.program, self._calls = None, None, 0

    def _kill_command(self) -> bool:
        """Say whether it is gone, with its daemons: a new pod has none, and their successors need their ports."""
        server = self._kept.fork_server_pid if self._kept else None
        leftovers = list(processes.descendants(processes.scan(), os.getpid(), {server or 0}))
        for process in leftovers:
            send_signal(process.pid, signal.SIGKILL)
        if leftovers:
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._context.on_change)
        return not (leftovers or self._running)

    def _reopened(self, call: messages.Handoff) -> messages.Handoff:
        argv = [
            environment.restore_store_references(word, before, self._values)
            for before, word in pairwise(("", *call.argv))
        ]
        env = {name: environment.restore_store_references(text, name, self._values) for name, text in call.env.items()}
        return replace(call, argv=tuple(argv), env=env)

    def _release(self) -> None:
        assert self._caller
        if self.program:
            self.program.close()
        if self._calls > self._stages_done:
            self.failure = 1, "torchrun was ended before training had finished"
        self._caller.send(messages.Release())
        self._caller = self.program = None

    def _spawn(self, values: Mapping[str, str], stderr: Tee, orders: DesiredPodState) -> int | None:
        argv = [environment.expand(word, values) for word in self._command]
        env = {**self._env, **environment.with_references(self._env, values)}
        self._running, self._values, self._round = True, values, orders.round or 0
        pid = self._context.children.spawn(
            argv, env, os.getcwd(), lambda code: self._exited(code, stderr), stderr=stderr.inlet
        )
        stderr.close_inlet()
        return pid

    def _exited(self, code: int, stderr: Tee) -> None:
        self._running = False
        if self._as_rank:
            (run, process), self._as_rank = self._as_rank, None
            run.exited(process, code)
            return
        if self._is_called_off:
            self._context.on_change()
            return
        stderr.flush()
        if self._rerun_for:
            self._give_way(self._rerun_for, code, stderr.tail())
        elif code:
            self.failure = code, stderr.tail()
        elif self._calls > self._stages_done:
            self.failure = 1, "the command ended without waiting for torchrun"
        else:
            self.done = True
        self._context.on_change()

    def _give_way(self, run: WorkerGroup, code: int, tail: str) -> None:
        """Its first run may have left something in the way, as `git clone` does. This pod ends with its attempt."""
        last_line = tail.strip().rpartition("\n")[2][-300:]
        reason = f"The command exited with code {code} when it was run again, so it gets a new pod. {last_line}"
        self._last_words = code or 1, reason
        run.start_over(RelaunchRequest(RelaunchMode.NEW_POD, reason.rstrip()))


_MAX_WORDS, _MAX_CHARACTERS = 16, 300
_RESUME_LABEL = re.compile(r"\b(resume|restore|(start|initial|first) (step|epoch|iter|iteration))\b")
_RESUME_FLAG = re.compile(r"--?(auto[-_])?(resume|restore)")
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|pth\.tar)$|(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+/?$", re.I)
_DATA = re.compile(r"\b(data|dataset|shards?|train|val|valid|test)\b")
_CHECKPOINT_WORD = re.compile(r"checkpoint|ckpt|step|epoch|iter")
_ASSIGNMENT = re.compile(r"([-+\w.]+)=(.*)", re.DOTALL)


def resume_arguments(arguments: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """`variables` are those that the command has set."""
    words = [word for word in arguments if _RESUME_FLAG.fullmatch(word)]
    for label, value in (*_labelled(arguments), *sorted(variables.items())):
        about = f"{_in_words(label)} {_in_words(os.path.basename(value.rstrip('/')))}"
        is_data = _DATA.search(about) and not _CHECKPOINT_WORD.search(about)
        is_resumed = _RESUME_LABEL.search(_in_words(label)) and re.search(r"[\d/.]", value)
        if is_resumed or (_CHECKPOINT.search(value) and not is_data):
            words.append(value)
    return words[:_MAX_WORDS]


def existing_resume_arguments(words: Sequence[str], cwd: str) -> list[str]:
    """Leave out the paths with nothing in them, which the script is yet to write."""
    return [word for word in words if re.fullmatch(r"-.*|\d+|\w+://.*", word) or _is_filled(os.path.join(cwd, word))]


def without_hostname(words: Sequence[str], hostname: str) -> tuple[str, ...]:
    own_name = re.compile(rf"(?<![a-z0-9]){re.escape(hostname)}(?![a-z0-9])")
    return tuple(own_name.sub("$HOSTNAME", word)[-_MAX_CHARACTERS:] for word in words)


def _labelled(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    flag = ""
    for word in arguments:
        if assignment := _ASSIGNMENT.fullmatch(word):
            yield f"{flag} {assignment[1]}" if flag and not word.startswith("-") else assignment[1], assignment[2]
        elif not word.startswith("-"):
            yield flag, word
        flag = word if word.startswith("-") and not assignment else ""


def _in_words(name: str) -> str:
    return re.sub(r"[^a-z]+", " ", name.lower())


def _is_filled(path: str) -> bool:
    try:
        if not os.path.isdir(path):
            return os.path.getsize(path) > 0
        with os.scandir(path) as entries:
            return any(entries)
    except (OSError, ValueError):
        return False
