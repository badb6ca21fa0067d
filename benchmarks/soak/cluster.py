"""Reads from the API server, with retries, since the soak also kills that server."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from rtj.api import names
from rtj.sandbox import SandboxError
from rtj.sandbox.api import Api
from rtj.sandbox.chart import NAMESPACE

PODS = "/api/v1/namespaces/default/pods"
EVENTS = "/api/v1/namespaces/default/events"
JOBS = f"/apis/{names.API_VERSION}/namespaces/default/{names.PLURAL}"
HISTORIES = f"/apis/{names.API_VERSION}/namespaces/default/traininghistories"
OPERATOR_PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
_PATIENCE_SECONDS = 240

T = TypeVar("T")


def retry(request: Callable[[], T]) -> T:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return request()
        except SandboxError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def items(api: Api, path: str) -> list[Any]:
    # A server that is just starting does not know the custom kinds yet.
    if (found := api.get(path)) is None:
        raise SandboxError(f"The API server does not serve {path}.")
    return list(found["items"])


def pods_of(api: Api, job: str) -> list[Any]:
    return items(api, f"{PODS}?labelSelector={names.JOB_NAME_LABEL}={job}")
