"""Polls a provider's sources, and keeps their last answers through an outage."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Callable, Mapping

from trainer_sidecar.protocol import places
from trainer_sidecar.protocol.pod import Remark
from trainer_sidecar.sidecar.cloud.endpoint import Endpoint
from trainer_sidecar.sidecar.cloud.providers import PROVIDERS, Source
from trainer_sidecar.sidecar.cloud.replies import Notices

log = logging.getLogger(__name__)

OnChange = Callable[[Notices, tuple[Remark, ...]], None]

_POLL_SECONDS = 2.0
_FAILURES_OF_AN_OUTAGE = 3  # the providers document brief errors as normal
_HOP_LIMIT = " A pod can reach it only if the instance's hop limit (HttpPutResponseHopLimit) is 2 or more."


async def watch_cloud(env: Mapping[str, str], on_change: OnChange, poll_seconds: float = _POLL_SECONDS) -> None:
    """Return at once if no cloud is to be asked, and otherwise never."""
    provider, url = env.get(places.CLOUD_PROVIDER_ENV, ""), env.get(places.CLOUD_ENDPOINT_ENV, "")
    if not provider and not url:
        return
    if provider not in PROVIDERS:
        names = ", ".join(PROVIDERS)
        log.error("Cloud notices are off: %s is %r, and not one of %s", places.CLOUD_PROVIDER_ENV, provider, names)
    elif not re.fullmatch(r"https?://[^/\s?#]+[^\s?#]*", url):
        log.error("Cloud notices are off: %s is %r, and not a base URL", places.CLOUD_ENDPOINT_ENV, url)
    else:
        endpoint = Endpoint(url)
        try:
            await _Watch(provider, PROVIDERS[provider](endpoint), on_change).run(poll_seconds)
        finally:
            await endpoint.close()


class _Watch:
    def __init__(self, provider: str, sources: list[Source], on_change: OnChange) -> None:
        self._provider = provider
        self._on_change = on_change
        self._answers: dict[Source, Notices] = dict.fromkeys(sources, ())
        self._failures = dict.fromkeys(sources, 0)
        self._in_outage = False
        self._warnings: tuple[Remark, ...] = ()

    async def run(self, poll_seconds: float) -> None:
        await asyncio.gather(*(self._poll(source, poll_seconds) for source in self._answers))

    async def _poll(self, source: Source, poll_seconds: float) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            due = clock() + poll_seconds  # so a long poll is followed by the next at once
            try:
                notices = await source()
            except Exception as error:  # no reply may cost the pod its link
                self._failed(source, str(error)[:200] or type(error).__name__)
            else:
                self._answered(source, notices)
            await asyncio.sleep(due - clock())

    def _answered(self, source: Source, notices: Notices) -> None:
        self._failures[source] = 0
        if self._in_outage and not any(self._failures.values()):
            self._in_outage = False
            log.info("The metadata service answers again")
        if notices != self._answers[source]:
            self._answers[source] = notices
            log.info("Cloud notices: %s", ", ".join(f"{n.key}={n.value}" for n in self._notices()) or "none")
            self._on_change(self._notices(), self._warnings)

    def _failed(self, source: Source, problem: str) -> None:
        self._failures[source] += 1
        if self._in_outage or self._failures[source] < _FAILURES_OF_AN_OUTAGE:
            return
        self._in_outage = True
        message = f"The {self._provider} metadata service can't be read, so its notices may be missed: {problem}."
        message += _HOP_LIMIT if self._provider == "aws" else ""
        log.warning("%s", message)
        if not self._warnings:
            self._warnings = (Remark("CloudNoticesUnavailable", message),)
            self._on_change(self._notices(), self._warnings)

    def _notices(self) -> Notices:
        return tuple(notice for notices in self._answers.values() for notice in notices)
