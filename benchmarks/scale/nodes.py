"""What kubelets and the scheduler would tell the API server, for nodes that don't exist."""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp

from rtj.api import names
from rtj.api.model import Json, format_time
from trainer_sidecar.protocol import constants

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_API = "https://kubernetes.default.svc/api/v1"
_PODS = "/namespaces/default/pods"


class Nodes:
    def __init__(self, session: aiohttp.ClientSession, gpus: int) -> None:
        self._session, self._gpus = session, gpus
        self._tls = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
        self._headers = {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}"}
        self._at_once = asyncio.Semaphore(32)

    async def add(self, number: int) -> None:
        name, room = (
            f"simulated-{number}",
            {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": self._gpus},
        )
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        async with self._at_once:
            await self._ask("POST", "/nodes", {"metadata": metadata, "status": status})
            await self._ask("PATCH", f"/nodes/{name}", {"spec": {"taints": None}})  # a new node is tainted not-ready

    async def new_pods(self) -> AsyncIterator[Json]:
        seen = set()
        while True:
            query = {"watch": "true", "labelSelector": names.JOB_NAME_LABEL, "fieldSelector": "spec.nodeName="}
            async with self._session.get(_API + _PODS, params=query, headers=self._headers, ssl=self._tls) as watch:
                async for line in watch.content:
                    event = json.loads(line)
                    if event["type"] == "ADDED" and (uid := event["object"]["metadata"]["uid"]) not in seen:
                        seen.add(uid)
                        yield event["object"]

    async def start(self, name: str, uid: str, number: int) -> str:
        """Put the pod on a node, show it running, and return its sidecar's token. Nothing connects to its address."""
        running = {"running": {"startedAt": format_time(time.time())}}
        trainer = {"name": "trainer", "state": running, "ready": True, "restartCount": 0, "image": "", "imageID": ""}
        address = f"10.88.{128 + number // 250}.{1 + number % 250}"
        status = {"phase": "Running", "podIP": address, "containerStatuses": [trainer]}
        binding = {"metadata": {"name": name}, "target": {"name": f"simulated-{number}"}}
        bound = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}
        request = {"spec": {"audiences": [constants.TOKEN_AUDIENCE], "boundObjectRef": bound}}
        async with self._at_once:
            await self._ask("POST", f"{_PODS}/{name}/binding", binding)
            await self._ask("PATCH", f"{_PODS}/{name}/status", {"status": status})
            answer = await self._ask("POST", "/namespaces/default/serviceaccounts/default/token", request)
        return str(answer["status"]["token"])

    async def _ask(self, method: str, path: str, body: Json) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = self._headers | {"Content-Type": kind}
        async with self._session.request(method, _API + path, json=body, headers=headers, ssl=self._tls) as answer:
            if not answer.ok:
                raise RuntimeError(f"{method} {path}: {await answer.text()}")
            return await answer.json()
