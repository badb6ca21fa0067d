"""Passes the newest report up to the operator, and the newest orders down to the supervisor."""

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

_HEARTBEAT_SECONDS = 10.0
_CONNECT_SECONDS = 5.0
_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 3.0


class Relay:
    def __init__(self, operator_url: str, credentials: Path, bulletin: LatestReport, prober: PeerProber) -> None:
        self._url = operator_url + constants.LINK_PATH
        self._credentials = credentials
        self._bulletin = bulletin
        self._prober = prober
        self._orders: bytes | None = None
        self._supervisor: asyncio.StreamWriter | None = None

    async def run(self, socket_path: Path) -> None:
        socket_path.unlink(missing_ok=True)
        async with await asyncio.start_unix_server(self._serve_supervisor, socket_path, limit=MAX_MESSAGE_BYTES):
            socket_path.chmod(0o666)
            await self._stay_linked()

    async def _serve_supervisor(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._supervisor = writer
        self._pass_down()
        with contextlib.suppress(OSError, ValueError):
            while (line := await reader.readline()).endswith(b"\n"):
                self._pass_up(line)
        writer.close()
        if self._supervisor is writer:
            self._supervisor = None
            self._bulletin.set_gone()

    def _pass_up(self, line: bytes) -> None:
        try:
            self._bulletin.set_report(decode(line, PodReport))
        except ProtocolError as error:
            log.warning("Ignored a report: %s", error)

    def _take_orders(self, orders: bytes) -> None:
        self._orders = orders
        self._pass_down()
        try:
            decoded = decode(orders, DesiredPodState)
            self._bulletin.report_every = decoded.report_every
            self._prober.follow(decoded.probe)
        except ProtocolError as error:
            log.warning("Can't read the orders, so no peer is probed: %s", error)
            self._prober.follow(())

    def _pass_down(self) -> None:
        if self._supervisor and self._orders:
            self._supervisor.write(self._orders)

    async def _stay_linked(self) -> None:
        delay, last_problem = _FIRST_RETRY_SECONDS, ""
        while True:
            try:
                # A lasting session would keep each refused connection, and never use one again.
                async with aiohttp.ClientSession() as session:
                    await self._link(session)
                delay, problem = _FIRST_RETRY_SECONDS, "it hung up"
            except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
                delay, problem = min(2 * delay, _LONGEST_RETRY_SECONDS), str(error) or type(error).__name__
            if problem != last_problem:
                log.info("No link to the operator, so training goes on unwatched: %s", problem)
            last_problem = problem
            gc.collect()  # a dead link's cycles hold few objects, and a third of a megabyte
            await asyncio.sleep(delay * random.uniform(0.5, 1.0))

    async def _link(self, session: aiohttp.ClientSession) -> None:
        # The kubelet renews both files.
        token = (self._credentials / constants.TOKEN_FILE).read_text().strip()
        tls = ssl.create_default_context(cafile=self._credentials / constants.CA_FILE)
        connecting = session.ws_connect(
            self._url,
            ssl=tls,
            headers={"Authorization": f"Bearer {token}"},
            heartbeat=_HEARTBEAT_SECONDS,
            max_msg_size=MAX_MESSAGE_BYTES,
        )
        async with await asyncio.wait_for(connecting, _CONNECT_SECONDS) as link:
            log.info("Linked to the operator")
            sender = asyncio.create_task(self._send_reports(link))
            try:
                async for message in link:
                    if message.type is aiohttp.WSMsgType.BINARY:
                        self._take_orders(message.data)
            finally:
                sender.cancel()
                self._prober.follow(())  # this pod may be the one that is cut off

    async def _send_reports(self, link: aiohttp.ClientWebSocketResponse) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._bulletin.changed.clear()
                if report := self._bulletin.current():
                    await link.send_bytes(encode(report))
                await self._bulletin.changed.wait()
