"""Edits a pod's JSON in place. Any part of it may be missing or null."""

from rtj.api.model import Json


def exclude_nodes(spec: Json, nodes: list[str]) -> None:
    """Add a required node affinity that keeps the pod off these nodes."""
    required = ensure_dict(
        ensure_dict(ensure_dict(spec, "affinity"), "nodeAffinity"), "requiredDuringSchedulingIgnoredDuringExecution"
    )
    required["nodeSelectorTerms"] = required.get("nodeSelectorTerms") or [{}]
    for term in required["nodeSelectorTerms"]:
        ensure_list(term, "matchFields").extend(_none_of(nodes))


def prefer_other_nodes(spec: Json, nodes: list[str]) -> None:
    """Add a preferred node affinity, so that the pod gets one of these nodes only if no other fits as well."""
    preferred = ensure_list(
        ensure_dict(ensure_dict(spec, "affinity"), "nodeAffinity"), "preferredDuringSchedulingIgnoredDuringExecution"
    )
    preferred.append({"weight": 100, "preference": {"matchFields": _none_of(nodes)}})


def _none_of(nodes: list[str]) -> list[Json]:
    """Return one requirement for each node, since `matchFields` takes only one value in each."""
    return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]


def ensure_dict(parent: Json, key: str) -> Json:
    """Return `parent[key]`, after making it an empty dict if it is missing or null, as YAML's bare `key:` is."""
    parent[key] = part = parent.get(key) or {}
    return part


def ensure_list(parent: Json, key: str) -> list[Json]:
    """Return `parent[key]`, after making it an empty list if it is missing or null."""
    parent[key] = items = parent.get(key) or []
    return items
