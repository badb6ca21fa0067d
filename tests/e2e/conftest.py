"""One sandbox for the whole run. RTJ_TEST_SANDBOX names the folder of a running one, to use it and leave it up."""

import os
import re
import secrets
from collections.abc import Iterator

import pytest

from rtj.sandbox import Sandbox
from tests.e2e.cluster import REAL_IMAGE, REPOSITORY, Cluster
from tests.e2e.jobs import Job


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


@pytest.fixture
def job_name(request: pytest.FixtureRequest) -> str:
    return f"{re.sub('[^a-z0-9]+', '-', request.node.name[5:20])}x{secrets.token_hex(2)}"


@pytest.fixture
def job(request: pytest.FixtureRequest, cluster: Cluster, job_name: str) -> Iterator[Job]:
    """A job to apply. Afterwards it is deleted, and the nodes are healed of whatever the test did to them."""
    job, failures = Job(cluster, job_name), request.session.testsfailed
    yield job
    if request.session.testsfailed > failures:
        print(job.describe())
    job.delete()
    cluster.heal()
