"""Builds the pause image and the workspace image, so that the sandbox needs no registry.

The workspace image stands for the caller's Python environment, and is nearly empty. A wrapper around runc mounts the
environment's folders, read-only, into each container that has the image's marker variable. Other containers get no such
mounts, so one pod can mix the workspace image with real ones. The functions from `example_links` on find out which of
the host's folders those are.
"""

import hashlib
import io
import json
import os
import shlex
import sys
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rtj import shipped
from rtj.sandbox.processes import run

PAUSE_IMAGE = "rtj.local/pause:1"
WORKSPACE_IMAGE = "rtj.local/workspace:1"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MARKER = "SANDBOX_WORKSPACE_IMAGE=1"

ETC_FILES = {
    "etc/passwd": b"root:x:0:0::/tmp:/bin/sh\nnonroot:x:65532:65532::/tmp:/bin/sh\n",
    "etc/group": b"root:x:0:\nnonroot:x:65532:\n",
    "etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files dns\n",
}

# Links into /usr on a current system, and folders of their own on an older one.
_USR_ALIASES = ("/bin", "/sbin", "/lib", "/lib64")
_SYSTEM_PATHS = ("/usr", *_USR_ALIASES, "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs", "/etc/protocols")


def pause_image(catatonit: bytes, architecture: str) -> bytes:
    """Return an image archive in which the program `catatonit` serves as the pause container."""
    return _image(PAUSE_IMAGE, architecture, _tar({"pause": catatonit}), {"Entrypoint": ["/pause", "-P"]})


def workspace_image(
    python_bin: str,
    python_path: str,
    links: Mapping[str, str],
    architecture: str,
    name: str = WORKSPACE_IMAGE,
    entrypoint: Sequence[str] = (),
) -> bytes:
    """Return an image archive with a minimal /etc, the symbolic `links`, and the runc wrapper's marker."""
    environment = [f"PATH={python_bin}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "LANG=C.UTF-8", _MARKER]
    if python_path:
        environment.append(f"PYTHONPATH={python_path}")
    layer = _tar(ETC_FILES, folders={"etc": 0o755, "tmp": 0o1777, "var": 0o755, "var/tmp": 0o1777}, links=links)
    start = {"Entrypoint": entrypoint} if entrypoint else {"Cmd": ["python"]}
    return _image(name, architecture, layer, {"Env": environment, **start})


def runc_wrapper(runc: str, system_paths: Iterable[str], python_folders: Iterable[str]) -> str:
    """Return a shell script that adds the workspace's mounts to a container's config.json, and then runs runc.

    It runs several times for each container, so it uses sed rather than Python. `system_paths` are mounted before the
    pod's volumes, which may lie inside them. `python_folders` are mounted after, since they may lie inside a volume
    such as /tmp.
    """
    first = "".join(f"{_read_only_mount(path)}," for path in system_paths)
    last = "".join(f",{_read_only_mount(path)}" for path in python_folders)
    edits = [rf's|"mounts":\[|&{_sed_literal(first)}|', rf's|\],"annotations":|{_sed_literal(last)}&|']
    return f"""#!/bin/sh
for argument; do
    if [ "$previous" = --bundle ] && grep -qF '"{_MARKER}"' "$argument/config.json"; then
        sed -i {shlex.quote(";".join(edits))} "$argument/config.json" || exit
    fi
    previous=$argument
done
exec {shlex.quote(runc)} "$@"
"""


def _read_only_mount(path: str) -> str:
    return json.dumps({"destination": path, "source": path, "type": "bind", "options": ["rbind", "rprivate", "ro"]})


def _sed_literal(text: str) -> str:
    return text.replace("\\", "\\\\").replace("&", r"\&").replace("|", r"\|")


def _image(name: str, architecture: str, layer: bytes, config: Mapping[str, Sequence[str]]) -> bytes:
    """Return a one-layer image in the format of `docker save`."""
    description = {
        "os": "linux",
        "architecture": architecture,
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]},
    }
    index = [{"RepoTags": [name], "Config": "image.json", "Layers": ["layer.tar"]}]
    return _tar(
        {
            "manifest.json": json.dumps(index).encode(),
            "image.json": json.dumps(description).encode(),
            "layer.tar": layer,
        }
    )


def _tar(
    files: Mapping[str, bytes], folders: Mapping[str, int] | None = None, links: Mapping[str, str] | None = None
) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, mode in (folders or {}).items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, mode
            archive.addfile(entry)
        for name, target in (links or {}).items():
            entry = tarfile.TarInfo(name.lstrip("/"))
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def example_links() -> dict[str, str]:
    """Return the link that puts rtj's examples at /examples, where their manifests expect them."""
    return {"/examples": str(shipped.EXAMPLES)} if shipped.EXAMPLES.is_dir() else {}


def system_paths() -> list[str]:
    """Return the host's paths that the interpreter and a shell need."""
    return [path for path in _SYSTEM_PATHS if os.path.exists(path) and not os.path.islink(path)]


def usr_links() -> dict[str, str]:
    """Return the targets of /bin, /lib and the like, where the host has them as links into /usr."""
    return {path: os.readlink(path) for path in _USR_ALIASES if os.path.islink(path)}


def python_folders() -> list[str]:
    """Return the folders outside the system's own that this interpreter runs and imports from."""
    # A fresh interpreter's path, without what a script or a test runner has added to this one's.
    import_path = json.loads(run(sys.executable, "-P", "-c", "import json, sys; print(json.dumps(sys.path))"))
    found = [sys.prefix, sys.base_prefix, *_interpreter_folders(), *import_path, *_editable_sources()]
    found += example_links().values()
    existing = [os.path.abspath(path) for path in found if path and os.path.exists(path)]
    return outermost([*existing, *map(os.path.realpath, existing)], covered=_SYSTEM_PATHS)


def python_path() -> str:
    """Return the caller's PYTHONPATH in a form that holds in any working directory."""
    return ":".join(os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(":") if entry)


def outermost(paths: Iterable[str], covered: Iterable[str]) -> list[str]:
    """Drop each path that lies in another one or in one of `covered`."""
    kept: list[str] = []
    for path in sorted({Path(path) for path in paths} - {Path("/")}):
        if not any(path.is_relative_to(parent) for parent in [*kept, *covered]):
            kept.append(str(path))
    return kept


def _interpreter_folders() -> Iterator[str]:
    link = Path(sys.executable)
    yield str(link.parent)
    while link.is_symlink():
        link = link.parent / link.readlink()
        yield str(link.parent)


def _editable_sources() -> Iterator[str]:
    """Yield the sources that setuptools' import hooks serve. Plain .pth files are on sys.path already."""
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            for source in getattr(module, "MAPPING", {}).values():
                yield from (source, f"{source}.py")
