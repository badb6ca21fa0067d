from rtj.kube.informer import Store
from tests.unit.control.bodies import body


def new_store():
    return Store(lambda body: int(body["metadata"]["resourceVersion"]), lambda before, after: None)


def test_a_late_watch_event_does_not_undo_our_own_write():
    store = new_store()
    store.put(body("a", 10))

    store.put(body("a", 9))

    assert store.get("a") == 10


def test_a_late_answer_does_not_bring_back_what_was_deleted():
    store = new_store()
    store.remove("a")

    store.put(body("a", 1))

    assert store.get("a") is None


def test_a_list_drops_what_vanished_but_not_what_is_newer_than_the_list():
    store = new_store()
    for uid, version in (("kept", 1), ("vanished", 2), ("new", 9)):
        store.put(body(uid, version))

    store.keep_only({"kept"}, version=5)

    assert [store.get(uid) for uid in ("kept", "vanished", "new")] == [1, None, 9]
