"""Runs the `rtj` command in this process, against a cluster whose answers a test supplies."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass

import pytest

from rtj.cli import main
from rtj.kube import errors, sync_client


class FakeClient(sync_client.SyncClient):
    """`answer(method, path, body, query)` returns an object, a list of items, or `(code, message)`."""

    def __init__(self, answer, namespace):
        self.namespace, self.context, self.server = namespace or "ns", "pretend", "pretend"
        self._answer, self._timeout_seconds = answer, 1

    @contextlib.contextmanager
    def _open(self, method, path, query, read_seconds, body=None, accept=None):
        answer = self._answer(method, path, body, query)
        if isinstance(answer, tuple):
            code, message = answer
            raise errors.explain_status(code, {"message": message, "details": {"name": "x"}}, path, "pretend")
        yield io.BytesIO(json.dumps({"items": answer} if isinstance(answer, list) else answer).encode())


FORBIDDEN = 403, 'things is forbidden: User "ann" cannot list resource "things"'


def merge(target, patch):
    for key, value in patch.items():
        target[key] = merge(dict(target.get(key) or {}), value) if isinstance(value, dict) else value
    return target


@dataclass
class Result:
    code: int
    out: str
    err: str


def run(answer, *arguments):
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        patch.setattr(sync_client, "connect", lambda namespace, *_: FakeClient(answer, namespace))
        patch.setattr(sys, "argv", ["rtj", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main.main()
    return Result(exit.value.code or 0, out.getvalue(), err.getvalue())
