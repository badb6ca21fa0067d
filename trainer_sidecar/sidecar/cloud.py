"""Polls the cloud's metadata service for preemption and maintenance notices.

The service's address comes only from the environment: there is no default, and no request goes anywhere else. Each
provider has one or more *sources* in `PROVIDERS`. Calling a source returns the notices that currently stand, or raises.
A reply that makes no sense raises too, so that it can't pass for "no notice". While a source fails, its last answer is
kept.

To add a provider, write its sources and list them in `PROVIDERS`. The operator's table of node signals must then say
what their notices mean.
"""

from __future__ import annotations

import asyncio
import json
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import CloudNotice, Diagnostic

Notices = tuple[CloudNotice, ...]

_MAX_EVENT_TYPES = 8


class BadReply(Exception):
    pass


def checked_word(value: object, pattern: str = r"[\w:.+-]{1,64}") -> str:
    if isinstance(value, str) and re.fullmatch(pattern, value.strip(), re.ASCII):
        return value.strip()
    raise BadReply("the reply is not in the documented format")


def aws_notice(key: str, field: str, body: str) -> Notices:
    return (CloudNotice(key, checked_word(_field(_parse_json(body), field, str))),)


def gcp_preempted(body: str) -> Notices:
    return (CloudNotice("gcp/preempted", "TRUE"),) if checked_word(body, "TRUE|FALSE") == "TRUE" else ()


def gcp_maintenance(body: str) -> Notices:
    event = checked_word(body, "[A-Z_]{1,64}")
    return () if event == "NONE" else (CloudNotice("gcp/maintenance-event", event),)


def azure_events(body: str, machine: str) -> Notices:
    """Return the events for `machine`. The reply also has those of its availability set or placement group."""
    types = {
        checked_word(_field(event, "EventType", str))
        for event in _field(_parse_json(body), "Events", list)
        if machine.lower() in (str(name).lower() for name in _field(event, "Resources", list))
    }
    return tuple(CloudNotice("azure/scheduled-event", name) for name in sorted(types)[:_MAX_EVENT_TYPES])


def _parse_json(body: str) -> object:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise BadReply("the reply is not JSON") from None


def _field(document: object, name: str, kind: type) -> Any:
    if isinstance(document, dict) and isinstance(document.get(name), kind):
        return document[name]
    raise BadReply(f"the reply has no {name}")


ANSWER_SECONDS = 5.0
_MAX_BODY_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Reply:
    status: int
    body: str
    etag: str | None

    def text(self) -> str:
        if self.status != 200:
            raise BadReply(f"HTTP status {self.status}")
        return self.body


class Endpoint:
    """Makes requests to the configured address and nowhere else, with limits on their time and size."""

    def __init__(self, base_url: str) -> None:
        self._base_url = base_url.rstrip("/")
        self._session = aiohttp.ClientSession(
            trust_env=False, auto_decompress=False, headers={"Accept-Encoding": "identity"}
        )

    async def request(
        self,
        path: str,
        headers: Mapping[str, str],
        query: Mapping[str, str] | None = None,
        *,
        method: str = "GET",
        seconds: float = ANSWER_SECONDS,
    ) -> Reply:
        timeout = aiohttp.ClientTimeout(total=seconds, connect=ANSWER_SECONDS)
        async with self._session.request(
            method, self._base_url + path, headers=headers, params=query, timeout=timeout, allow_redirects=False
        ) as response:
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    raise BadReply(f"the reply is too long: the limit is {_MAX_BODY_BYTES} bytes")
            return Reply(response.status, body.decode(errors="replace"), response.headers.get("ETag"))

    async def close(self) -> None:
        await self._session.close()


Source = Callable[[], Awaitable[Notices]]

_AWS_TOKEN_SECONDS = 21600
_GCP_WAIT_SECONDS = 30
_AZURE_FIRST_ANSWER_SECONDS = 150.0  # the first call switches the service on, which takes up to two minutes


class _AwsItem:
    def __init__(self, endpoint: Endpoint, path: str, key: str, field: str) -> None:
        self._endpoint = endpoint
        self._path, self._key, self._field = path, key, field
        self._token: str | None = None

    async def __call__(self) -> Notices:
        reply = await self._get()
        if reply.status == 401:
            self._token = None
            reply = await self._get()
        return () if reply.status == 404 else aws_notice(self._key, self._field, reply.text())

    async def _get(self) -> Reply:
        if self._token is None:
            lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": str(_AWS_TOKEN_SECONDS)}
            reply = await self._endpoint.request("/latest/api/token", lifetime, method="PUT")
            self._token = checked_word(reply.text(), "[!-~]{1,1024}")
        return await self._endpoint.request(
            f"/latest/meta-data/{self._path}", {"X-aws-ec2-metadata-token": self._token}
        )


class _GcpItem:
    def __init__(self, endpoint: Endpoint, name: str, read: Callable[[str], Notices]) -> None:
        self._endpoint = endpoint
        self._path = f"/computeMetadata/v1/instance/{name}"
        self._read = read
        self._etag: str | None = None

    async def __call__(self) -> Notices:
        # After an error, such as the 503 of a server under maintenance, the next call asks afresh and does not wait.
        etag, self._etag = self._etag, None
        query, seconds = {}, ANSWER_SECONDS
        if etag:
            query = {"wait_for_change": "true", "last_etag": etag, "timeout_sec": str(_GCP_WAIT_SECONDS)}
            seconds += _GCP_WAIT_SECONDS
        reply = await self._endpoint.request(self._path, {"Metadata-Flavor": "Google"}, query, seconds=seconds)
        notices = self._read(reply.text())
        self._etag = reply.etag
        return notices


