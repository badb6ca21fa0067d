"""Deals out the schedule's faults. They overlap, and one that finds no victim or misses is tried again."""

import queue
import threading
import time
from collections.abc import Sequence
from functools import partial

from benchmarks.soak import blows, schedule, traces
from benchmarks.soak.cluster import patiently
from benchmarks.soak.journal import Journal
from benchmarks.soak.schedule import Fault
from benchmarks.soak.traces import Victim
from rtj.sandbox import Sandbox, SandboxError

_MOST_BROKEN_NODES = 2
_GAP_SECONDS = 1.5  # longer than a pulse lasts, so that the last fault's victims are no longer taken for training
_RETRY_SECONDS = 5.0
_OVERTIME_SECONDS = 180


class Storm:
    def __init__(self, sandbox: Sandbox, book: Journal, faults: Sequence[Fault]) -> None:
        self.hits: list[str] = []
        self._sandbox, self._book, self._faults = sandbox, book, faults
        self._missed: queue.SimpleQueue[Fault] = queue.SimpleQueue()
        self._broken: set[str] = set()
        self._control = threading.Lock()
        self._began = 0.0

    def run(self, seconds: float) -> None:
        """Return when the time is up, all faults have hit or the overtime is spent, and the nodes are healed."""
        self._began, waiting, threads = time.monotonic(), list(self._faults), []
        while self._now() < seconds + (_OVERTIME_SECONDS if len(self.hits) < len(self._faults) else 0):
            if not self._sandbox.is_running:
                raise SandboxError("The sandbox has died: see sandbox/control-plane.log.")
            while not self._missed.empty():
                waiting.append(self._missed.get())
            for fault in waiting:
                if fault.due <= self._now() and (thread := self._launch(fault)):
                    waiting.remove(fault)
                    threads.append(thread)
                    time.sleep(_GAP_SECONDS)
                    break
            time.sleep(0.2)
        for thread in threads:
            thread.join()

    def _now(self) -> float:
        return time.monotonic() - self._began

    def _launch(self, fault: Fault) -> threading.Thread | None:
        victim = None
        if fault.kind in schedule.CONTROL_FAULTS:
            if not self._control.acquire(blocking=False):
                return None
        else:
            victims = [each for each in traces.training_now(self._sandbox.shared) if each.node not in self._broken]
            if not victims or (fault.kind in schedule.NODE_FAULTS and len(self._broken) >= _MOST_BROKEN_NODES):
                return None
            victim = victims[fault.pick % len(victims)]
            if fault.kind in schedule.NODE_FAULTS:
                self._broken.add(victim.node)
        return self._book.start(partial(self._inflict, fault, victim))

    def _inflict(self, fault: Fault, victim: Victim | None) -> None:
        has_hit, why = False, "its victim was gone"

        def hit(what: str) -> None:
            nonlocal has_hit
            has_hit = True
            self.hits.append(fault.kind)
            self._book.say(f"fault {len(self.hits)}/{len(self._faults)} at {self._now():.0f} s: {fault.kind} {what}")

        try:
            if victim is None:
                blows.strike_control(self._sandbox, fault, hit)
            elif fault.kind in schedule.NODE_FAULTS:
                blows.strike_node(self._sandbox, fault, victim, hit)
            elif fault.kind in schedule.POD_FAULTS:
                blows.strike_pod(self._sandbox, fault, victim, hit)
            else:
                blows.strike_rank(fault, victim, hit)
        except SandboxError as error:
            if has_hit:
                raise
            why = str(error)
        finally:
            if not has_hit:
                self._book.say(f"missed {fault.kind}, to be tried again: {why}")
                self._missed.put(fault._replace(due=self._now() + _RETRY_SECONDS, pick=fault.pick + 1))
            if victim is None:
                self._control.release()
            elif fault.kind in schedule.NODE_FAULTS:
                self._heal(victim.node)

    def _heal(self, node: str) -> None:
        try:
            patiently(lambda: self._sandbox.faults.heal(node))
        except SandboxError as error:
            self._book.say(f"{node} does not heal, and is rebooted: {error}")
            self._sandbox.faults.power_off(node)
            patiently(lambda: self._sandbox.faults.heal(node))
        finally:
            self._broken.discard(node)
        self._book.say(f"healed {node}")
