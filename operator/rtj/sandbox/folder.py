"""Creates, fills and clears the sandbox's folder on the host, including the cluster's keys and certificates."""

import contextlib
import fcntl
import json
import os
import shutil
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from rtj.sandbox import namespaces, settings
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.layout import API_SERVICE_ADDRESS, CONTROL_PLANE_ADDRESS, ClusterConfig, SandboxFolder
from rtj.sandbox.processes import run

# The kernel's form of the default ACL u::rwx,g::rwx,o::rwx. It overrides the umask of whoever creates a file.
_OPEN_TO_ALL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", tag, 0o7, -1) for tag in (0x01, 0x04, 0x20))

_SERVER_NAMES = (
    "IP:127.0.0.1",
    f"IP:{CONTROL_PLANE_ADDRESS}",
    f"IP:{API_SERVICE_ADDRESS}",
    "DNS:kubernetes.default",
    "DNS:kubernetes.default.svc",
    "DNS:kubernetes.default.svc.cluster.local",
)
_OPENSSL_SETTINGS = f"""\
[req]
distinguished_name = subject
[subject]
[ca]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[server]
keyUsage = critical, digitalSignature
extendedKeyUsage = serverAuth, clientAuth
authorityKeyIdentifier = keyid
subjectAltName = {", ".join(_SERVER_NAMES)}
"""


def default_path() -> Path:
    states = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return Path(os.environ.get("RTJ_SANDBOX_DIR") or states / "rtj/sandbox")


def claim(folder: SandboxFolder) -> None:
    """Mark the folder as a sandbox's. Refuse one that holds other files, since `down` deletes things in it."""
    folder.path.mkdir(parents=True, exist_ok=True)
    if not folder.marker.exists() and any(folder.path.iterdir()):
        raise SandboxError(f"{folder.path} holds other files: set RTJ_SANDBOX_DIR to a new or empty folder.")
    folder.path.chmod(0o700)
    folder.marker.touch()


@contextlib.contextmanager
def locked(folder: SandboxFolder) -> Iterator[None]:
    """Hold the folder's lock, so that only one `up` or `down` runs in it at a time."""
    with folder.marker.open() as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SandboxError(f"The sandbox in {folder.path} is being started or stopped: wait for that.") from None
        yield


def populate(folder: SandboxFolder, config: ClusterConfig) -> None:
    """Write the configuration, the credentials and the kubeconfig, and create the shared folder."""
    state = folder.state
    for path in (state.path, state.logs, state.images):
        path.mkdir()
    config.write(state.config)
    write_credentials(state.pki, config.token)
    kubeconfig = settings.kubeconfig(f"https://127.0.0.1:{config.port}", state.pki / "ca.crt", config.token)
    folder.kubeconfig.touch(mode=0o600)
    folder.kubeconfig.write_text(json.dumps(kubeconfig))
    namespaces.chown_to_sandbox_root(state.path, *state.path.rglob("*"))
    folder.shared.mkdir(exist_ok=True)
    folder.shared.chmod(0o777)
    # Without ACL support the folder is still open to all, but new files in it follow their creator's umask.
    with contextlib.suppress(OSError):
        os.setxattr(folder.shared, "system.posix_acl_default", _OPEN_TO_ALL)


def clear(folder: SandboxFolder, purge: bool) -> None:
    """Remove the cluster's files. Remove the shared folder too if it is empty or `purge` is set."""
    remove_tree(folder.state.path)
    if purge or not (folder.shared.exists() and any(folder.shared.iterdir())):
        remove_tree(folder.shared)
        folder.marker.unlink()
        with contextlib.suppress(OSError):
            folder.path.rmdir()


def remove_tree(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        # The rest belongs to the pods' uids. An ordinary caller can delete it only inside a user namespace.
        run(sys.executable, "-P", "-m", "rtj.sandbox.launch", "remove", path)


def write_credentials(folder: Path, admin_token: str) -> None:
    """Create a new CA, a server certificate, a service account key and the token file in `folder`."""

    def openssl(arguments: str) -> None:
        run("openssl", *arguments.split(), cwd=folder)

    folder.mkdir()
    (folder / "tokens.csv").write_text(f"{admin_token},admin,admin,system:masters\n")
    (folder / "openssl.cnf").write_text(_OPENSSL_SETTINGS)
    for key in ("ca", "server", "accounts"):
        openssl(f"ecparam -genkey -noout -name prime256v1 -out {key}.key")
    openssl("req -config openssl.cnf -x509 -days 3650 -extensions ca -key ca.key -subj /CN=rtj-sandbox -out ca.crt")
    # The API server is also the kubelets' client with this certificate, and needs system:masters for that.
    openssl("req -config openssl.cnf -new -key server.key -subj /O=system:masters/CN=apiserver -out server.csr")
    openssl(
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -set_serial 1 -days 3650"
        " -extfile openssl.cnf -extensions server -out server.crt"
    )
