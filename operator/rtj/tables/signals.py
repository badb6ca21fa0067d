"""What the signs on a node or a pod mean. The rows are in `signals.yaml`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from pydantic import Field

from rtj.api.model import Json
from rtj.api.signs import Sign, SignKind
from rtj.tables.patterns import Pattern
from rtj.tables.rows import Row, load

SHORTEST_NOTICE_SECONDS = 15.0  # GKE Spot's; assumed wherever the notice is unknown

_XIDS = re.compile(r"(?i)xids?\W{0,3}(?:PCI:[^)]*\): )?(\d{1,9}(?:, ?\d{1,9}\b)*)")
_XID_KEYS = re.compile(r'"(\d{1,9})": ?true')  # GKE's reason is a JSON map


class Meaning(StrEnum):
    DEADLINE = "Deadline"
    UNHEALTHY = "Unhealthy"
    DOWN = "Down"
    ADVICE = "Advice"
    PAUSE = "Pause"
    IGNORE = "Ignore"


class Signal(Row):
    kind: SignKind
    keys: tuple[str, ...] = Field(min_length=1)
    value: Pattern | None = None
    text: Pattern | None = None
    harmless_xids: frozenset[int] = frozenset()
    meaning: Meaning
    seconds: float = Field(SHORTEST_NOTICE_SECONDS, ge=0)

    def applies_to(self, sign: Sign) -> bool:
        if self.value is None and sign.kind is SignKind.CONDITION and sign.value != "True":
            return False
        if (self.value and not self.value.fullmatch(sign.value)) or (self.text and not self.text.search(sign.text)):
            return False
        lists = (*_XIDS.findall(sign.text), *_XID_KEYS.findall(sign.text))
        xids = {int(number) for numbers in lists for number in numbers.split(",")}
        return not (xids and xids <= self.harmless_xids)


@dataclass(frozen=True, slots=True)
class Finding:
    sign: Sign
    meaning: Meaning
    seconds: float


class Signals:
    def __init__(self, overrides: Mapping[str, Json] | None = None) -> None:
        self.rows = load("signals", Signal, overrides or {})
        self._by_key: defaultdict[tuple[SignKind, str], list[Signal]] = defaultdict(list)
        for row in self.rows.values():
            for key in row.keys:
                self._by_key[row.kind, key].append(row)

    def read(self, signs: Iterable[Sign]) -> tuple[Finding, ...]:
        """The first row that applies to a sign says what it means."""
        findings = []
        for sign in signs:
            row = next((row for row in self._by_key.get((sign.kind, sign.key), ()) if row.applies_to(sign)), None)
            if row and row.meaning is not Meaning.IGNORE:
                findings.append(Finding(sign, row.meaning, row.seconds))
        return tuple(findings)
