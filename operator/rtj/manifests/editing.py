"""Changes to a pod's JSON, in which any part may be missing."""

from rtj.api.model import Json


def exclude_nodes(spec: Json, nodes: list[str]) -> None:
    required = ensure_dict(
        ensure_dict(ensure_dict(spec, "affinity"), "nodeAffinity"), "requiredDuringSchedulingIgnoredDuringExecution"
    )
    required["nodeSelectorTerms"] = required.get("nodeSelectorTerms") or [{}]
    for term in required["nodeSelectorTerms"]:
        ensure_list(term, "matchFields").extend(_none_of(nodes))


def prefer_other_nodes(spec: Json, nodes: list[str]) -> None:
    preferred = ensure_list(
        ensure_dict(ensure_dict(spec, "affinity"), "nodeAffinity"), "preferredDuringSchedulingIgnoredDuringExecution"
    )
    preferred.append({"weight": 100, "preference": {"matchFields": _none_of(nodes)}})


def _none_of(nodes: list[str]) -> list[Json]:
    """A field selector takes one value only."""
    return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]


def ensure_dict(parent: Json, key: str) -> Json:
    """YAML's `key:` with nothing after it is null, which Kubernetes takes as absent."""
    parent[key] = part = parent.get(key) or {}
    return part


def ensure_list(parent: Json, key: str) -> list[Json]:
    parent[key] = items = parent.get(key) or []
    return items
