"""The three providers' protocols, against mocks on loopback."""

import asyncio
import contextlib
import json
import logging

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.integration.sidecar.eventually import in_a_loop, until
from trainer_sidecar.protocol import constants
from trainer_sidecar.sidecar.cloud import watch_cloud

SPOT = "/latest/meta-data/spot/instance-action"
REBALANCE = "/latest/meta-data/events/recommendations/rebalance"
PREEMPTED = "/computeMetadata/v1/instance/preempted"
MAINTENANCE = "/computeMetadata/v1/instance/maintenance-event"
EVENTS = "/metadata/scheduledevents"
TERMINATE = '{"action": "terminate", "time": "2026-01-01T08:22:00Z"}'


class Cloud:
    def __init__(self, provider, items):
        self.provider, self.items = provider, items
        self.token = "first=="
        self.trouble = None
        self.requests = []
        self.notices, self.warnings = [], ()

    async def serve(self, request):
        self.requests.append(request)
        reply = self.trouble() if self.trouble else await getattr(self, self.provider)(request)
        return web.Response(status=reply) if isinstance(reply, int) else reply

    async def aws(self, request):
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            return web.Response(text=self.token) if "X-aws-ec2-metadata-token-ttl-seconds" in request.headers else 400
        return self._item(request) if request.headers.get("X-aws-ec2-metadata-token") == self.token else 401

    async def gcp(self, request):
        if request.headers.get("Metadata-Flavor") != "Google":
            return 403
        if request.query.get("wait_for_change") == "true":
            await until(lambda: self.trouble or f"of-{self.items[request.path]}" != request.query["last_etag"])
        value = self.items[request.path]
        return self.trouble() if self.trouble else web.Response(text=value, headers={"ETag": f"of-{value}"})

    async def azure(self, request):
        if request.headers.get("Metadata") != "true" or "api-version" not in request.query:
            return 400
        return self._item(request)

    def _item(self, request):
        return web.Response(text=self.items[request.path]) if request.path in self.items else 404

    def on_change(self, notices, warnings):
        self.notices, self.warnings = [(notice.key, notice.value) for notice in notices], warnings

    async def shows(self, *notices):
        await until(lambda: self.notices == list(notices))

    async def is_asked(self, times):
        total = len(self.requests) + times
        await until(lambda: len(self.requests) >= total)


@contextlib.asynccontextmanager
async def watched(provider, items):
    cloud = Cloud(provider, items)
    async with RawTestServer(cloud.serve) as server:
        env = {constants.CLOUD_PROVIDER_ENV: provider, constants.CLOUD_ENDPOINT_ENV: f"http://127.0.0.1:{server.port}/"}
        watch = asyncio.create_task(watch_cloud(env, cloud.on_change, poll_seconds=0.005))
        try:
            yield cloud
            assert not watch.done()
        finally:
            watch.cancel()
            await asyncio.wait([watch])


@in_a_loop
async def test_aws_notices_come_and_go_across_the_expiry_of_a_token():
    async with watched("aws", {REBALANCE: '{"noticeTime": "2026-01-01T08:20:00Z"}'}) as cloud:
        rebalance = ("aws/rebalance", "2026-01-01T08:20:00Z")
        await cloud.shows(rebalance)
        cloud.token, cloud.items[SPOT] = "second==", TERMINATE
        await cloud.shows(("aws/spot", "terminate"), rebalance)
        cloud.items.clear()
        await cloud.shows()
        assert cloud.warnings == ()
        assert sum(request.method == "PUT" for request in cloud.requests) <= 4


@in_a_loop
async def test_gcp_is_long_polled_and_a_503_is_retried():
    async with watched("gcp", {PREEMPTED: "FALSE", MAINTENANCE: "NONE"}) as cloud:
        await until(lambda: sum("last_etag" in request.query for request in cloud.requests) == 2)
        cloud.items[MAINTENANCE] = "TERMINATE_ON_HOST_MAINTENANCE"
        await cloud.shows(("gcp/maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE"))
        assert sum(request.path == PREEMPTED for request in cloud.requests) == 2

        def once():
            cloud.trouble = None
            cloud.items.update({PREEMPTED: "TRUE", MAINTENANCE: "NONE"})
            return 503

        cloud.trouble = once
        await cloud.shows(("gcp/preempted", "TRUE"))
        assert cloud.warnings == ()


