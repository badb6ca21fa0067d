"""Each provider's protocol, as sources: one call of a source gives the notices that stand, or raises."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from trainer_sidecar.sidecar.cloud import replies
from trainer_sidecar.sidecar.cloud.endpoint import ANSWER_SECONDS, Endpoint, Reply
from trainer_sidecar.sidecar.cloud.replies import Notices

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
        return () if reply.status == 404 else replies.aws_notice(self._key, self._field, reply.text())

    async def _get(self) -> Reply:
        if self._token is None:
            lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": str(_AWS_TOKEN_SECONDS)}
            reply = await self._endpoint.ask("/latest/api/token", lifetime, method="PUT")
            self._token = replies.word(reply.text(), "[!-~]{1,1024}")
        return await self._endpoint.ask(f"/latest/meta-data/{self._path}", {"X-aws-ec2-metadata-token": self._token})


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
        reply = await self._endpoint.ask(self._path, {"Metadata-Flavor": "Google"}, query, seconds=seconds)
        notices = self._read(reply.text())
        self._etag = reply.etag
        return notices


class _AzureEvents:
    """It only reads: approving an event would cut the notice short for everyone on the machine."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._machine: str | None = None
        self._seconds = _AZURE_FIRST_ANSWER_SECONDS

    async def __call__(self) -> Notices:
        headers = {"Metadata": "true"}
        if self._machine is None:
            query = {"api-version": "2021-02-01", "format": "text"}
            reply = await self._endpoint.ask("/metadata/instance/compute/name", headers, query)
            self._machine = replies.word(reply.text(), r"[\w.-]{1,128}")
        query = {"api-version": "2020-07-01"}
        reply = await self._endpoint.ask("/metadata/scheduledevents", headers, query, seconds=self._seconds)
        notices = replies.azure_events(reply.text(), self._machine)
        self._seconds = ANSWER_SECONDS
        return notices


PROVIDERS: dict[str, Callable[[Endpoint], list[Source]]] = {
    "aws": lambda endpoint: [
        _AwsItem(endpoint, "spot/instance-action", "aws/spot", "action"),
        _AwsItem(endpoint, "events/recommendations/rebalance", "aws/rebalance", "noticeTime"),
    ],
    "gcp": lambda endpoint: [
        _GcpItem(endpoint, "preempted", replies.gcp_preempted),
        _GcpItem(endpoint, "maintenance-event", replies.gcp_maintenance),
    ],
    "azure": lambda endpoint: [_AzureEvents(endpoint)],
}