class _AzureEvents:
    """Only reads events: approving an event would cut the notice short for everyone on the machine."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._machine: str | None = None
        self._seconds = _AZURE_FIRST_ANSWER_SECONDS

    async def __call__(self) -> Notices:
        headers = {"Metadata": "true"}
        if self._machine is None:
            query = {"api-version": "2021-02-01", "format": "text"}
            reply = await self._endpoint.request("/metadata/instance/compute/name", headers, query)
            self._machine = checked_word(reply.text(), r"[\w.-]{1,128}")
        query = {"api-version": "2020-07-01"}
        reply = await self._endpoint.request("/metadata/scheduledevents", headers, query, seconds=self._seconds)
        notices = azure_events(reply.text(), self._machine)
        self._seconds = ANSWER_SECONDS
        return notices


PROVIDERS: dict[str, Callable[[Endpoint], list[Source]]] = {
    "aws": lambda endpoint: [
        _AwsItem(endpoint, "spot/instance-action", "aws/spot", "action"),
        _AwsItem(endpoint, "events/recommendations/rebalance", "aws/rebalance", "noticeTime"),
    ],
    "gcp": lambda endpoint: [
        _GcpItem(endpoint, "preempted", gcp_preempted),
        _GcpItem(endpoint, "maintenance-event", gcp_maintenance),
    ],
    "azure": lambda endpoint: [_AzureEvents(endpoint)],
}


log = logging.getLogger(__name__)

OnChange = Callable[[Notices, tuple[Diagnostic, ...]], None]

_POLL_SECONDS = 2.0
_FAILURES_OF_AN_OUTAGE = 3  # the providers document brief errors as normal
_HOP_LIMIT = " A pod can reach it only if the instance's hop limit (HttpPutResponseHopLimit) is 2 or more."


async def watch_cloud(env: Mapping[str, str], on_change: OnChange, poll_seconds: float = _POLL_SECONDS) -> None:
    """Poll for ever, and call `on_change` with the notices and warnings. Return at once if no cloud is configured."""
    provider, url = env.get(constants.CLOUD_PROVIDER_ENV, ""), env.get(constants.CLOUD_ENDPOINT_ENV, "")
    if not provider and not url:
        return
    if provider not in PROVIDERS:
        names = ", ".join(PROVIDERS)
        log.error("Cloud notices are off: %s is %r, and not one of %s", constants.CLOUD_PROVIDER_ENV, provider, names)
    elif not re.fullmatch(r"https?://[^/\s?#]+[^\s?#]*", url):
        log.error("Cloud notices are off: %s is %r, and not a base URL", constants.CLOUD_ENDPOINT_ENV, url)
    else:
        endpoint = Endpoint(url)
        try:
            await _NoticePoller(provider, PROVIDERS[provider](endpoint), on_change).run(poll_seconds)
        finally:
            await endpoint.close()


class _NoticePoller:
    def __init__(self, provider: str, sources: list[Source], on_change: OnChange) -> None:
        self._provider = provider
        self._on_change = on_change
        self._answers: dict[Source, Notices] = dict.fromkeys(sources, ())
        self._failures = dict.fromkeys(sources, 0)
        self._in_outage = False
        self._warnings: tuple[Diagnostic, ...] = ()

    async def run(self, poll_seconds: float) -> None:
        await asyncio.gather(*(self._poll(source, poll_seconds) for source in self._answers))

    async def _poll(self, source: Source, poll_seconds: float) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            due = clock() + poll_seconds  # so that a long poll is followed by the next at once
            try:
                notices = await source()
            except Exception as error:  # whatever the reply, the sidecar must go on relaying
                self._on_failure(source, str(error)[:200] or type(error).__name__)
            else:
                self._on_answer(source, notices)
            await asyncio.sleep(due - clock())

    def _on_answer(self, source: Source, notices: Notices) -> None:
        self._failures[source] = 0
        if self._in_outage and not any(self._failures.values()):
            self._in_outage = False
            log.info("The metadata service answers again")
        if notices != self._answers[source]:
            self._answers[source] = notices
            log.info("Cloud notices: %s", ", ".join(f"{n.key}={n.value}" for n in self._notices()) or "none")
            self._on_change(self._notices(), self._warnings)

    def _on_failure(self, source: Source, problem: str) -> None:
        self._failures[source] += 1
        if self._in_outage or self._failures[source] < _FAILURES_OF_AN_OUTAGE:
            return
        self._in_outage = True
        message = f"The {self._provider} metadata service can't be read, so its notices may be missed: {problem}."
        message += _HOP_LIMIT if self._provider == "aws" else ""
        log.warning("%s", message)
        if not self._warnings:
            self._warnings = (Diagnostic("CloudNoticesUnavailable", message),)
            self._on_change(self._notices(), self._warnings)

    def _notices(self) -> Notices:
        return tuple(notice for notices in self._answers.values() for notice in notices)
