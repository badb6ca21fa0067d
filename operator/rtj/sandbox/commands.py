"""Running a program to its end, and waiting for a condition."""

import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from rtj.sandbox.errors import SandboxError


def run(*command: str | Path, stdin: str = "", cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Return the command's output, or raise with its last words."""
    name = Path(command[0]).name
    try:
        result = subprocess.run(command, input=stdin, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    except OSError as error:
        raise SandboxError(f"Could not run {name}: {error.strerror}.") from error
    if result.returncode:
        raise SandboxError(f"{name} failed: {last_lines(result.stderr or result.stdout, 3)}")
    return result.stdout


def last_lines(text: str, count: int = 1) -> str:
    return " ".join([line.strip() for line in text.splitlines() if line.strip()][-count:]) or "no output"


def wait_until(condition: Callable[[], object], timeout: float, what: str) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise SandboxError(f"Gave up after {timeout:g} s of waiting for {what}.")
        time.sleep(0.1)
