"""Injects the schedule's faults into ranks, pods, nodes and the control plane, and heals the nodes afterwards.

Faults overlap. Each `inject_*` function calls `hit` once its fault has surely taken effect, and a fault that finds no
victim or misses is tried again.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.soak import cluster, job_folder, schedule
from benchmarks.soak.cluster import retry
from benchmarks.soak.job_folder import Victim
from benchmarks.soak.journal import Journal
from benchmarks.soak.schedule import Fault
from rtj.api import names
from rtj.sandbox import Sandbox, SandboxError

Hit = Callable[[str], None]

_ORDER_SECONDS = 3.0
_OFF_SECONDS = 8.0  # after a preemption or a shutdown
_TAKEOVER_SECONDS = 20.0


def inject_rank_fault(fault: Fault, victim: Victim, hit: Hit) -> None:
    order = victim.folder / f"order@{victim.pod}@{fault.kind}"
    order.touch()
    deadline = time.monotonic() + _ORDER_SECONDS
    while order.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    try:
        order.unlink()
    except FileNotFoundError:
        # The instruction also vanishes with the folder of a job that has finished.
        if victim.folder.exists():
            hit(f"{victim.pod} on {victim.node}")


def inject_pod_fault(sandbox: Sandbox, fault: Fault, victim: Victim, hit: Hit) -> None:
    api, path = sandbox.api, f"{cluster.PODS}/{victim.pod}"
    pod = api.get(path)
    if pod is None or "deletionTimestamp" in pod["metadata"]:
        return
    match fault.kind:
        case "pod-delete":
            api.delete(path)
        case "pod-force-delete":
            api.delete(f"{path}?gracePeriodSeconds=0")
        case "pod-evict":
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": victim.pod}}
            api.create(f"{path}/eviction", eviction)
        case "container-kill":
            sandbox.faults.kill_container(victim.node, victim.pod, names.TRAINER_CONTAINER)
        case "container-oom":
            sandbox.faults.kill_for_memory(victim.node, victim.pod, names.TRAINER_CONTAINER)
        case "sidecar-kill":
            sandbox.faults.kill_container(victim.node, victim.pod, names.SIDECAR_CONTAINER)
        case _:
            raise ValueError(fault.kind)
    hit(f"{victim.pod} on {victim.node}")


def inject_node_fault(sandbox: Sandbox, fault: Fault, victim: Victim, hit: Hit) -> None:
    """The caller heals the node, whatever comes of this."""
    faults, node = sandbox.faults, victim.node
    match fault.kind:
        case "preemption":
            faults.announce_preemption(node)
        case "drain":
            sandbox.api.patch(f"/api/v1/nodes/{node}", {"spec": {"unschedulable": True}})
            faults.drain(node)
        case "shutdown":
            faults.announce_shutdown(node)
        case "power-off":
            faults.power_off(node)
        case "partition":
            faults.partition(node)
        case "cut-from-operator":
            faults.cut_from_operator(node)
        case "slow-node":
            faults.slow(node, speed=0.25)
        case "sick-node":
            faults.set_condition(node, "AcceleratedHardwareReady", False, "NvidiaXID79Error")
        case "lost-gpus":
            faults.drop_gpus(node)
        case "rejected-pods":
            faults.reject_pods(node)  # the kubelet also ends the pods that hold GPUs, to make room
        case _:
            raise ValueError(fault.kind)
    hit(f"{node}, with {victim.pod}, for {fault.seconds:.0f} s")
    if fault.kind == "preemption":
        deadline = time.monotonic() + fault.seconds
        retry(lambda: faults.preempt(node, notice=deadline - time.monotonic()))
    elif fault.kind == "shutdown":
        retry(lambda: faults.stop_containers(node, grace=fault.seconds))
        retry(lambda: faults.finish_shutdown(node))
    time.sleep(_OFF_SECONDS if fault.kind in ("preemption", "shutdown") else fault.seconds)


def inject_control_plane_fault(sandbox: Sandbox, fault: Fault, hit: Hit) -> None:
    if fault.kind == "api-server-kill":
        if sandbox.api.is_ready():
            hit(f"for {fault.seconds:.0f} s")
            sandbox.restart_api_server(fault.seconds)
    elif (name := sandbox.faults.leader()) and (pod := sandbox.api.get(f"{cluster.OPERATOR_PODS}/{name}")):
        sandbox.faults.kill_operator(name)
        hit(name)
        # The kubelet's back-off would grow to five minutes, with nothing for the soak to test meanwhile.
        if pod["status"]["containerStatuses"][0]["restartCount"]:
            with contextlib.suppress(SandboxError):
                sandbox.api.delete(f"{cluster.OPERATOR_PODS}/{name}")
        time.sleep(_TAKEOVER_SECONDS)  # until then the Lease may name a pod that no longer leads


_MOST_BROKEN_NODES = 2
_GAP_SECONDS = 1.5  # longer than a heartbeat lasts, so that the last fault's victims are no longer taken for training
_RETRY_SECONDS = 5.0
_OVERTIME_SECONDS = 180


class FaultInjector:
    def __init__(self, sandbox: Sandbox, run_journal: Journal, faults: Sequence[Fault]) -> None:
        self.hits: list[str] = []
        self._sandbox, self._journal, self._faults = sandbox, run_journal, faults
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
            victims = [each for each in job_folder.training_now(self._sandbox.shared) if each.node not in self._broken]
            if not victims or (fault.kind in schedule.NODE_FAULTS and len(self._broken) >= _MOST_BROKEN_NODES):
                return None
            victim = victims[fault.pick % len(victims)]
            if fault.kind in schedule.NODE_FAULTS:
                self._broken.add(victim.node)
        return self._journal.start(partial(self._inject, fault, victim))

    def _inject(self, fault: Fault, victim: Victim | None) -> None:
        has_hit, why = False, "its victim was gone"

        def hit(what: str) -> None:
            nonlocal has_hit
            has_hit = True
            self.hits.append(fault.kind)
            self._journal.log(f"fault {len(self.hits)}/{len(self._faults)} at {self._now():.0f} s: {fault.kind} {what}")

        try:
            if victim is None:
                inject_control_plane_fault(self._sandbox, fault, hit)
            elif fault.kind in schedule.NODE_FAULTS:
                inject_node_fault(self._sandbox, fault, victim, hit)
            elif fault.kind in schedule.POD_FAULTS:
                inject_pod_fault(self._sandbox, fault, victim, hit)
            else:
                inject_rank_fault(fault, victim, hit)
        except SandboxError as error:
            if has_hit:
                raise
            why = str(error)
        finally:
            if not has_hit:
                self._journal.log(f"missed {fault.kind}, to be tried again: {why}")
                self._missed.put(fault._replace(due=self._now() + _RETRY_SECONDS, pick=fault.pick + 1))
            if victim is None:
                self._control.release()
            elif fault.kind in schedule.NODE_FAULTS:
                self._heal(victim.node)

    def _heal(self, node: str) -> None:
        try:
            retry(lambda: self._sandbox.faults.heal(node))
        except SandboxError as error:
            self._journal.log(f"{node} does not heal, and is rebooted: {error}")
            self._sandbox.faults.power_off(node)
            retry(lambda: self._sandbox.faults.heal(node))
        finally:
            self._broken.discard(node)
        self._journal.log(f"healed {node}")
