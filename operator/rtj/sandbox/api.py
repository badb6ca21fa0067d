"""A minimal client for the sandbox's API server, on the standard library. The official one takes seconds to import."""

import http.client
import json
import ssl
from pathlib import Path
from typing import Any

from rtj.kube import protocol
from rtj.kube.errors import ApiError
from rtj.sandbox.errors import SandboxError


class _SandboxApiError(ApiError, SandboxError):
    """Users of `Sandbox` need to catch only `SandboxError`."""


class Api:
    def __init__(self, host: str, port: int, authority: Path, token: str) -> None:
        self._host, self._port, self._token = host, port, token
        self._tls = ssl.create_default_context(cafile=authority)

    def is_ready(self) -> bool:
        try:
            self._request("GET", "/readyz")
        except SandboxError:
            return False
        return True

    def get(self, path: str) -> Any:
        """Return the object at `path`, or None if there is none."""
        try:
            return json.loads(self._request("GET", path))
        except ApiError as error:
            if error.code == http.HTTPStatus.NOT_FOUND:
                return None
            raise

    def create(self, path: str, body: object) -> None:
        self._request("POST", path, body)

    def delete(self, path: str) -> None:
        self._request("DELETE", path)

    def patch(self, path: str, body: object) -> None:
        self._request("PATCH", path, body)

    def patch_by_key(self, path: str, body: object) -> None:
        """Send a strategic merge patch, which merges lists such as conditions by key. `patch` replaces them."""
        self._request("PATCH", path, body, "application/strategic-merge-patch+json")

    def _request(self, method: str, path: str, body: object = None, content_type: str | None = None) -> bytes:
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": content_type or protocol.content_type(method),
        }
        connection = http.client.HTTPSConnection(self._host, self._port, context=self._tls, timeout=30)
        try:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            data = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise SandboxError(
                f"The sandbox's API server does not answer ({error}): run `rtj sandbox down`, then `up` again."
            ) from error
        finally:
            connection.close()
        if response.status >= http.HTTPStatus.BAD_REQUEST:
            refusal = _SandboxApiError.from_response(response.status, data)
            raise refusal.reworded(f"The sandbox's API server said: {refusal.message}")
        return data
