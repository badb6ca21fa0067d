"""Logs what happens during the soak, and collects the failed checks for its report."""

import threading
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

JOBS = "Every job succeeded"
WEIGHTS = "Its weights are those of a run without faults"
CHECKPOINTS = "No committed checkpoint was lost"
LEFTOVERS = "No pod or process was left over"
MEMORY = "Memory stayed flat"
FAULTS = "Every fault hit"
HARNESS = "The soak itself ran to its end without an error"
CHECKS = (JOBS, WEIGHTS, CHECKPOINTS, LEFTOVERS, MEMORY, FAULTS, HARNESS)


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.failures: dict[str, list[str]] = {check: [] for check in CHECKS}
        self._lock = threading.Lock()

    def log(self, text: str) -> None:
        # In UTC, like the logs that it is read beside.
        line = f"{time.strftime('%H:%M:%S', time.gmtime())} {text}"
        with self._lock, (self.folder / "journal.log").open("a") as file:
            print(line, file=file)
            print(line, flush=True)

    def record_failures(self, check: str, failures: Iterable[str], about: str = "") -> None:
        for failure in failures:
            text = f"{about}: {failure}" if about else failure
            self.failures[check].append(text)
            self.log(f"WRONG {text}")

    def guarded(self, work: Callable[[], object]) -> None:
        """Run `work`. An error in the soak's own code fails the run, but does not end it early."""
        try:
            work()
        except Exception as error:
            if repr(error) not in self.failures[HARNESS]:
                self.log(traceback.format_exc())
                self.record_failures(HARNESS, [repr(error)])

    def start(self, work: Callable[[], object]) -> threading.Thread:
        thread = threading.Thread(target=self.guarded, args=(work,), daemon=True)
        thread.start()
        return thread
