"""The cluster's keys, made afresh for each sandbox."""

from pathlib import Path

from rtj.sandbox.commands import run
from rtj.sandbox.layout import API_SERVICE_ADDRESS, HUB_ADDRESS

_SERVER_NAMES = (
    "IP:127.0.0.1",
    f"IP:{HUB_ADDRESS}",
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


def write_credentials(folder: Path, admin_token: str) -> None:
    def openssl(arguments: str) -> None:
        run("openssl", *arguments.split(), cwd=folder)

    folder.mkdir()
    (folder / "tokens.csv").write_text(f"{admin_token},admin,admin,system:masters\n")
    (folder / "openssl.cnf").write_text(_OPENSSL_SETTINGS)
    for key in ("ca", "server", "accounts"):
        openssl(f"ecparam -genkey -noout -name prime256v1 -out {key}.key")
    openssl("req -config openssl.cnf -x509 -days 3650 -extensions ca -key ca.key -subj /CN=rtj-sandbox -out ca.crt")
    # The API server also shows this certificate to the kubelets, which is what the group is for.
    openssl("req -config openssl.cnf -new -key server.key -subj /O=system:masters/CN=apiserver -out server.csr")
    openssl(
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -set_serial 1 -days 3650"
        " -extfile openssl.cnf -extensions server -out server.crt"
    )
