"""A real relay and prober, with the test as the operator, the supervisor and the network between pods."""

import asyncio
import contextlib
import gc
import socket
import ssl
import subprocess
import tempfile
import weakref
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from tests.integration.sidecar.eventually import in_a_loop, until
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import CloudNotice, DesiredPodState, Diagnostic, PodReport
from trainer_sidecar.protocol.wire import decode, encode
from trainer_sidecar.sidecar.latest_report import LatestReport
from trainer_sidecar.sidecar.peer_probe import SILENT_ROUNDS, PeerProber, connect_to
from trainer_sidecar.sidecar.relay import Relay

ALIVE, DEAD = "127.0.0.2", "127.0.0.3"


@pytest.fixture(scope="module")
def credentials(tmp_path_factory):
    folder = tmp_path_factory.mktemp("credentials")
    (folder / constants.TOKEN_FILE).write_text("token")
    command = (
        f"openssl req -x509 -newkey ed25519 -nodes -keyout key -out {constants.CA_FILE}"
        " -subj /CN=operator -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


class FakePeers:
    def __init__(self):
        self.latest = LatestReport()
        self.links, self.reports = [], []
        self.silent = {DEAD}
        self.connects = Counter()
        self.open_connects = 0

    async def serve(self, request):
        link, reports = web.WebSocketResponse(), []
        await link.prepare(request)
        self.links.append(link)
        self.reports = reports
        async for message in link:
            reports.append(decode(message.data, PodReport))
        return link

    async def connect(self, address):
        self.connects[address] += 1
        if address not in self.silent:
            raise ConnectionRefusedError(111, "refused")
        self.open_connects += 1
        try:
            await asyncio.Future()
        finally:
            self.open_connects -= 1

    async def send_desired(self, *probe):
        await self.links[-1].send_bytes(encode(DesiredPodState("job", 0, 3, probe=probe)))

    async def hear(self, condition):
        await until(lambda: self.reports and condition(self.reports[-1]))
        return self.reports[-1]


@contextlib.asynccontextmanager
async def serving(credentials, handler):
    app = web.Application()
    app.router.add_get(constants.LINK_PATH, handler)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(credentials / constants.CA_FILE, credentials / "key")
    server = Server(app)
    await server.start_server(ssl=tls)
    try:
        yield server.port
    finally:
        await server.close()


@contextlib.asynccontextmanager
async def sidecar(credentials):
    world = FakePeers()
    async with serving(credentials, world.serve) as port, relaying(credentials, world, port):
        yield world


@contextlib.asynccontextmanager
async def relaying(credentials, world, port):
    prober = PeerProber(world.latest.set_unreachable, world.connect, round_seconds=0.02)
    relay = Relay(f"https://127.0.0.1:{port}", credentials, world.latest, prober)
    with tempfile.TemporaryDirectory(prefix="rtj-") as volume:
        path = Path(volume, constants.SIDECAR_SOCKET)
        running = asyncio.create_task(relay.run(path))
        await until(lambda: world.links)
        world.from_sidecar, world.supervisor = await asyncio.open_unix_connection(path)
        world.supervisor.write(encode(PodReport(store_port=1)))
        await world.hear(lambda report: report.store_port == 1)
        try:
            yield
        finally:
            world.supervisor.close()
            running.cancel()


@in_a_loop
async def test_a_peer_is_unreachable_until_it_answers_or_is_no_longer_to_be_probed(credentials):
    async with sidecar(credentials) as world:
        await world.send_desired(ALIVE, DEAD, "localhost")
        assert (await world.hear(lambda report: report.unreachable)).unreachable == (DEAD,)
        assert world.connects.keys() == {ALIVE, DEAD}
        assert world.connects[DEAD] >= SILENT_ROUNDS

        world.silent.clear()
        await world.hear(lambda report: not report.unreachable)

        world.silent.add(DEAD)
        await world.hear(lambda report: report.unreachable)
        await world.send_desired(ALIVE)
        await world.hear(lambda report: not report.unreachable)
        await until(lambda: world.open_connects == 0)


@in_a_loop
async def test_probes_and_their_verdicts_end_with_the_link(credentials):
    async with sidecar(credentials) as world:
        await world.send_desired(DEAD)
        await world.hear(lambda report: report.unreachable)

        await world.links[0].close()

        await until(lambda: len(world.links) == 2 and world.reports)
        assert world.reports == [PodReport(store_port=1)]
        assert world.open_connects == 0


@in_a_loop
async def test_every_report_has_the_sidecars_findings_and_not_the_trainers_claims(credentials):
    notices = (CloudNotice("gcp/preempted", "TRUE"),)
    ours, theirs = Diagnostic("Ours", "of the sidecar"), Diagnostic("Theirs", "of the supervisor")
    async with sidecar(credentials) as world:
        world.latest.set_cloud(notices, (ours,))
        world.supervisor.write(b"not a report\n")
        world.supervisor.write(encode(PodReport(store_port=2, gone=True, unreachable=(ALIVE,), warnings=(theirs,))))
        report = await world.hear(lambda report: report.store_port == 2)
        assert report == PodReport(store_port=2, cloud_notices=notices, warnings=(theirs, ours))

        world.supervisor.close()
        assert (await world.hear(lambda report: report.gone)).cloud_notices == notices


@in_a_loop
async def test_the_desired_state_reaches_the_supervisor_unchanged(credentials):
    async with sidecar(credentials) as world:
        for line in (b'{"version":99}\n', encode(DesiredPodState("job", 0, 1)).replace(b"{", b'{"newer":1,', 1)):
            await world.links[-1].send_bytes(line)
            assert await world.from_sidecar.readline() == line


@pytest.mark.parametrize(("family", "address"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")])
@in_a_loop
async def test_a_real_connect_is_refused_or_accepted(family, address):
    with contextlib.ExitStack() as stack:
        try:
            peer = stack.enter_context(socket.socket(family))
            peer.bind((address, 0))
        except OSError:
            pytest.skip(f"this machine has no {address}")
        with pytest.raises(ConnectionRefusedError):
            await connect_to(address, peer.getsockname()[1])
        peer.listen()
        await connect_to(address, peer.getsockname()[1])


@in_a_loop
async def test_connections_that_a_standby_refuses_are_all_freed(credentials, monkeypatch):
    contexts, create = [], ssl.create_default_context

    async def refuse(request):
        return web.Response(status=503)

    def create_and_record(**options):
        contexts.append(weakref.ref(context := create(**options)))
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_and_record)
    monkeypatch.setattr("trainer_sidecar.sidecar.relay._LONGEST_RETRY_SECONDS", 0)
    async with serving(credentials, refuse) as port:
        relay = Relay(f"https://127.0.0.1:{port}", credentials, LatestReport(), PeerProber(print))
        gc.disable()  # an idle sidecar hardly ever collects either
        connecting = asyncio.create_task(relay._stay_connected())
        try:
            await until(lambda: len(contexts) >= 8)
            assert sum(context() is not None for context in contexts) <= 3
        finally:
            gc.enable()
            connecting.cancel()
