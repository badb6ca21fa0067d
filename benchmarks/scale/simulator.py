"""Runs in one pod of the sandbox, as all the nodes and sidecars. Arguments: the nodes, and the ranks on each.

It reads a request from each line of its input, and answers with a line of JSON.
"""

import asyncio
import gc
import json
import logging
import random
import resource
import ssl
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial

import aiohttp
import uvloop

from benchmarks.scale.nodes import Nodes
from benchmarks.scale.sidecar import Sidecar
from rtj.api import names
from trainer_sidecar.protocol import constants

_PATIENCE_SECONDS = 600
_SLICES = 20  # of a second, over which the pods' reports are spread


class Simulator:
    def __init__(self, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup, size: int, ranks: int) -> None:
        self._session, self._tasks, self._size, self._ranks = session, tasks, size, ranks
        self._nodes = Nodes(session, ranks)
        self._sidecars: list[Sidecar] = []
        self._jobs: defaultdict[str, list[Sidecar]] = defaultdict(list)
        self._attempts: dict[str, int] = {}
        self._arrivals: Counter[tuple[str, int]] = Counter()
        self._last_arrival = 0.0

    async def boot(self) -> None:
        await asyncio.gather(*map(self._nodes.add, range(self._size)))
        self._tasks.create_task(self._run_pods())
        self._tasks.create_task(self._tick_forever())

    async def wait_until_steady(self) -> None:
        """Wait until every pod is in its job's newest attempt, and has a desired state from the present operator."""
        await _until(lambda: len(self._sidecars) == self._size and all(map(self._has_arrived, self._jobs)))
        await _until(lambda: all(sidecar.has_desired_state for sidecar in self._sidecars))
        gc.freeze()  # this process's collections are no part of what is timed

    async def kill(self) -> float:
        """Return the seconds from a report of a killed rank until the last pod had the next attempt."""
        job = random.choice(list(self._jobs))
        attempt, began = self._attempts[job], time.monotonic()
        random.choice(self._jobs[job]).kill_a_rank()
        await _until(lambda: self._attempts[job] > attempt and self._has_arrived(job))
        return self._last_arrival - began

    async def count(self) -> dict[str, int]:
        reports = sum(sidecar.reports for sidecar in self._sidecars)
        return {"reports": reports, "attempts": sum(self._attempts.values())}

    def _has_arrived(self, job: str) -> bool:
        return self._arrivals[job, self._attempts.get(job, 0)] == len(self._jobs[job])

    def _note_attempt(self, job: str, attempt: int, arrived: float) -> None:
        self._attempts[job] = max(attempt, self._attempts.get(job, 0))
        self._last_arrival = max(arrived, self._last_arrival)
        self._arrivals[job, attempt] += 1

    async def _run_pods(self) -> None:
        async for pod in self._nodes.new_pods():
            metadata, job = pod["metadata"], pod["metadata"]["labels"][names.JOB_NAME_LABEL]
            env = {each["name"]: each["value"] for each in pod["spec"]["initContainers"][-1]["env"]}
            operator = env[constants.OPERATOR_URL_ENV], _trusting(metadata["annotations"][names.OPERATOR_CA_ANNOTATION])
            sidecar = Sidecar(self._ranks, partial(self._note_attempt, job))
            start = partial(self._nodes.start, metadata["name"], metadata["uid"], len(self._sidecars))
            self._sidecars.append(sidecar)
            self._jobs[job].append(sidecar)
            self._tasks.create_task(self._run_pod(sidecar, start, *operator))

    async def _run_pod(self, sidecar: Sidecar, start: Callable, url: str, tls: ssl.SSLContext) -> None:
        await sidecar.stay_connected(self._session, url, tls, await start())

    async def _tick_forever(self) -> None:
        while True:
            for turn in range(_SLICES):
                await asyncio.sleep(-time.time() % (1 / _SLICES) + 0.002)
                for sidecar in self._sidecars[turn::_SLICES]:
                    sidecar.pass_a_second()


@cache
def _trusting(authority: str) -> ssl.SSLContext:
    return ssl.create_default_context(cadata=authority)


async def _until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.05)


async def _serve(size: int, ranks: int) -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0, ttl_dns_cache=None), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session, asyncio.TaskGroup() as tasks:
        simulator = Simulator(session, tasks, size, ranks)
        while request := (await asyncio.to_thread(sys.stdin.readline)).strip():
            print(json.dumps(await getattr(simulator, request)()), flush=True)
        sys.exit()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    logging.getLogger("asyncio").disabled = True  # uvloop logs each connection that is given up in its handshake
    gc.set_threshold(50_000)
    uvloop.run(_serve(*map(int, sys.argv[1:])))
