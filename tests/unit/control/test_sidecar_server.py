"""The sidecar server, over real WebSockets. Here a pod's token is its uid."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from rtj.api import names
from rtj.cluster.signals import SignalTable
from rtj.control import sidecar_server
from rtj.control.cache import Cache
from rtj.control.sidecar_server import SidecarServer
from rtj.control.straggler_analyzer import StragglerAnalyzer
from rtj.control.work_queue import WorkQueue
from rtj.kube.election import NotLeaderError
from tests.capped import run_capped
from tests.unit.control.bodies import job, metadata
from trainer_sidecar.protocol.pod import DesiredPodState, Diagnostic, PodReport
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, decode, encode

PODS = {"ours": ("gpt", "a"), "theirs": ("bert", "b"), "impostor": ("gpt", "b")}  # with their job and namespace


def pod(uid, job_uid, namespace):
    owner = {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": job_uid, "uid": job_uid, "controller": True}
    labels = {names.JOB_NAME_LABEL: job_uid, names.NODE_RANK_LABEL: "0", names.FIRST_ATTEMPT_LABEL: "1"}
    about = metadata(uid, namespace=namespace) | {"labels": labels, "ownerReferences": [owner]}
    about["creationTimestamp"] = "2026-01-01T00:00:00Z"
    return {"metadata": about, "spec": {"containers": [{"name": "trainer"}]}, "status": {}}


async def review(method, path, body):
    user = {"extra": {"authentication.kubernetes.io/pod-uid": [body["spec"]["token"]]}}
    return {"status": {"authenticated": True, "audiences": body["spec"]["audiences"], "user": user}}


class Operator:
    def __init__(self):
        queue, self.events, self.is_leading = WorkQueue(), [], True
        self.cache = Cache(SignalTable(), queue.add)
        self.cache.jobs.put(job("gpt", "a"))
        self.cache.jobs.put(job("bert", "b"))
        for uid, (job_uid, namespace) in PODS.items():
            self.cache.pods.put(pod(uid, job_uid, namespace))
        api, acceptor = SimpleNamespace(request=review), SimpleNamespace(open_since=0.0)
        events = SimpleNamespace(emit=lambda job, event: self.events.append((job.name, event.reason)))
        self.sidecars = SidecarServer(
            api, acceptor, self.cache, events, StragglerAnalyzer(queue.add), queue, self._require_lead
        )

    def _require_lead(self):
        if not self.is_leading:
            raise NotLeaderError

    def reports(self):
        return set(self.sidecars.links_of(map(self.cache.pod, PODS)))


@asynccontextmanager
async def serving(is_open=True):
    """Yield the operator, and a function that connects to it."""
    operator, app = Operator(), web.Application()
    app.router.add_get("/link", operator.sidecars.serve)
    if is_open:
        operator.sidecars.open()
    async with TestClient(TestServer(app)) as client:
        yield (
            operator,
            lambda uid: client.ws_connect("/link", headers={"Authorization": f"Bearer {uid}"}, autoping=False),
        )


async def send_report(link, report):
    """Return when the server has handled the report."""
    await link.send_bytes(encode(report))
    await link.ping()
    assert (await link.receive()).type is aiohttp.WSMsgType.PONG


async def refusal_of(dialling):
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await dialling
    return refusal.value.status


def test_a_pod_reports_only_for_itself_and_gets_only_its_own_desired_state():
    async def scenario():
        async with serving() as (operator, connect):
            ours, theirs = await connect("ours"), await connect("theirs")
            await send_report(theirs, PodReport(warnings=(Diagnostic("Theirs", ""),)))
            assert (operator.reports(), operator.events) == ({"theirs"}, [("bert", "Theirs")])

            operator.sidecars.send({"ours": DesiredPodState("gpt", 0, 1)})
            operator.sidecars.send({"theirs": DesiredPodState("bert", 0, 1)})
            assert [decode(await link.receive_bytes(), DesiredPodState).run_id for link in (ours, theirs)] == [
                "gpt",
                "bert",
            ]

            assert [await refusal_of(connect(uid)) for uid in ("impostor", "unknown")] == [403, 403]

    asyncio.run(scenario())


def test_a_pod_whose_job_is_gone_may_connect_while_it_is_being_deleted():
    async def scenario():
        async with serving() as (operator, connect):
            for uid, job_uid in ("left", "gone"), ("going", "gone"), ("impostor", "gpt"):
                body = pod(uid, job_uid, "b")
                if uid != "left":
                    body["metadata"] |= {"deletionTimestamp": "2026-01-01T00:02:00Z", "resourceVersion": "9"}
                operator.cache.pods.put(body)

            link = await connect("going")
            await send_report(link, PodReport())
            operator.sidecars.send({"going": DesiredPodState("gone", 0, 1, leave=True)})

            assert decode(await link.receive_bytes(), DesiredPodState).leave
            assert [await refusal_of(connect(uid)) for uid in ("left", "impostor")] == [403, 403]

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("timeout", "every", "ticks"), [(0, 1, 6), (60, 1, 6), (2, 1, 4), (1, 1, 2), (0.1, 1, 2), (2, 5, 12)]
)
def test_a_pod_is_pinged_and_then_silent_by_the_time_that_its_jobs_timeout_runs_out(timeout, every, ticks):
    async def scenario():
        async with serving() as (operator, connect):
            link = await connect("ours")
            await send_report(link, PodReport())
            operator.sidecars.send({"ours": DesiredPodState("gpt", 0, 1, hang_seconds=timeout, report_every=every)})
            await link.receive_bytes()
            await send_report(link, PodReport())

            def is_silent_after_a_tick():
                operator.sidecars.tick()
                return operator.sidecars.links_of([operator.cache.pod("ours")])["ours"].lost_at is not None

            assert [is_silent_after_a_tick() for _ in range(ticks - 1)] == [False] * (ticks - 1)
            assert (await link.receive()).type is aiohttp.WSMsgType.PING
            assert is_silent_after_a_tick()

    asyncio.run(scenario())


def test_a_standby_takes_no_connection_and_a_deposed_leader_sends_no_desired_state():
    async def scenario():
        async with serving(is_open=False) as (operator, connect):
            assert await refusal_of(connect("ours")) == 503
            operator.sidecars.open()
            link, operator.is_leading = await connect("ours"), False
            with pytest.raises(NotLeaderError):
                operator.sidecars.send({"ours": DesiredPodState("gpt", 0, 1)})
            await send_report(link, PodReport())  # a desired state would have come before the answer

    asyncio.run(scenario())


def test_a_report_makes_at_most_32_events():
    async def scenario():
        async with serving() as (operator, connect):
            await send_report(
                await connect("ours"), PodReport(warnings=tuple(Diagnostic(f"R{n}", "") for n in range(500)))
            )
            return operator.events

    assert len(asyncio.run(scenario())) == 32


async def flood(message):
    """Print how a pod that sends this without end is cut off, while another is still reports."""
    async with serving() as (operator, connect):
        link = await connect("ours")
        closing = asyncio.create_task(link.receive())
        while not closing.done():
            await link.send_bytes(message)
            await asyncio.sleep(0)
        await send_report(await connect("theirs"), PodReport())
        print(closing.result().data, closing.result().extra, "theirs" in operator.reports())


@pytest.mark.parametrize(
    ("message", "answer"),
    [
        ("encode(PodReport())", "1002 a pod may send 50 messages a second True"),
        (f"bytes({MAX_MESSAGE_BYTES + 1})", "1009  True"),
        ("b'[' * 100_000", "1002 not JSON that can be read: it is nested too deeply True"),
    ],
    ids=["rate", "size", "depth"],
)
def test_a_pod_past_a_limit_is_cut_off(message, answer):
    setup = "from tests.unit.control.test_sidecar_server import *"

    assert run_capped(f"asyncio.run(flood({message}))", setup=setup, megabytes=64).strip() == answer


def test_the_token_bucket_suffices_for_real_use_and_refills_after_a_flood():
    allowed = sidecar_server.TokenBucket(0.0)

    assert all(allowed.spend(MAX_MESSAGE_BYTES, second) for second in range(1000))
    assert not all(allowed.spend(1, 1000) for _ in range(sidecar_server.BURST + 1))
    assert allowed.spend(1, 1000.1)
