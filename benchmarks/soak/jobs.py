"""One job, from its creation until nothing is left of it."""

import contextlib
import json
import shutil
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from benchmarks.soak import checks, cluster, journal, manifests, processes
from benchmarks.soak.cluster import retry
from benchmarks.soak.job_folder import JobFolder
from benchmarks.soak.logs import Logs
from benchmarks.soak.report import Outcome
from rtj.kube.errors import ApiError
from rtj.sandbox import Sandbox, SandboxError

_STALL_SECONDS = 300
# A node may be off for over a minute, and its pods can go only when it is back.
_CLEANUP_SECONDS = 240


class Job:
    def __init__(
        self, sandbox: Sandbox, run_journal: journal.Journal, logs: Logs, name: str, kind: str, steps: int
    ) -> None:
        self.name, self.kind, self.status = name, kind, dict[str, Any]()
        self.files = JobFolder(sandbox.shared / name)
        self.is_faultless = True
        self._sandbox, self._api, self._journal, self._logs, self._steps = (
            sandbox,
            sandbox.api,
            run_journal,
            logs,
            steps,
        )
        self._path = f"{cluster.JOBS}/{name}"

    @property
    def has_succeeded(self) -> bool:
        return self.status.get("phase") == "Succeeded"

    @property
    def was_resized(self) -> bool:
        return self.kind == "elastic" and self.files.sizes() != {manifests.full_size(self.kind)}

    @property
    def _incidents(self) -> list[str]:
        return [each["kind"] for each in self.status.get("incidents", [])]

    def run(self, is_reference: bool = False) -> None:
        """Return when the job has ended or is stuck."""
        retry(lambda: self._create(is_reference))
        began = advanced = time.monotonic()
        while self.status.get("phase") not in ("Succeeded", "Failed") and time.monotonic() - advanced < _STALL_SECONDS:
            time.sleep(1)
            with contextlib.suppress(SandboxError):
                self.status = (self._api.get(self._path) or {}).get("status", self.status)
            before = self.files.saved_step
            self.files.scan()
            if self.files.saved_step > before:
                advanced = time.monotonic()
        phase, incidents = self.status.get("phase"), ", ".join(self._incidents) or "no incident"
        self._journal.log(f"job {self.name} is {phase} after {time.monotonic() - began:.0f} s: {incidents}")
        if not self.has_succeeded:
            why = [each["message"] for each in self.status.get("conditions", []) if each["status"] == "True"]
            what = "it failed" if phase == "Failed" else f"it saved no new step for {_STALL_SECONDS} s in phase {phase}"
            self._record_failures(journal.JOBS, [f"{what}: {' '.join(why)}"])

    def check(self, reference: Sequence[float]) -> None:
        files = self.files
        self._record_failures(
            journal.CHECKPOINTS, checks.lost_checkpoints(files.commits, files.claims, files.resumes())
        )
        if self.has_succeeded:
            self._record_failures(journal.WEIGHTS, checks.wrong_weights(files.weights(), reference, self.was_resized))
            if (step := files.intact_step()) != self._steps:
                self._record_failures(journal.CHECKPOINTS, [f"its newest intact checkpoint has step {step}"])

    def outcome(self) -> Outcome:
        starts, commits = len(self.files.resumes()), len(self.files.commits)
        return Outcome(self.kind, self.has_succeeded, self.was_resized, starts, commits, self._incidents)

    def remove(self) -> None:
        if self.has_succeeded:
            self._expect_none("after its end", lambda: self._pods(("Pending", "Running")) + self._processes())
        retry(self._delete)
        self._expect_none("after its deletion", lambda: self._pods() + self._processes() + self._history())
        self._logs.move_or_drop(self.name, None if self.is_faultless else self._evidence)
        shutil.rmtree(self.files.folder, ignore_errors=True)

    def _create(self, is_reference: bool) -> None:
        try:
            self._api.create(cluster.JOBS, manifests.manifest(self.name, self.kind, self._steps, is_reference))
        except ApiError as error:
            if error.code != HTTPStatus.CONFLICT:  # the server was killed before it could answer
                raise

    def _delete(self) -> None:
        if cluster.items(self._api, f"{cluster.JOBS}?fieldSelector=metadata.name={self.name}"):
            self._api.delete(self._path)

    def _expect_none(self, when: str, leftovers: Callable[[], list[str]]) -> None:
        deadline = time.monotonic() + _CLEANUP_SECONDS
        while (found := retry(leftovers)) and time.monotonic() < deadline:
            time.sleep(2)
        self._record_failures(journal.LEFTOVERS, [f"{each} is there {_CLEANUP_SECONDS} s {when}" for each in found])

    def _pods(self, phases: Sequence[str] = ()) -> list[str]:
        pods = cluster.pods_of(self._api, self.name)
        return [f"pod {pod['metadata']['name']}" for pod in pods if not phases or pod["status"]["phase"] in phases]

    def _processes(self) -> list[str]:
        return [str(each) for each in processes.in_containers(self._sandbox) if each.pod.startswith(f"{self.name}-")]

    def _history(self) -> list[str]:
        return ["its TrainingHistory"] if self._api.get(f"{cluster.HISTORIES}/{self.name}") else []

    @property
    def _evidence(self) -> Path:
        return self._journal.folder / self.name

    def _record_failures(self, check: str, failures: Sequence[str]) -> None:
        self._journal.record_failures(check, failures, about=self.name)
        if failures and self.is_faultless:
            self.is_faultless = False
            self._keep_evidence()

    def _keep_evidence(self) -> None:
        self._evidence.mkdir()
        with contextlib.suppress(shutil.Error):  # ranks that still run may prune a checkpoint meanwhile
            shutil.copytree(self.files.folder, self._evidence / "shared")

        def gather() -> dict[str, object]:
            events = cluster.items(self._api, cluster.EVENTS)
            return {
                "status": self.status,
                "history": self._api.get(f"{cluster.HISTORIES}/{self.name}"),
                "pods": cluster.pods_of(self._api, self.name),
                "nodes": cluster.items(self._api, "/api/v1/nodes"),
                "events": [each for each in events if each["involvedObject"].get("name", "").startswith(self.name)],
                "commits": {"commits": sorted(self.files.commits), "claims": self.files.claims},
                "processes": self._processes(),
            }

        for name, found in retry(gather).items():
            (self._evidence / f"{name}.json").write_text(json.dumps(found, indent=1))
