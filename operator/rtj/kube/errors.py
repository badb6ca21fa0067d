"""What a command raises to fail. `main` prints the message and exits with 1.

A request that failed, as a sentence with the remedy.
"""

import json
import re
import ssl
from typing import Any

from urllib3 import exceptions

from rtj.api import names
from rtj.errors import RtjError
from rtj.errors import RtjError as CliError
from rtj.text import clause


class UnreachableError(CliError):
    """The API server did not answer, or broke off. It may do better in a moment."""


class ApiError(CliError):
    """The API server said no."""

    def __init__(self, sentence: str, code: int, said: str, about_object: bool = False) -> None:
        super().__init__(sentence)
        self.code = code
        self.message = said  # the server's own words
        self.about_object = about_object  # tells a missing object from a missing kind of object


def is_transient(error: CliError) -> bool:
    """Say whether a command that runs for days should try again."""
    return isinstance(error, UnreachableError) or (
        isinstance(error, ApiError) and (error.code >= 500 or error.code in (410, 429))
    )


_DENIAL = re.compile(r'User "(?P<user>[^"]*)" cannot (?P<verb>\w+) resource "(?P<resource>[^"]+)"')
_NAMESPACE = re.compile(r"/namespaces/([^/]+)/")


def explain_response(code: int, data: bytes, path: str, server: str) -> ApiError:
    try:
        status = json.loads(data)
    except (ValueError, RecursionError):
        status = None
    return explain_status(code, status if isinstance(status, dict) else {}, path, server)


def explain_status(code: int, status: dict[str, Any], path: str, server: str) -> ApiError:
    said = str(status.get("message", ""))
    about_object = isinstance(details := status.get("details"), dict) and bool(details.get("name"))
    return ApiError(_sentence(code, said, about_object, path, server), code, said, about_object)


def of_network(error: Exception, server: str) -> RtjError:
    if any(isinstance(each, ssl.SSLCertVerificationError) for each in (error, *error.args)):
        return RtjError(f"The kubeconfig does not vouch for the certificate of {server}: fetch a fresh kubeconfig.")
    if isinstance(error, exceptions.LocationValueError):
        return RtjError(f"The kubeconfig's server, {server}, is not a URL: repair the kubeconfig.")
    remedy = "check the network, and that the context is the one you mean"
    return UnreachableError(f"Can't reach the cluster at {server} ({_trouble(error)}): {remedy}.")


def of_stranger(server: str) -> RtjError:
    return RtjError(f"{server} does not answer like a Kubernetes API server: check the kubeconfig, and any proxy.")


def _sentence(code: int, said: str, about_object: bool, path: str, server: str) -> str:
    why = clause(said) or f"HTTP {code}"
    if code == 401:
        return f"The cluster at {server} does not accept your credentials: log in again, or fetch a fresh kubeconfig."
    if code == 403 and (denial := _DENIAL.search(said)):
        namespace = _NAMESPACE.search(path)
        where = f"in the namespace {namespace[1]}" if namespace else "across the cluster"
        remedy = "ask an administrator for that right" + (", or pass another with -n" if namespace else "")
        return f"You ({denial['user']}) may not {denial['verb']} {denial['resource']} {where}: {remedy}."
    if code == 404 and not about_object and path.startswith(f"/apis/{names.GROUP}/"):
        return (
            f"The cluster at {server} lacks rtj's resource definitions: install the chart, or pass another --context."
        )
    if code == 404:
        return f"The cluster can't find that ({why}): check the name, and the namespace."
    if code < 400:
        return str(of_stranger(server))
    if code in (409, 410, 429) or code >= 500:
        return f"The cluster could not do that just now ({why}): try again."
    return f"The cluster refused ({why}): correct that, and try again."


def _trouble(error: Exception) -> str:
    if isinstance(error, exceptions.NameResolutionError):
        return "no such host"
    if isinstance(error, exceptions.ProxyError):
        return "the proxy failed"
    if isinstance(error, exceptions.NewConnectionError):
        return (getattr(error.__cause__, "strerror", None) or "no connection").lower()
    if isinstance(error, exceptions.TimeoutError | TimeoutError):
        return "no answer in time"
    return f"TLS: {clause(str(error))}" if isinstance(error, exceptions.SSLError) else "the connection broke"
