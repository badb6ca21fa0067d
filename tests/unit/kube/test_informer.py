import asyncio

import pytest

from rtj.kube import informer
from rtj.kube.errors import ApiError
from rtj.kube.informer import Store
from tests.unit.control.bodies import body


class Server:
    """Answers each list and each watch from a script. When the watches run out, the test is over."""

    def __init__(self, lists, watches):
        self.lists, self.watches, self.watched_from = lists, watches, []

    async def pages(self, path):
        version, uids = self.lists.pop(0)
        for uid in uids:
            yield {"metadata": {"resourceVersion": str(version)}, "items": [body(uid, version)]}

    async def watch(self, path, version):
        self.watched_from.append(version)
        for event in self.watches.pop(0) if self.watches else [asyncio.CancelledError()]:
            if isinstance(event, BaseException):
                raise event
            yield {"type": event[0], "object": body(*event[1:])}


def known_after(server, monkeypatch):
    monkeypatch.setattr(informer, "_RETRY_SECONDS", 0)
    store = Store(lambda body: True, lambda before, after: None)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(informer.Informer(server, "/pods", store).watch_forever())
    return [uid for uid in "abcd" if store.get(uid)]


def test_a_watch_that_ends_or_breaks_goes_on_where_it_was(monkeypatch):
    watches = [[("ADDED", "c", 6), ("DELETED", "a", 7), TimeoutError()], [("BOOKMARK", "d", 20)]]
    server = Server([(5, "ab")], watches)

    assert known_after(server, monkeypatch) == ["b", "c"]
    assert server.watched_from == [5, 7, 20]


def test_a_watch_that_fell_behind_lists_again_and_drops_what_vanished(monkeypatch):
    server = Server([(5, "ab"), (30, "bc")], [[ApiError(410, {})]])

    assert known_after(server, monkeypatch) == ["b", "c"]
    assert server.watched_from == [5, 30]
