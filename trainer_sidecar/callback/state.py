"""What may be in the `state` of a `Training`."""

from __future__ import annotations

from collections.abc import Mapping

from trainer_sidecar.checkpoint.packing import Stateful


def check_state(state: Mapping[str, Stateful]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f'state must be a dict such as {{"model": model}}, not {type(state).__name__}')
    for name, holder in state.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in state must be strings, not {name!r}")
        if not all(callable(getattr(holder, method, None)) for method in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"state[{name!r}] is a {type(holder).__name__}, which lacks state_dict or load_state_dict: "
                "pass the object itself, or wrap the value in one that has both"
            )
