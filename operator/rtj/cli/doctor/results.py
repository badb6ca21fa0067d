"""The results of the checks, and how they are printed as text and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum

from rtj.api.model import Json
from rtj.text import Line, Tone, one_line, plural


class CheckOutcome(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


_TONES = {
    CheckOutcome.OK: Tone.PLAIN,
    CheckOutcome.WARNING: Tone.WARNING,
    CheckOutcome.FAILED: Tone.BAD,
    CheckOutcome.SKIPPED: Tone.FAINT,
}


@dataclass(frozen=True)
class CheckResult:
    """One line of the output, with the remedy that is printed below it."""

    verdict: CheckOutcome
    message: str
    remedy: str = ""


@dataclass(frozen=True)
class CheckSection:
    """The results for the cluster or for one job, by the name of the check."""

    title: str
    checks: dict[str, list[CheckResult]]


def ok(message: str) -> CheckResult:
    return CheckResult(CheckOutcome.OK, message)


def warning(message: str, remedy: str) -> CheckResult:
    return CheckResult(CheckOutcome.WARNING, message, remedy)


def failed(message: str, remedy: str) -> CheckResult:
    return CheckResult(CheckOutcome.FAILED, message, remedy)


def skipped(message: str) -> CheckResult:
    return CheckResult(CheckOutcome.SKIPPED, message)


def number_of(sections: Sequence[CheckSection], verdict: CheckOutcome) -> int:
    return sum(each.verdict is verdict for section in sections for found in section.checks.values() for each in found)


def lines_of(sections: Sequence[CheckSection]) -> Iterator[Line]:
    width = max(len(check) for section in sections for check in section.checks)
    for section in sections:
        yield Line(one_line(section.title), Tone.STRONG)
        for check, found in section.checks.items():
            for each in found:
                head = f"  {each.verdict:<7}  {check:<{width}}  "
                yield Line(head + one_line(each.message), _TONES[each.verdict])
                if each.remedy:
                    yield Line(" " * len(head) + one_line(each.remedy))
        yield Line()
    failures, warnings = number_of(sections, CheckOutcome.FAILED), number_of(sections, CheckOutcome.WARNING)
    summary = f"{plural(failures, 'failure')}, {plural(warnings, 'warning')}"
    yield Line(f"{summary}, {number_of(sections, CheckOutcome.SKIPPED)} skipped.", Tone.BAD if failures else Tone.GOOD)


def to_json(sections: Sequence[CheckSection]) -> Json:
    items = [
        {"about": section.title, "check": check, **asdict(each), "verdict": each.verdict.value}
        for section in sections
        for check, found in section.checks.items()
        for each in found
    ]
    return {"items": items}
