"""What the bodies of the providers' replies say. Pure. Garbage raises, so that it can't pass for "no notice"."""

from __future__ import annotations

import json
import re
from typing import Any

from trainer_sidecar.protocol.health import CloudNotice

Notices = tuple[CloudNotice, ...]

_MAX_EVENT_TYPES = 8


class BadReply(Exception):
    pass


def word(value: object, pattern: str = r"[\w:.+-]{1,64}") -> str:
    if isinstance(value, str) and re.fullmatch(pattern, value.strip(), re.ASCII):
        return value.strip()
    raise BadReply("the reply is not in the documented format")


def aws_notice(key: str, field: str, body: str) -> Notices:
    return (CloudNotice(key, word(_field(_parse(body), field, str))),)


def gcp_preempted(body: str) -> Notices:
    return (CloudNotice("gcp/preempted", "TRUE"),) if word(body, "TRUE|FALSE") == "TRUE" else ()


def gcp_maintenance(body: str) -> Notices:
    event = word(body, "[A-Z_]{1,64}")
    return () if event == "NONE" else (CloudNotice("gcp/maintenance-event", event),)


def azure_events(body: str, machine: str) -> Notices:
    """A machine also hears of the events of all others in its availability set or placement group."""
    types = {
        word(_field(event, "EventType", str))
        for event in _field(_parse(body), "Events", list)
        if machine.lower() in (str(name).lower() for name in _field(event, "Resources", list))
    }
    return tuple(CloudNotice("azure/scheduled-event", name) for name in sorted(types)[:_MAX_EVENT_TYPES])


def _parse(body: str) -> object:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise BadReply("the reply is not JSON") from None


def _field(document: object, name: str, kind: type) -> Any:
    if isinstance(document, dict) and isinstance(document.get(name), kind):
        return document[name]
    raise BadReply(f"the reply has no {name}")
