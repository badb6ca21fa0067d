"""The launcher for a command that runs once per pod, such as `sh -c "pip install x; torchrun train.py; upload.sh"`.

Until the command is known to reach torchrun, it is the pod's one worker, and it runs again for each attempt.

When it calls torchrun, the hook in `bootstrap/torchrun.py` hands the call to the supervisor and blocks. A
`WorkerSpawner` then starts the ranks that the call describes. The command is released when training has finished on
every pod, and goes on with what follows the call.

The blocked command outlives an attempt only while what it found before the call is still true. It may have chosen a
checkpoint, or used a node rank that has since changed. Then it is killed and run again, and its next call gets the same
fork server. The arguments that say where to resume are reported, so that the operator can compare them across pods.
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
from trainer_sidecar.supervisor.attempt import Attempt
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import is_launcher, is_torchrun, shell_scripts
from trainer_sidecar.supervisor.output import Tee, log
from trainer_sidecar.supervisor.processes import PodExit
from trainer_sidecar.supervisor.spawner import SupervisorContext, WorkerSpawner
from trainer_sidecar.supervisor.worker_group import Worker

_KILL_POLL_SECONDS = 0.01


class CommandLauncher:
    """Without `takes_over_torchrun`, torchrun is a program like any other, and the command stays the pod's worker."""

    shell_port = 0

    def __init__(
        self,
        context: SupervisorContext,
        command: Sequence[str],
        env: Mapping[str, str],
        nproc: int,
        takes_over_torchrun: bool = True,
    ) -> None:
        self.spawner: WorkerSpawner | None = None
        self.reaches_torchrun = takes_over_torchrun and is_torchrun(command)
        self.done = False
        self.failure: PodExit | None = None
        self._context = context
        self._command = command
        self._nproc = nproc
        self._env = {"PYTHONUNBUFFERED": "1", **environment.with_torchrun_shim(env, context.layout)}
        if takes_over_torchrun:
            self._env[constants.HANDOFF_ENV] = "1"
        self._desired: DesiredPodState | None = None

        # The command's process.
        self._is_running = False
        self._values: Mapping[str, str] = {}  # the variables that rtj started it with
        self._round = 0  # the round in which it started, or was released from its last call
        self._as_worker: tuple[Attempt, Worker] | None = None  # until it calls torchrun

        # Its calls of torchrun.
        self._calls = 0
        self._caller: Channel | None = None  # the call that is blocked now
        self._resume_point = TorchrunCall(0)
        self._scripts: list[str] = []  # the texts of the shell scripts that the command names

        # While it is being run again, until it is back at its call.
        self._is_being_killed = False
        self._rerun_for: Attempt | None = None
        self._kept_spawner: WorkerSpawner | None = None
        self._rerun_failure: PodExit | None = None

    @property
    def ready_stage(self) -> int | None:
        if self.reaches_torchrun:
            return self._calls if self.spawner and self.spawner.is_ready else None
        return None if self.done else 1

    @property
    def call(self) -> TorchrunCall | None:
        if self.spawner is None or is_launcher(self._command):
            return None
        is_outdated = self._desired and self._desired.attempt and self._outdated_variables(self._desired)
        return replace(self._resume_point, round=0 if is_outdated else self._round)

    @property
    def delays_exit(self) -> bool:
        """The part of the command that follows training, such as an upload, is allowed to finish."""
        return self._is_running and self._calls > 0 and self._caller is None and self._rerun_for is None

    @property
    def _stages_done(self) -> int:
        return self._desired.stages_done if self._desired else 0

    def apply(self, desired: DesiredPodState) -> None:
        self._desired = desired
        if self._caller and (self._calls <= desired.stages_done or self._caller.closed):
            if self.spawner:  # not for a skipped call: what came before that may have run while ranks were training
                self._round = desired.round or 0
            self._release_caller()
        if self._as_worker is None:
            self.reaches_torchrun |= desired.prestart
        if self._is_being_killed:
            self._is_being_killed = not self._kill_command()
        if self._rerun_failure:
            if self._rerun_for and self._rerun_for.has_ended:
                self.failure = self._rerun_failure
        elif self.reaches_torchrun:
            if not (self._is_running or self._is_being_killed or self.done or self.failure or desired.leave):
                self._spawn_command(environment.command_variables(desired, self._nproc), Tee(2), desired)
        elif desired.stages_done:
            self.done = True

    def start(self, attempt: Attempt) -> None:
        desired = attempt.desired
        assert desired.attempt
        if not self.reaches_torchrun:
            self._start_as_worker(attempt)
        elif self._caller and (names := self._outdated_variables(desired)):
            # What follows torchrun may be for rank 0 alone, and a running shell's variables can't be changed.
            message = f"The command uses {names[0]}, which has changed, so it runs again from its start."
            self._context.warn("CommandRerun", message)
            self._begin_rerun(attempt)
        elif self._caller and desired.round and desired.round != self._round and not is_launcher(self._command):
            log(f"attempt {attempt.number}: running the command again, since it may look for a checkpoint")
            self._begin_rerun(attempt)
        elif self.spawner and self.ready_stage == attempt.stage and desired.attempt.may_start:
            self.spawner.start(attempt)

    def on_handoff(self, channel: Channel, call: messages.Handoff) -> None:
        if self._caller and self._caller.closed:
            self._release_caller()
        if self._caller or self._is_being_killed or (self._as_worker and self._as_worker[0].has_ended):
            channel.close()
            return
        if self._as_worker:
            attempt, worker = self._as_worker
            attempt.undo_start(worker)
            self._as_worker = None
        self.reaches_torchrun = True
        self._calls += 1
        self._caller = channel
        if self._calls <= self._stages_done:
            log(f"call {self._calls} of torchrun finished on an earlier pod: skipping it")
            return
        reusable_call, streams = self._with_store_references(call), channel.take_fds()
        if self._kept_spawner:
            self._kept_spawner.replace_call(reusable_call, *streams)
        self.spawner = self._kept_spawner or WorkerSpawner(self._context, reusable_call, *streams)
        self._kept_spawner = self._rerun_for = None
        self._resume_point = self._read_resume_point(call)
        words = " ".join(self._command)
        scripts = [*shell_scripts(words), *shell_scripts(words, call.cwd)]
        self._scripts = [*scripts, *shell_scripts(" ".join(scripts), call.cwd)]

    # The command's process.

    def _start_as_worker(self, attempt: Attempt) -> None:
        desired = attempt.desired
        log(log_lines.command_marker(attempt.number, desired.node_rank))
        attempt.start()
        attempt.leave_store_to_script()
        worker = attempt.add_worker(desired.node_rank, stderr=2)
        worker.nproc, self._as_worker = self._nproc, (attempt, worker)
        values = {**environment.command_variables(desired, self._nproc), **worker.env}
        worker.pid = self._spawn_command(values, worker.stderr, desired)

    def _spawn_command(self, values: Mapping[str, str], stderr: Tee, desired: DesiredPodState) -> int | None:
        argv = [environment.expand(word, values) for word in self._command]
        env = {**self._env, **environment.with_references(self._env, values)}
        self._is_running, self._values, self._round = True, values, desired.round or 0
        pid = self._context.children.spawn(
            argv, env, os.getcwd(), lambda code: self._on_command_exit(code, stderr), stderr=stderr.inlet
        )
        stderr.close_inlet()
        return pid

    def _on_command_exit(self, code: int, stderr: Tee) -> None:
        self._is_running = False
        if self._as_worker:
            (attempt, worker), self._as_worker = self._as_worker, None
            attempt.workers.on_exit(worker, code)
            return
        if self._is_being_killed:
            self._context.on_change()
            return
        stderr.flush()
        if self._rerun_for:
            self._request_new_pod(self._rerun_for, code, stderr.tail())
        elif code:
            self.failure = PodExit(code, stderr.tail())
        elif self._calls > self._stages_done:
            self.failure = PodExit(1, "the command ended without waiting for torchrun")
        else:
            self.done = True
        self._context.on_change()

    # Its call of torchrun.

    def _with_store_references(self, call: messages.Handoff) -> messages.Handoff:
        restore = environment.restore_store_references
        argv = [restore(word, before, self._values) for before, word in pairwise(("", *call.argv))]
        env = {name: restore(text, name, self._values) for name, text in call.env.items()}
        return replace(call, argv=tuple(argv), env=env)

    def _read_resume_point(self, call: messages.Handoff) -> TorchrunCall:
        given = {**self._env, **environment.with_references(self._env, self._values)}
        set_by_command = {name: text for name, text in call.env.items() if given.get(name) != text}
        named, host = resume_arguments(call.argv[1:], set_by_command), socket.gethostname()
        found = existing_resume_arguments(named, call.cwd)
        return TorchrunCall(0, without_hostname(named, host), without_hostname(found, host))

    def _release_caller(self) -> None:
        assert self._caller
        if self.spawner:
            self.spawner.close()
        if self._calls > self._stages_done:
            self.failure = PodExit(1, "torchrun was ended before training had finished")
        self._caller.send(messages.Release())
        self._caller = self.spawner = None

    # Running it again.

    def _outdated_variables(self, desired: DesiredPodState) -> list[str]:
        texts = (*self._command, *self._env.values(), *self._scripts)
        return environment.outdated_references(texts, self._values, environment.command_variables(desired, self._nproc))

    def _begin_rerun(self, attempt: Attempt) -> None:
        """Kill the command. `apply` starts it again once it is gone."""
        assert self._caller
        self._is_being_killed, self._rerun_for, self._kept_spawner = True, attempt, self.spawner
        self._kill_command()
        self._caller.close()
        self._caller, self.spawner, self._calls = None, None, 0

    def _kill_command(self) -> bool:
        """Send SIGKILL to the command and its daemons, and return whether they were all gone already.

        A new pod would have no daemons, and those that the next run starts need their ports.
        """
        fork_server_pid = self._kept_spawner.fork_server_pid if self._kept_spawner else None
        leftovers = processes.own_descendants(skip={fork_server_pid or 0})
        for process in leftovers:
            processes.send_signal(process.pid, signal.SIGKILL)
        if leftovers:
            asyncio.get_running_loop().call_later(_KILL_POLL_SECONDS, self._context.on_change)
        return not (leftovers or self._is_running)

    def _request_new_pod(self, attempt: Attempt, code: int, tail: str) -> None:
        """The command could not run a second time, as after a `git clone`. This pod exits when `attempt` has ended."""
        last_line = tail.strip().rpartition("\n")[2][-300:]
        reason = f"The command exited with code {code} when it was run again, so it gets a new pod. {last_line}"
        self._rerun_failure = PodExit(code or 1, reason)
        attempt.request_relaunch(RelaunchRequest(RelaunchMode.NEW_POD, reason.rstrip()))


