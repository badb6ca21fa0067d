"""Every name that a release's manual shows is still there, unless the changelog tells of it."""

import json
import re
from pathlib import Path

import pytest

from tests.manual.pages import REPOSITORY
from tests.unit.released import names

RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")}
PRESENT = {
    "crd fields": lambda: names.crd_fields(REPOSITORY),
    "chart values": lambda: names.chart_values(REPOSITORY),
    "commands": names.commands,
    "python": names.python_names,
    "words": lambda: names.product_words(REPOSITORY),
}


@pytest.mark.parametrize("kind", PRESENT)
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_name_stays(release, kind):
    released = set(RELEASES[release][kind])
    removed = re.findall(r"`([^`]+)`\s+is\s+gone", (REPOSITORY / "CHANGELOG.md").read_text())

    assert released
    assert released - set(PRESENT[kind]()) - set(removed) == set()
