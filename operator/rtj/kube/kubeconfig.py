"""Finds the user's cluster and credentials where kubectl finds them.

The official client does the loading. This module corrects it where it differs from kubectl (impersonation, and which
file's `current-context` wins), and turns its failures into sentences that never quote a token.
"""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, load_incluster_config
from kubernetes.config.kube_config import ConfigNode, KubeConfigLoader, KubeConfigMerger

from rtj.errors import RtjError
from rtj.text import clause, listing

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_MALFORMED = (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError)
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # like kubectl, libyaml allows tabs between words
_LISTS = ("clusters", "contexts", "users")


@dataclass(frozen=True)
class ClusterAccess:
    configuration: Any
    namespace: str
    context: str | None  # None in a pod
    impersonation: Sequence[tuple[str, str]] = ()  # headers

    def authorization(self) -> str | None:
        """Return the value of the Authorization header, after renewing an expired token."""
        with _raising_login_failures():
            value: str | None = self.configuration.get_api_key_with_prefix("BearerToken")
        return value


class _Merger(KubeConfigMerger):  # type: ignore[misc]
    def load_config(self, path: str) -> None:
        """Merge one file as the library does, but read it only once, since it may be a pipe."""
        with open(path, "rb") as file:
            self.config_files[path] = config = yaml.load(file, _LOADER)
        if len(self.config_files) == 1:
            self.config_merged = ConfigNode(path, {**config, **{kind: [] for kind in _LISTS}}, path)
        for kind in _LISTS:
            merged = self.config_merged.value[kind]
            known = {each.value["name"] for each in merged}
            for item in config.get(kind) or ():
                if (name := item["name"]) not in known:
                    known.add(name)
                    # The library's own name for the node has all its contents, so errors would quote the token.
                    merged.append(ConfigNode(f"{path}/{kind}[name={name}]", item, path))


def load(file: str | None, context: str | None) -> ClusterAccess:
    if not (paths := _paths(file)) and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
        return _load_in_cluster()
    merger, configuration = _merge(paths), Configuration()
    context = _choose_context(merger, context)
    try:
        loader = KubeConfigLoader(
            merger.config, context, _refuse_gcp, config_base_path=None, config_persister=merger.save_changes
        )
        with _raising_login_failures():
            loader.load_and_set(configuration)
        chosen = loader.current_context["context"]
        namespace, impersonation = chosen.get("namespace") or "default", _impersonation(merger, chosen)
    except (ConfigException, OSError, *_MALFORMED) as error:
        raise RtjError(f"The context {context} can't be used ({clause(str(error))}): repair the kubeconfig.") from None
    if not hasattr(loader, "host"):  # the library would fall back on localhost
        raise RtjError(f"The context {context} names no server: repair the kubeconfig.")
    if not isinstance(namespace, str):
        raise RtjError(f"The namespace of the context {context} is not text: put it in quotes in the kubeconfig.")
    return ClusterAccess(configuration, namespace, context, impersonation)


def context_names(file: str | None) -> list[str]:
    return _context_names(_merge(_paths(file)))


def _paths(file: str | None) -> list[Path]:
    if file and not Path(file).expanduser().exists():
        raise RtjError(f"There is no kubeconfig at {file}: check --kubeconfig.")
    names = [file] if file else _default_location().split(os.pathsep)
    return [path for name in names if name and (path := Path(name).expanduser()).exists() and not _is_empty(path)]


def _is_empty(path: Path) -> bool:
    return path.is_char_device() or (path.is_file() and path.stat().st_size == 0)


def _default_location() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


def _merge(paths: list[Path]) -> Any:
    if not paths:
        raise RtjError(
            f"Found no kubeconfig at {_default_location()}: set KUBECONFIG or pass --kubeconfig"
            ' (for the sandbox, run eval "$(rtj sandbox env)").'
        )
    where = listing([str(path) for path in paths], "or")
    try:
        return _Merger(os.pathsep.join(map(str, paths)))
    except OSError as error:
        raise RtjError(f"Can't read the kubeconfig {error.filename} ({error.strerror}): check the file.") from None
    except (ConfigException, *_MALFORMED):  # a parser's message may quote a token
        raise RtjError(f"{where} is not a valid kubeconfig: `kubectl config view` says what is wrong.") from None


def _context_names(merger: Any) -> list[str]:
    return [str(each.value.get("name")) for each in merger.config.value["contexts"]]


def _choose_context(merger: Any, context: str | None) -> str:
    # kubectl takes the current context from the first file that sets one, and the library from the last.
    current = (config.get("current-context") for config in merger.config_files.values())
    context, known = context or next(filter(None, current), None), _context_names(merger)
    remedy = f"pass --context with {listing(known, 'or')}" if known else "add one with `kubectl config set-context`"
    if context is None:
        raise RtjError(f"The kubeconfig has no current context: {remedy}.")
    if context not in known:
        raise RtjError(f"The kubeconfig has no context named {context}: {remedy}.")
    return context


def _impersonation(merger: Any, context: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the Impersonate headers. The library ignores `as`, and would act with more rights than kubectl."""
    users = (each.value for each in merger.config.value["users"])
    user = next((each.get("user") or {} for each in users if each.get("name") == context.get("user")), {})
    headers = [("Impersonate-User", user.get("as")), ("Impersonate-Uid", user.get("as-uid"))]
    headers += [("Impersonate-Group", group) for group in user.get("as-groups") or ()]
    return [(name, str(value)) for name, value in headers if value]


def _load_in_cluster() -> ClusterAccess:
    configuration = Configuration()
    try:
        load_incluster_config(configuration)
        return ClusterAccess(configuration, _POD_NAMESPACE.read_text().strip(), None)
    except (ConfigException, OSError):
        raise RtjError("Found no kubeconfig, and no service account token in this pod: pass --kubeconfig.") from None


def _refuse_gcp() -> None:
    raise RtjError("The kubeconfig uses the retired gcp auth provider: switch it to gke-gcloud-auth-plugin.")


@contextlib.contextmanager
def _raising_login_failures() -> Iterator[None]:
    """Raise if a credential plugin fails. The library only logs that, and goes on without credentials."""
    messages: list[str] = []

    def intercept(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    logging.root.addFilter(intercept)
    try:
        yield
    finally:
        logging.root.removeFilter(intercept)
    if messages:
        # The library fails on a None if the plugin has written its own error to the terminal.
        why = "see its message above" if "'NoneType'" in messages[0] else clause(messages[0])
        raise RtjError(f"The kubeconfig's credential plugin failed ({why}): install it, or log in again.")
