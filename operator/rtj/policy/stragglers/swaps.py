"""The swap test: two pods trade node ranks, and the slowness either stays with the node or follows the rank."""

import json
import re
from collections.abc import Mapping

from rtj.api import names
from rtj.api.spec import JobSpec
from rtj.policy.stragglers.verdict import Verdict

_NODE_RANK_FLAG = re.compile(r"--node[-_]rank[= ]\S+")
_ONLY_TORCHRUN = re.compile(
    r"(\S*sh -\w*c\s+(cd \S+ &&\s+)?(exec )?)?(\S*torchrun|\S*python[\d.]* -m torch\.distributed\.run) [^;&|\n`]*"
)


def is_safe(spec: JobSpec, hands_off: bool) -> bool:
    """A command that waits in torchrun keeps the rank that it began with, and may have fetched that rank's data."""
    if names.NODE_RANK_LABEL in json.dumps(spec.template):
        return False
    if not hands_off:
        return True
    words = [*spec.trainer["command"], *(spec.trainer.get("args") or [])]
    line = _NODE_RANK_FLAG.sub("", " ".join(words).replace("\\\n", " ")).strip()
    values = [str(each.get("value")) for each in spec.trainer.get("env") or []]
    return bool(_ONLY_TORCHRUN.fullmatch(line)) and not any("RANK" in text for text in (line, *values))


def partner_for(node_rank: int, nodes: Mapping[int, str], verdict: Verdict) -> int | None:
    """Return the nearest pod on a node with no slow rank. Rank order follows the network, and rank 0 has the log."""
    slow_nodes = {slow.node for slow in verdict.suspects + verdict.workload}
    healthy = [other for other, node in nodes.items() if node not in slow_nodes]
    return min(healthy, key=lambda other: (other == 0, abs(other - node_rank)), default=None)
