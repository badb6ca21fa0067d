"""Relays the pod's newest report to the operator, and the newest desired state to the supervisor.

The supervisor connects to a Unix socket on the shared volume. The operator is reached over one TLS WebSocket, with a
token that is bound to the pod. Both messages are whole states, so the relay keeps only the newest of each, and sends it
again to whichever side reconnects.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import random
import ssl
from pathlib import Path

import aiohttp

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import DesiredPodState, PodReport
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, ProtocolError, decode, encode
from trainer_sidecar.sidecar.latest_report import LatestReport
from trainer_sidecar.sidecar.peer_probe import PeerProber

log = logging.getLogger(__name__)

_PING_SECONDS = 10.0
_CONNECT_SECONDS = 5.0
_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 3.0


class Relay:
    def __init__(self, operator_url: str, credentials: Path, latest: LatestReport, prober: PeerProber) -> None:
        self._url = operator_url + constants.LINK_PATH
        self._credentials = credentials
        self._latest = latest
        self._prober = prober
        self._desired_line: bytes | None = None
        self._supervisor: asyncio.StreamWriter | None = None

    async def run(self, socket_path: Path) -> None:
        socket_path.unlink(missing_ok=True)
        async with await asyncio.start_unix_server(self._serve_supervisor, socket_path, limit=MAX_MESSAGE_BYTES):
            socket_path.chmod(0o666)
            await self._stay_connected()

    async def _serve_supervisor(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._supervisor = writer
        self._send_to_supervisor()
        with contextlib.suppress(OSError, ValueError):
            while (line := await reader.readline()).endswith(b"\n"):
                self._on_report(line)
        writer.close()
        if self._supervisor is writer:
            self._supervisor = None
            self._latest.set_gone()

    def _on_report(self, line: bytes) -> None:
        try:
            self._latest.set_report(decode(line, PodReport))
        except ProtocolError as error:
            log.warning("Ignored a report: %s", error)

    def _on_desired_state(self, line: bytes) -> None:
        self._desired_line = line
        self._send_to_supervisor()
        try:
            desired = decode(line, DesiredPodState)
            self._latest.report_every = desired.report_every
            self._prober.set_peers(desired.probe)
        except ProtocolError as error:
            log.warning("Can't read the desired state, so no peer is probed: %s", error)
            self._prober.set_peers(())

    def _send_to_supervisor(self) -> None:
        if self._supervisor and self._desired_line:
            self._supervisor.write(self._desired_line)

    async def _stay_connected(self) -> None:
        delay, last_problem = _FIRST_RETRY_SECONDS, ""
        while True:
            try:
                # A new session each time: one that lasted would keep every refused connection, and reuse none.
                async with aiohttp.ClientSession() as session:
                    await self._run_connection(session)
                delay, problem = _FIRST_RETRY_SECONDS, "it closed the connection"
            except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
                delay, problem = min(2 * delay, _LONGEST_RETRY_SECONDS), str(error) or type(error).__name__
            if problem != last_problem:
                log.info("No link to the operator, so training goes on unwatched: %s", problem)
            last_problem = problem
            gc.collect()  # a dead connection holds 0.3 MB in cycles, with too few objects to trigger a collection
            await asyncio.sleep(delay * random.uniform(0.5, 1.0))

    async def _run_connection(self, session: aiohttp.ClientSession) -> None:
        # The kubelet renews both files.
        token = (self._credentials / constants.TOKEN_FILE).read_text().strip()
        tls = ssl.create_default_context(cafile=self._credentials / constants.CA_FILE)
        connecting = session.ws_connect(
            self._url,
            ssl=tls,
            headers={"Authorization": f"Bearer {token}"},
            heartbeat=_PING_SECONDS,
            max_msg_size=MAX_MESSAGE_BYTES,
        )
        async with await asyncio.wait_for(connecting, _CONNECT_SECONDS) as connection:
            log.info("Linked to the operator")
            sender = asyncio.create_task(self._send_reports(connection))
            try:
                async for message in connection:
                    if message.type is aiohttp.WSMsgType.BINARY:
                        self._on_desired_state(message.data)
            finally:
                sender.cancel()
                self._prober.set_peers(())  # this pod may be the one that is cut off

    async def _send_reports(self, connection: aiohttp.ClientWebSocketResponse) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._latest.changed.clear()
                if report := self._latest.current():
                    await connection.send_bytes(encode(report))
                await self._latest.changed.wait()
