"""Records one part of `make test-gpu`, from pytest's report of it."""

import sys
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu.results import record
from tests.gpu.machine import POD_ENV

_OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def main() -> None:
    report, figures = Path(sys.argv[1]), {}
    for case in ElementTree.parse(report).iter("testcase"):
        outcome = next((_OUTCOMES[child.tag] for child in case if child.tag in _OUTCOMES), "passed")
        properties = {each.get("name"): each.get("value") for each in case.iter("property")}
        figures[case.get("name")] = {"outcome": outcome, **properties}
    record(f"gpu-tests-{report.stem}", {"environment": POD_ENV}, dict(sorted(figures.items())))


if __name__ == "__main__":
    main()
