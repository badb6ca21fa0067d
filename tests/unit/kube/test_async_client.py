"""The client and the informers, over HTTP, against an API server that misbehaves."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from rtj.control.server import Probes, authenticate
from rtj.control.work_queue import WorkQueue
from rtj.kube import async_client, informer, protocol
from rtj.kube.election import NotLeaderError
from rtj.kube.errors import ApiError
from rtj.kube.informer import Informer, Store
from tests.unit.control.api_server import answering, in_turn, refusal

BUSY = {"Retry-After": "7"}


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that were asked for. None is taken."""
    asked, sleep = [], asyncio.sleep

    async def note(seconds):
        asked.extend([seconds] if seconds >= 1 else [])
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    return asked


def pod(uid, version, namespace="a", **more):
    return {"metadata": {"name": uid, "uid": uid, "namespace": namespace, "resourceVersion": str(version), **more}}


def page(version, uids, more=""):
    return {"metadata": {"resourceVersion": str(version), "continue": more}, "items": [pod(u, version) for u in uids]}


def watch(*events, stalls=False):
    async def stream(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for kind, body in events:
            await response.write(json.dumps({"type": kind, "object": body}).encode() + b"\n")
        if stalls:
            await asyncio.Event().wait()
        return response

    return stream


def new_store():
    return Store(lambda body: True, lambda before, after: None)


def ask(handler, request):
    async def scenario():
        async with answering(handler) as api:
            return await request(api)

    return asyncio.run(scenario())


def known_after(*answers):
    """Watch /pods until the answers run out. Return the uids in the store, and each request's query."""
    store, is_over = new_store(), asyncio.Event()

    async def last(request):
        is_over.set()
        await asyncio.Event().wait()

    async def run_informer(api):
        watching = asyncio.create_task(Informer(api, "/pods", store).watch_forever())
        await is_over.wait()
        watching.cancel()

    handler, requests = in_turn(*answers, last)
    ask(handler, run_informer)
    return "".join(sorted(store.uids())), [dict(request.query) for request in requests]


def test_a_busy_server_is_asked_again_when_it_says(pauses):
    handler, _ = in_turn(refusal(429, **BUSY), refusal(429, **{"Retry-After": "9999"}), {"done": True})

    assert ask(handler, lambda api: api.request("POST", "/pods", {})) == {"done": True}
    assert pauses == [7, 60]


@pytest.mark.parametrize(
    ("path", "code", "tries"), [("/pods", 429, 5), ("/pods/p/eviction", 429, 1), ("/pods", 409, 1), ("/pods", 500, 1)]
)
def test_other_refusals_and_a_lasting_one_are_the_callers_to_deal_with(pauses, path, code, tries):
    handler, requests = in_turn(*(refusal(code, **BUSY) for _ in range(9)))

    with pytest.raises(ApiError, match=f"refused with {code}"):
        ask(handler, lambda api: api.request("POST", path, {}))
    assert len(requests) == tries


def test_a_leader_that_is_deposed_while_it_waits_does_not_write_again(pauses):
    handler, requests = in_turn(refusal(429, **BUSY), {"read": True})

    def require_lead():
        if pauses:
            raise NotLeaderError

    async def write_and_read(api):
        guarded = api.guarded_by(require_lead)
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            with pytest.raises(NotLeaderError):
                await guarded.request(method, "/pods", {})
        with pytest.raises(NotLeaderError):
            await guarded.apply("/pods/p", {})
        return await guarded.request("GET", "/pods")

    assert ask(handler, write_and_read) == {"read": True}
    assert [request.method for request in requests] == ["POST", "GET"]


def test_a_list_whose_next_page_has_expired_starts_over(pauses):
    known, queries = known_after(page(5, "ab", more="x"), refusal(410), page(9, "b", more="y"), page(9, "c"))

    assert known == "bc"
    assert [each.get("continue") for each in queries[:4]] == [None, "x", None, "y"]
    assert queries[4]["resourceVersion"] == "9"


def test_a_stalled_watch_is_given_up_and_goes_on_where_it_was(pauses, monkeypatch):
    monkeypatch.setattr(async_client, "STALL_SECONDS", 1)

    known, queries = known_after(
        page(5, "a"), watch(("ADDED", pod("b", 6)), stalls=True), watch(("ADDED", pod("c", 7)))
    )

    assert known == "abc"
    assert [each["resourceVersion"] for each in queries[1:]] == ["5", "6", "7"]


def test_a_watch_outlasts_a_restart_a_proxys_page_and_a_busy_server(pauses):
    async def dies(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'{"type": "ADD')
        request.transport.abort()
        return response

    forgotten = watch(("ERROR", {"code": 410}))
    failures = dies, web.Response(status=502, text="<html>"), refusal(429, **BUSY), forgotten

    assert known_after(page(5, "ab"), *failures, page(20, "bc"))[0] == "bc"
    assert pauses == [1, 1, 7, 1]


def test_the_largest_object_fits_a_watch(pauses):
    large = pod("b", 6, annotations={"text": "\x01" * 500_000})  # 3 MB as JSON

    assert known_after(page(5, "a"), watch(("ADDED", large), ("ADDED", pod("c", 7))))[0] == "abc"
    assert pauses == []


def test_one_namespaces_list_drops_nothing_of_another():
    store, (handler, requests) = new_store(), in_turn(page(9, "c"))
    store.put(pod("a", 1))
    store.put(pod("b", 2, namespace="other"))

    ask(handler, lambda api: Informer(api, protocol.PODS, store, namespace="a").list())

    assert (store.uids(), requests[0].path) == (["b", "c"], "/api/v1/namespaces/a/pods")


def test_the_liveness_probe_fails_when_the_cache_cannot_heal():
    now, (handler, _) = [0.0], in_turn(page(9, "a"), page(9, "a"), page(3, "a"))

    async def scenario(api):
        pods = Informer(api, "/pods", new_store(), clock=lambda: now[0])
        probes, answers = Probes(pods.fatal_problem), []
        for seconds, lists in ((0, True), (informer._STALE_SECONDS, False), (1, False), (0, True), (0, True)):
            now[0] += seconds
            if lists:
                await pods.list()
            answers.append((await probes.liveness(None)).text)
        return answers

    assert ask(handler, scenario) == [
        "ok",
        "ok",
        "/pods has had no update for 181 s",
        "ok",
        "/pods has gone back in time, as after a restore of etcd",
    ]


def test_while_the_api_server_is_down_a_sidecar_gets_503_and_a_reconcile_logs_no_traceback(caplog):
    async def hang_up(request):
        request.transport.abort()
        return web.Response()

    async def scenario():
        async with answering(hang_up) as api:
            with pytest.raises(web.HTTPServiceUnavailable):
                await authenticate(api, SimpleNamespace(headers={"Authorization": "Bearer token"}))
            queue, retried, reconciles = WorkQueue(), asyncio.Event(), []

            async def reconcile(key):
                reconciles.append(key)
                if len(reconciles) == 1:
                    await api.request("GET", protocol.PODS)
                retried.set()

            queue.start(reconcile)
            queue.add("gpt")
            await retried.wait()

    asyncio.run(scenario())

    [record] = [each for each in caplog.records if each.name == "rtj.control.work_queue"]
    assert (record.levelname, record.exc_info) == ("WARNING", None)
