"""The errors of every API client, and the sentences in which the `rtj` command explains them."""

import json
import re
from typing import Any, Self

from rtj.api import names
from rtj.errors import RtjError
from rtj.text import clause

_DENIAL = re.compile(r'User "(?P<user>[^"]*)" cannot (?P<verb>\w+) resource "(?P<resource>[^"]+)"')
_NAMESPACE = re.compile(r"/namespaces/([^/]+)/")


class UnreachableError(RtjError):
    """The API server did not answer, or the connection broke. A retry may succeed."""


class ApiError(RtjError):
    """The API server refused a request. `status` is the Status object that it sent."""

    def __init__(self, code: int, status: dict[str, Any], retry_after: float = 0.0) -> None:
        details = status["details"] if isinstance(status.get("details"), dict) else {}
        self.code, self.retry_after = code, retry_after
        self.message = str(status.get("message", ""))  # the server's own words
        self.causes: list[dict[str, Any]] = details.get("causes", [])
        self.about_object = bool(details.get("name"))  # in a 404: the object is missing, rather than its whole kind
        super().__init__(f"{code}: {self.message}")

    @classmethod
    def from_response(cls, code: int, data: bytes, retry_after: float = 0.0) -> Self:
        """Read a response's body. It need not be a Status, since a proxy may have answered."""
        try:
            status = json.loads(data)
        except (ValueError, RecursionError):
            status = None
        if not isinstance(status, dict):
            status = {"message": data[:200].decode(errors="replace")}
        return cls(code, status, retry_after)

    def reworded(self, text: str) -> Self:
        """Replace what `str()` shows, and return this error. `message` keeps the server's words."""
        self.args = (text,)
        return self


def is_transient(error: RtjError) -> bool:
    """Say whether a long-running command should retry after this error."""
    return isinstance(error, UnreachableError) or (
        isinstance(error, ApiError) and (error.code >= 500 or error.code in (410, 429))
    )


def explain_response(code: int, data: bytes, path: str, server: str) -> ApiError:
    """Return the error for a failed response, as a sentence with the remedy. A proxy's page is not quoted."""
    try:
        status = json.loads(data)
    except (ValueError, RecursionError):
        status = None
    return explain_status(code, status if isinstance(status, dict) else {}, path, server)


def explain_status(code: int, status: dict[str, Any], path: str, server: str) -> ApiError:
    """Return the error for a Status object, as a sentence with the remedy."""
    error = ApiError(code, status)
    return error.reworded(_sentence(error, path, server))


def not_an_api_server(server: str) -> RtjError:
    return RtjError(f"{server} does not answer like a Kubernetes API server: check the kubeconfig, and any proxy.")


def _sentence(error: ApiError, path: str, server: str) -> str:
    code, why = error.code, clause(error.message) or f"HTTP {error.code}"
    if code == 401:
        return f"The cluster at {server} does not accept your credentials: log in again, or fetch a fresh kubeconfig."
    if code == 403 and (denial := _DENIAL.search(error.message)):
        namespace = _NAMESPACE.search(path)
        where = f"in the namespace {namespace[1]}" if namespace else "across the cluster"
        remedy = "ask an administrator for that right" + (", or pass another with -n" if namespace else "")
        return f"You ({denial['user']}) may not {denial['verb']} {denial['resource']} {where}: {remedy}."
    if code == 404 and not error.about_object and path.startswith(f"/apis/{names.GROUP}/"):
        return (
            f"The cluster at {server} lacks rtj's resource definitions: install the chart, or pass another --context."
        )
    if code == 404:
        return f"The cluster can't find that ({why}): check the name, and the namespace."
    if code < 400:
        return str(not_an_api_server(server))
    if code in (409, 410, 429) or code >= 500:
        return f"The cluster could not do that just now ({why}): try again."
    return f"The cluster refused ({why}): correct that, and try again."
