"""One simulated pod: the real sidecar's report and messages, over a supervisor that only pretends to train."""

import asyncio
import contextlib
import random
import ssl
import time
from collections.abc import Callable

import aiohttp

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.heartbeat import Activity, Heartbeat
from trainer_sidecar.protocol.pod import (
    AttemptReport,
    DesiredPodState,
    Health,
    HealthVerdict,
    PodReport,
    RankFailure,
    StepMark,
    TrainingProgress,
)
from trainer_sidecar.protocol.timings import RankTimings, Timings
from trainer_sidecar.protocol.wire import decode, encode
from trainer_sidecar.sidecar.latest_report import LatestReport

_STEP_SECONDS = 1.0
# About what real ranks take to start. Without it, one simulated pod's work would delay the next one's desired state.
_REACTION_SECONDS = 0.8
_SECTIONS = {"forward": 0.3, "backward": 0.5, "optimizer": 0.1}
_HEALTHY = Health(HealthVerdict.HEALTHY)
_HANDSHAKES = asyncio.Semaphore(250)  # one process could not finish thousands of TLS handshakes in time
_BIRTH = time.time()


class Sidecar:
    """When a rank is killed, the others wait in their collective until they are told to end, as with NCCL."""

    def __init__(self, ranks: int, on_attempt: Callable[[int, float], None]) -> None:
        self._ranks, self._on_attempt = ranks, on_attempt
        self._latest = LatestReport()
        self._desired: DesiredPodState | None = None
        self._attempt = self._alive = 0
        self._started = 0.0
        self._failures: tuple[RankFailure, ...] = ()
        self._timings: Timings | None = None
        self._progress: TrainingProgress | None = None
        self._pulse: Heartbeat | None = None
        self.has_desired_state = False  # on its present connection
        self.reports = 0

    def kill_a_rank(self) -> None:
        assert self._desired
        self._failures = (RankFailure(self._desired.node_rank * self._ranks, 137, time.time()),)
        self._alive -= 1
        self._report()

    def pass_a_second(self) -> None:
        if self._alive and self._desired:
            now = time.time()
            resumed, step = _step_at(self._started), _step_at(now)
            first = StepMark(resumed + 1, self._started + _STEP_SECONDS)
            self._progress = TrainingProgress(
                resumed, first, StepMark(step, now), _STEP_SECONDS, resumed_at=self._started
            )
            self._pulse = Heartbeat(Activity.STEPPING, step - resumed, now - self._started, quiet_seconds=0.1)
            self._time_steps(step - resumed, int(self._desired.report_seconds / _STEP_SECONDS))
            self._report()

    async def stay_connected(self, session: aiohttp.ClientSession, url: str, tls: ssl.SSLContext, token: str) -> None:
        self._report()
        delay, headers = 0.1, {"Authorization": f"Bearer {token}"}
        while True:
            try:
                async with _HANDSHAKES, asyncio.timeout(5):
                    link = await session.ws_connect(url + constants.LINK_PATH, ssl=tls, headers=headers, heartbeat=10)
                async with link:
                    await self._exchange_messages(link)
                delay = 0.1
            except (aiohttp.ClientError, OSError):
                delay = min(2 * delay, 3)
            await asyncio.sleep(delay * random.uniform(0.5, 1))

    async def _exchange_messages(self, link: aiohttp.ClientWebSocketResponse) -> None:
        sender = asyncio.create_task(self._send(link))
        try:
            async for message in link:
                if message.type is aiohttp.WSMsgType.BINARY:
                    asyncio.get_running_loop().call_later(
                        _REACTION_SECONDS, self._apply_desired_state, message.data, time.monotonic()
                    )
        finally:
            self.has_desired_state = False
            sender.cancel()

    async def _send(self, link: aiohttp.ClientWebSocketResponse) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._latest.changed.clear()
                await link.send_bytes(encode(self._latest.current()))
                self.reports += 1
                await self._latest.changed.wait()

    def _apply_desired_state(self, message: bytes, arrived: float) -> None:
        desired = decode(message, DesiredPodState)
        self._desired, self._latest.report_every, self.has_desired_state = desired, desired.report_every, True
        if desired.attempt is None:
            self._alive = 0
        elif desired.attempt.number > self._attempt:
            self._attempt, self._alive, self._started = desired.attempt.number, self._ranks, time.time()
            self._failures, self._timings, self._progress, self._pulse = (), None, None, Heartbeat()
            self._on_attempt(self._attempt, arrived)
        else:
            return
        self._report()

    def _time_steps(self, steps: int, interval: int) -> None:
        assert self._desired
        last = steps // interval * interval
        if last and not (self._timings and self._timings.last_step == last):
            first_rank = self._desired.node_rank * self._ranks
            ranks = tuple(_timings_of(first_rank + each, interval) for each in range(self._ranks))
            self._timings = Timings(last - interval + 1, last, ranks)

    def _report(self) -> None:
        run = None
        if self._attempt:
            run = AttemptReport(
                self._attempt,
                self._started,
                self._ranks,
                self._alive,
                failures=self._failures,
                progress=self._progress,
                heartbeat=self._pulse,
                timings=self._timings,
            )
        port = 29500 + self._attempt
        self._latest.set_report(
            PodReport(ready_stage=1, store_port=port, reaches_torchrun=True, run=run, health=_HEALTHY)
        )


def _step_at(moment: float) -> int:
    return int((moment - _BIRTH) / _STEP_SECONDS)


def _timings_of(rank: int, steps: int) -> RankTimings:
    sections = {name: round(share * _STEP_SECONDS * random.gauss(1, 0.01), 6) for name, share in _SECTIONS.items()}
    return RankTimings(rank, steps, _STEP_SECONDS, sum(sections.values()), sections)
