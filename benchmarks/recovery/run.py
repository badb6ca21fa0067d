"""One job of the benchmark: its namespace, its folder, and what its ranks have written there."""

import itertools
import secrets
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from rtj.sandbox import Sandbox

PATIENCE_SECONDS = 120


class Place(NamedTuple):
    rank: int
    pod: str
    node: str


class Step(NamedTuple):
    number: int
    end: float
    share: float = 1.0  # of the job's ranks that took part


class Run:
    """A job in a namespace of its own, so that the faults of earlier runs quarantine no node."""

    def __init__(self, sandbox: Sandbox, way: str, script: str, **env: str) -> None:
        """`script` is a path from this file's folder, and its arguments."""
        path, *arguments = script.split()
        self.sandbox, self.script = sandbox, " ".join([Path(path).name, *arguments])
        self.name = f"{way.replace('_', '-')}-{secrets.token_hex(2)}"
        self.folder = sandbox.shared / self.name
        self.folder.mkdir()
        self.env = {"OMP_NUM_THREADS": "1", **env}
        self.created = 0.0  # when its objects were applied
        here = Path(__file__).parent
        for file in (here / "marks.py", *(here / path).parent.glob("*.py")):
            shutil.copyfile(file, self.folder / file.name)

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return self.sandbox.kubectl(f"--namespace={self.name}", *arguments, stdin=stdin)

    def instruct(self, instruct: str, rank: int) -> float:
        """Have the rank "kill" itself, "stop" or "hang", and return when it did."""
        asked = time.time()
        self.leave_instruction(instruct, rank)
        return self.wait_for(instruct, 1, since=asked)

    def leave_instruction(self, instruct: str, rank: int) -> None:
        (self.folder / f"{instruct}-{rank}").touch()

    def places(self) -> list[Place]:
        return sorted(self.place(int(path.name.removeprefix("place-"))) for path in self.folder.glob("place-*"))

    def place(self, rank: int) -> Place:
        return Place(rank, *(self.folder / f"place-{rank}").read_text().split())

    def times(self, event: str, since: float) -> list[float]:
        marks = (line.split() for line in self.lines("marks"))
        return [float(moment) for moment, _, name in marks if name == event and float(moment) > since]

    def wait_for(self, event: str, count: int, since: float) -> float:
        """Return when `count` ranks had marked the event."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(times := self.times(event, since)) < count:
            if time.monotonic() > deadline:
                raise TimeoutError(event)
            time.sleep(0.05)
        return sorted(times)[count - 1]

    def step_log(self) -> list[Step]:
        """Return the steps that rank 0 has logged."""
        return [Step(int(step), float(end), float(share)) for step, end, share in map(str.split, self.lines("steps"))]

    def last_step_on(self, node: str) -> float:
        return (self.folder / f"stepped-on-{node}").stat().st_mtime

    def steps_done(self) -> int:
        return len(self.lines("steps"))

    def steps_done_again(self) -> int:
        steps = (step.number for step in self.step_log())
        return sum(max(0, before + 1 - after) for before, after in itertools.pairwise(steps))

    def longest_pause(self, since: float) -> float:
        """Return the longest time from the end of one of rank 0's steps to the end of the next."""
        ends = (step.end for step in self.step_log())
        return max(after - before for before, after in itertools.pairwise(ends) if after > since)

    def lines(self, name: str) -> list[str]:
        path = self.folder / name
        return path.read_text().split("\n")[:-1] if path.exists() else []
