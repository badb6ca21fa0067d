"""Finding the cluster as kubectl does, and failing in a sentence."""

import json
import os
import socket
import sys

import pytest

from tests.unit.cli.api_server import TOKEN, job


def write(path, config):
    path.write_text(json.dumps(config))
    return str(path)


def plugin(code):
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "args": ["-c", code]}}


def assert_fails(result, *parts):
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert all(part in result.err for part in parts), result.err


def test_the_first_file_of_a_list_names_the_context_and_the_context_the_namespace(server, rtj, tmp_path, monkeypatch):
    server.put("resilienttrainingjobs", job("one", "first"))
    server.put("resilienttrainingjobs", job("two", "second"))
    files = [write(tmp_path / name, server.kubeconfig(name, namespace=name)) for name in ("first", "second")]
    (tmp_path / "empty").touch()
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join([str(tmp_path / "missing"), str(tmp_path / "empty"), *files]))

    assert "one" in rtj("status").out
    assert "two" in rtj("status", "--context", "second").out
    assert "two" in rtj("status", "--kubeconfig", files[1]).out
    assert_fails(rtj("status", "--context", "third"), "no context named third", "first or second")


@pytest.mark.parametrize(
    "line", ["-n team status gpt", "-nteam status rtj/gpt", "--namespace=team status gpt", "-A status gpt"]
)
def test_options_may_come_before_the_command(server, rtj, line):
    server.put("resilienttrainingjobs", job("gpt", "team"))
    assert rtj(*line.split()).out.startswith("gpt is new")


def test_a_credential_plugin_gives_the_token_or_its_error(server, rtj, tmp_path):
    answer = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": TOKEN}}
    good = write(tmp_path / "good", server.kubeconfig(user=plugin(f"print({json.dumps(answer)!r})")))
    bad = write(tmp_path / "bad", server.kubeconfig(user=plugin("import sys; sys.exit('session expired')")))

    assert_fails(rtj("status", "--kubeconfig", bad), "session expired", "log in again")
    assert server.requests == []  # it does not go on as nobody
    assert rtj("status", "--kubeconfig", good).code == 0


def test_a_kubeconfig_that_impersonates_does_so_here_too(server, rtj, tmp_path):
    user = {"token": TOKEN, "as": "ada", "as-groups": ["team"]}
    rtj("status", "--kubeconfig", write(tmp_path / "as", server.kubeconfig(user=user)))
    assert server.requests[0].headers.items() >= {"Impersonate-User": "ada", "Impersonate-Group": "team"}.items()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "Found no kubeconfig"),
        ("token: [secret", "not a valid kubeconfig"),
        ("just words", "not a valid kubeconfig"),
        ("kind: Config", "no current context"),
        ("{current-context: a, contexts: [{name: a, context: {cluster: b}}]}", "can't be used"),
    ],
)
def test_a_bad_kubeconfig(rtj, tmp_path, text, words):
    (tmp_path / "kubeconfig").unlink() if text is None else (tmp_path / "kubeconfig").write_text(text)
    assert_fails(result := rtj("status"), words)
    assert "secret" not in result.err


def test_a_server_that_is_down(server, rtj, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server.url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        result = rtj("status", "--kubeconfig", write(tmp_path / "down", server.kubeconfig()))
    assert_fails(result, f"Can't reach the cluster at {server.url} (connection refused)")


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((401, {}), "does not accept your credentials: log in again"),
        ((404, b"404 page not found"), "lacks rtj's resource definitions: install the chart"),
        ((503, {"message": "etcd is \x1b[31mdown\nfor now"}), "(etcd is down for now): try again"),
        ((200, b"<html>Please log in"), "does not answer like a Kubernetes API server"),
        ((302, b""), "does not answer like a Kubernetes API server"),
        ((200, {"metadata": {}}), "rtj failed unexpectedly"),
    ],
)
def test_a_bad_answer(server, rtj, answer, words):
    server.answers["/gpt"] = answer
    assert_fails(rtj("status", "gpt"), words)


def test_a_missing_right_is_named(server, rtj):
    server.forbid("resilienttrainingjobs", "list")
    assert_fails(rtj("status"), "You (ada) may not list resilienttrainingjobs in the namespace default: ask")


def test_a_missing_job_gets_a_hint(server, rtj):
    assert_fails(rtj("status", "gpt"), "no job gpt in the namespace default", "rtj status -A")
    server.put("resilienttrainingjobs", job("gpt-2"))
    server.put("resilienttrainingjobs", job("llama", "team"))
    assert_fails(rtj("status", "gpt2"), "did you mean gpt-2?")
    assert_fails(rtj("logs", "llama"), "pass -n team")
    assert_fails(rtj("status", "a b?c"), "it has gpt-2.")
    assert "give NAME or rtj/NAME" in rtj("status", "pod/gpt").err
