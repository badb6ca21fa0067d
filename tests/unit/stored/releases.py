"""What each release stored. `record.py` adds a folder."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

from rtj.control.pod_writer import PodGroups
from rtj.control.webhooks import JobValidator
from tests.unit.stored.record import SIDECAR

RELEASES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/running.json"))


def load(release, name):
    return json.loads((Path(__file__).parent / release / f"{name}.json").read_text())


def admitted(job, old=None, defaults=None):
    """The webhook's answer, in a cluster that takes every pod."""

    async def accept(*arguments, **query):
        return {}

    api = SimpleNamespace(request=accept, apply=accept)
    admission = JobValidator(api, PodGroups(api, None), SIDECAR, defaults or {}, namespaces=())
    return asyncio.run(admission.respond({"object": job, "oldObject": old}))
