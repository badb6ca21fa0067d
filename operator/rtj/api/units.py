"""Parses and formats the spec's durations, such as 90s, and Kubernetes' resource quantities, such as 8Gi."""

import math
import re
from collections import Counter
from fractions import Fraction

from pydantic import WithJsonSchema

from rtj.api.model import Json
from trainer_sidecar.protocol import durations

# Longer durations are cut to this, since they would fit neither a timestamp nor the pods' protocol.
MAX_SECONDS = 100 * 365 * 86400


class DurationField(WithJsonSchema):
    """Marks a field that takes a duration or one of `words`, and gives it the CEL rule that checks this."""

    def __init__(self, *words: str) -> None:
        self.words, self.must_be = words, f"must be {''.join(f'{word}, or ' for word in words)}a duration"
        is_time = f"(self.matches(r'{durations.PATTERN}') && self.matches('[1-9]'))"
        rule = {
            "rule": " || ".join([*(f"self == '{word}'" for word in words), is_time]),
            "message": f"{self.must_be} above zero such as 90s, 10m or 1h",
        }
        super().__init__({"type": "string", "maxLength": 32, "x-kubernetes-validations": [rule]})


def seconds_in(duration: str) -> float | None:
    """Return None for auto, and infinity for never."""
    if duration == "auto":
        return None
    return math.inf if duration == "never" else bounded_seconds(duration)


def bounded_seconds(duration: str) -> float:
    return min(durations.parse_duration(duration), float(MAX_SECONDS))


def is_duration(text: str) -> bool:
    try:
        return bounded_seconds(text) > 0
    except ValueError:
        return False


Amounts = Counter[str]  # by the resource's name, in thousandths of its unit
ONE = 1000  # one whole unit in `Amounts`
MAX_QUANTITY_CHARACTERS = 64

QUANTITY_PATTERN = r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?"
_BINARY = {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", start=1)}
_DECIMAL = {prefix.strip(): Fraction(1000) ** power for power, prefix in enumerate("num kMGTPE", start=-3)}
_UNITS = {
    "cpu": "CPU",
    "nvidia.com/gpu": "GPU",
    "amd.com/gpu": "GPU",
    "google.com/tpu": "TPU",
    "aws.amazon.com/neuroncore": "Neuron core",
    "pods": "pod slot",
}


def amounts_in(quantities: Json | None) -> Amounts:
    """Parse a map of quantities. Invalid ones are left out: the API server names them when it refuses the pod."""
    amounts = Amounts()
    for name, quantity in (quantities or {}).items():
        if len(text := str(quantity)) <= MAX_QUANTITY_CHARACTERS and (match := re.fullmatch(QUANTITY_PATTERN, text)):
            suffix = match[2] or ""
            factor = _BINARY.get(suffix) or _DECIMAL.get(suffix) or Fraction(f"1{suffix}")
            amounts[name] = math.ceil(Fraction(match[1]) * factor * ONE)
    return amounts


def requests_in(resources: Json | None) -> Amounts:
    """Return a container's requests. As in Kubernetes, a missing request defaults to the limit."""
    resources = resources or {}
    return amounts_in({**(resources.get("limits") or {}), **(resources.get("requests") or {})})


def as_quantity(amount: int) -> str:
    return f"{amount}m" if amount % ONE else str(amount // ONE)


def describe_amount(name: str, amount: int) -> str:
    """Return "8 GPUs" or "1.5Gi of memory"."""
    number = amount / ONE
    if name in _UNITS:
        return f"{number:g} {_UNITS[name]}{'' if amount == ONE else 's'}"
    if "/" in name:
        return f"{number:g} {name}"
    unit = max((unit for unit, size in _BINARY.items() if size <= number), key=_BINARY.__getitem__, default="")
    return f"{round(number / _BINARY.get(unit, 1), 2):g}{unit} of {name}"


def describe_resource(name: str) -> str:
    return f"{_UNITS[name]}s" if name in _UNITS else name
