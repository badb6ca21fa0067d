"""Whether a fresh process would import the same files as the fork server has."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder
from types import ModuleType

_OURS = ("__main__", "__mp_main__", "sitecustomize", "trainer_sidecar")


def files_of_modules() -> dict[str, str]:
    """Return those of the modules that are loaded, by name. A lazy module would load itself if it were asked."""
    modules = ((name, each) for name, each in list(sys.modules.items()) if issubclass(type(each), ModuleType))
    specs = ((name, ModuleType.__getattribute__(each, "__dict__").get("__spec__")) for name, each in modules)
    return {
        name: spec.origin
        for name, spec in specs
        if spec and spec.has_location and spec.name == name and name.partition(".")[0] not in _OURS
    }


def changed_since(files: Iterable[str], moment: float) -> str | None:
    """Return a file that was written or removed, as by `pip install`."""
    for path in files:
        try:
            if os.stat(path).st_ctime > moment:
                return path
        except NotADirectoryError:  # it is in an archive
            continue
        except OSError:
            return path
    return None


def hidden_by(path: Sequence[str], earlier: Sequence[str], files: dict[str, str]) -> str | None:
    """Return a loaded library of which the search path now leads to another copy."""
    names: Iterable[str] = files  # not read yet: in a fork, that copies a thousand pages of memory
    if [entry for entry in path if entry in earlier] == list(earlier):
        # A library that puts its vendored packages on the path, as Ray does, copes with those that are loaded.
        installed = tuple(entry + os.sep for entry in earlier if entry.endswith("-packages"))
        new = [entry for entry in path if entry not in earlier and not entry.startswith(installed)]
        names = {name for entry in new for name in _names_in(entry, files)}
    for name in sorted(name for name in names if "." not in name and name in files):
        spec = PathFinder.find_spec(name, list(path))
        if spec and spec.origin and os.path.realpath(spec.origin) != os.path.realpath(files[name]):
            return name
    return None


def _names_in(entry: str, all_names: Iterable[str]) -> Iterable[str]:
    try:
        return [name.partition(".")[0] for name in os.listdir(entry or ".")]
    except NotADirectoryError:  # an archive
        return all_names
    except (OSError, ValueError):
        return ()