@in_a_loop
async def test_azure_events_count_only_for_this_machine_and_are_never_approved():
    def events(**resources):
        listed = [{"EventId": kind, "EventType": kind, "Resources": names} for kind, names in resources.items()]
        return json.dumps({"DocumentIncarnation": 1, "Events": listed})

    items = {
        "/metadata/instance/compute/name": "aks-gpu-vmss_1",
        EVENTS: events(Reboot=["aks-gpu-vmss_10"], Preempt=["other", "AKS-gpu-vmss_1"], Freeze=["aks-gpu-vmss_1"]),
    }
    async with watched("azure", items) as cloud:
        await cloud.shows(("azure/scheduled-event", "Freeze"), ("azure/scheduled-event", "Preempt"))
        cloud.items[EVENTS] = events()
        await cloud.shows()
        assert {request.method for request in cloud.requests} == {"GET"}


TROUBLES = {
    "error": lambda: 500,
    "redirect": lambda: web.Response(status=302, headers={"Location": "/elsewhere"}),
    "binary": lambda: web.Response(body=bytes(range(256))),
    "deep": lambda: web.Response(text="[" * 100_000),
    "wrong shape": lambda: web.Response(text='{"action": ["stop"], "noticeTime": 1}'),
    "long value": lambda: web.json_response({"action": "x" * 1000}),
    "huge": lambda: web.Response(text='{"action": "stop"}' + " " * 2_000_000),
}


@pytest.mark.parametrize("trouble", TROUBLES)
@in_a_loop
async def test_an_outage_keeps_the_last_answer_and_is_reported_once(trouble, caplog):
    async with watched("aws", {SPOT: TERMINATE}) as cloud:
        await cloud.shows(("aws/spot", "terminate"))
        cloud.trouble = TROUBLES[trouble]
        await until(lambda: cloud.warnings)
        await cloud.is_asked(8)

        assert cloud.notices == [("aws/spot", "terminate")]
        assert all(request.path != "/elsewhere" for request in cloud.requests)
        cloud.trouble = None
        cloud.items.clear()
        await cloud.shows()

    [warning] = cloud.warnings
    assert warning.reason == "CloudNoticesUnavailable"
    assert "hop limit" in warning.message
    assert caplog.messages.count(warning.message) == 1


@in_a_loop
async def test_a_proxy_in_the_environment_is_not_used(monkeypatch):
    proxy = Cloud("aws", {SPOT: '{"action": "stop"}'})
    async with RawTestServer(proxy.serve) as server:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.port}")
        monkeypatch.setenv("no_proxy", "")
        async with watched("aws", {SPOT: TERMINATE}) as cloud:
            await until(lambda: cloud.notices)
    assert proxy.requests == []


@pytest.mark.parametrize(
    ("provider", "url", "complaint"),
    [
        ("", "", None),
        ("aws", "", constants.CLOUD_ENDPOINT_ENV),
        ("aws", "127.0.0.1:{port}", constants.CLOUD_ENDPOINT_ENV),
        ("", "http://127.0.0.1:{port}", constants.CLOUD_PROVIDER_ENV),
        ("amazon", "http://127.0.0.1:{port}", "not one of aws, gcp, azure"),
    ],
)
@in_a_loop
async def test_nothing_is_asked_without_a_provider_and_an_endpoint(provider, url, complaint, caplog):
    cloud = Cloud("aws", {})
    async with RawTestServer(cloud.serve) as server:
        env = {constants.CLOUD_PROVIDER_ENV: provider, constants.CLOUD_ENDPOINT_ENV: url.format(port=server.port)}
        await watch_cloud(env, cloud.on_change)
    errors = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert [complaint in error for error in errors] == ([True] if complaint else [])
    assert cloud.requests == []
