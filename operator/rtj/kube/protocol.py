"""The conventions of the Kubernetes API that every client shares: paths, paged lists and watches. It does no I/O."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from rtj.api import names

JOBS = f"/apis/{names.API_VERSION}/{names.PLURAL}"
PODS = "/api/v1/pods"
NODES = "/api/v1/nodes"
EVENTS = "/api/v1/events"
TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"

_PAGE_SIZE = 250


def within(namespace: str | None, collection: str, *rest: str) -> str:
    """Return the path of a collection such as `PODS`, or of an object in it. None stands for all namespaces."""
    prefix, _, plural = collection.rpartition("/")
    parts = [*(("namespaces", namespace) if namespace else ()), plural, *rest]
    return "/".join([prefix, *(quote(part, safe="") for part in parts)])


def scopes(namespaces: Sequence[str]) -> Sequence[str | None]:
    """Return the namespaces to pass to `within`. An empty list means the whole cluster."""
    return namespaces or [None]


def content_type(method: str) -> str:
    """Return the type of a request's body. A PATCH is a JSON merge patch."""
    return "application/merge-patch+json" if method == "PATCH" else "application/json"


def first_page_query(query: dict[str, str]) -> dict[str, str]:
    return {"limit": str(_PAGE_SIZE), **query}


def next_page_query(query: dict[str, str], page: dict[str, Any]) -> dict[str, str] | None:
    """Return the query for the page after `page`, or None if that was the last."""
    token = page.get("metadata", {}).get("continue")
    return {**query, "continue": token} if token else None


def watch_query(seconds: int, query: dict[str, str]) -> dict[str, str]:
    """Return the query for a watch that the server ends after `seconds`."""
    return {"watch": "1", "timeoutSeconds": str(seconds), **query}


def error_in_watch_event(event: dict[str, Any]) -> tuple[int, dict[str, Any]] | None:
    """Return the code and the Status of an ERROR event, with which the server ends a watch."""
    return (event["object"].get("code", 500), event["object"]) if event["type"] == "ERROR" else None