# Where a call resumes from. Calls differ for many harmless reasons, such as a time in a run's name, so only clear signs
# of a checkpoint count.

_MAX_WORDS, _MAX_CHARACTERS = 16, 300
_RESUME_LABEL = re.compile(r"\b(resume|restore|(start|initial|first) (step|epoch|iter|iteration))\b")
_RESUME_FLAG = re.compile(r"--?(auto[-_])?(resume|restore)")
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|pth\.tar)$|(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+/?$", re.I)
_DATA = re.compile(r"\b(data|dataset|shards?|train|val|valid|test)\b")
_CHECKPOINT_WORD = re.compile(r"checkpoint|ckpt|step|epoch|iter")
_ASSIGNMENT = re.compile(r"([-+\w.]+)=(.*)", re.DOTALL)


def resume_arguments(arguments: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Return the arguments, and the values of `variables`, that look like a place to resume from."""
    words = [word for word in arguments if _RESUME_FLAG.fullmatch(word)]
    for label, value in (*_labelled_values(arguments), *sorted(variables.items())):
        about = f"{_as_words(label)} {_as_words(os.path.basename(value.rstrip('/')))}"
        is_data = _DATA.search(about) and not _CHECKPOINT_WORD.search(about)
        is_resumed = _RESUME_LABEL.search(_as_words(label)) and re.search(r"[\d/.]", value)
        if is_resumed or (_CHECKPOINT.search(value) and not is_data):
            words.append(value)
    return words[:_MAX_WORDS]


def existing_resume_arguments(words: Sequence[str], cwd: str) -> list[str]:
    """Return `words` without the paths that are missing or empty, which the script is yet to write."""
    return [word for word in words if re.fullmatch(r"-.*|\d+|\w+://.*", word) or _has_content(os.path.join(cwd, word))]


def without_hostname(words: Sequence[str], hostname: str) -> tuple[str, ...]:
    own_name = re.compile(rf"(?<![a-z0-9]){re.escape(hostname)}(?![a-z0-9])")
    return tuple(own_name.sub("$HOSTNAME", word)[-_MAX_CHARACTERS:] for word in words)


def _labelled_values(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    flag = ""
    for word in arguments:
        if assignment := _ASSIGNMENT.fullmatch(word):
            yield f"{flag} {assignment[1]}" if flag and not word.startswith("-") else assignment[1], assignment[2]
        elif not word.startswith("-"):
            yield flag, word
        flag = word if word.startswith("-") and not assignment else ""


def _as_words(name: str) -> str:
    return re.sub(r"[^a-z]+", " ", name.lower())


def _has_content(path: str) -> bool:
    try:
        if not os.path.isdir(path):
            return os.path.getsize(path) > 0
        with os.scandir(path) as entries:
            return any(entries)
    except (OSError, ValueError):
        return False
