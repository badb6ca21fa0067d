"""One sandbox for the whole run. RTJ_TEST_SANDBOX names the folder of a running one, to use it and leave it up."""

import os
from collections.abc import Iterator

import pytest

from rtj.sandbox import Sandbox
from tests.e2e.cluster import REAL_IMAGE, REPOSITORY, Cluster


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Tests that start a sandbox of their own go before the shared one exists, so that only one runs at a time."""
    items.sort(key=lambda item: "cluster" in getattr(item, "fixturenames", ()))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    if running := os.environ.get("RTJ_TEST_SANDBOX"):
        yield Cluster(Sandbox(running))
        return
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    sandbox.up(nodes=4)
    try:
        yield Cluster(sandbox)
    finally:
        sandbox.down(purge=True)


@pytest.fixture(scope="session")
def real_image(cluster: Cluster, tmp_path_factory: pytest.TempPathFactory) -> str:
    """The name of the image that the Dockerfile builds, loaded on every node."""
    archive = tmp_path_factory.mktemp("image") / "rtj.tar"
    cluster.run(REPOSITORY / ".ci/build-image", archive)
    cluster.sandbox.load(archive)
    archive.unlink()
    return REAL_IMAGE
