import json
import re
import textwrap

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rtj.convert.documents import dump
from tests.unit.convert.converting import converted, converted_text, load, pytorch_job, refusal_of, text_of

SAMPLE = text_of("mpi_job")
(VALUE,) = load("mpi_job")
CONFIG_MAP = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": {"a": "😀"}}
SAME_JOB = {
    "crlf": SAMPLE.replace("\n", "\r\n"),
    "cr": SAMPLE.replace("\n", "\r"),
    "no last newline": SAMPLE.rstrip(),
    "blank lines": "\n\n" + SAMPLE.replace("\n", "\n  \n"),
    "trailing spaces and tabs": SAMPLE.replace("\n", " \t\n"),
    "comments": "# mine\n" + SAMPLE.replace("\n", "  # checked\n"),
    "markers": f"%YAML 1.1\n--- # first\n{SAMPLE}...\n---\n---\n",
    "indented": textwrap.indent(SAMPLE, "    "),
    "quoted numbers": re.sub(r"(?m)(slotsPerWorker|replicas|Finished|port): (\d+)$", r'\1: "\2"', SAMPLE),
    "numbers with a point": re.sub(r"(?m)(slotsPerWorker|replicas|Finished|port): (\d+)$", r"\1: \2.0", SAMPLE),
    "bare number in a command": SAMPLE.replace('"8"', "8"),
    "kind in another case": SAMPLE.replace("MPIJob", "mpijob"),
    "nulls": SAMPLE.replace("spec:\n  slots", "  creationTimestamp: null\n  labels:\nspec:\n  slots"),
    "merge key": SAMPLE.replace("replicas: 2", "<<: {replicas: 2}"),
    "flow style": yaml.dump(VALUE, default_flow_style=True),
    "json": json.dumps(VALUE),
    "json with tabs and sorted keys": json.dumps(VALUE, indent="\t", sort_keys=True),
    "list": yaml.dump({"apiVersion": "v1", "kind": "List", "items": [VALUE]}),
    "json array": json.dumps([VALUE], indent=2),
}


@pytest.mark.parametrize("form", SAME_JOB)
def test_every_way_to_write_a_job_gives_the_same_result(form):
    result = converted_text(SAME_JOB[form])
    assert result.documents == converted_text(SAMPLE).documents
    result.warns()


def test_other_documents_pass_through_unchanged_and_in_order():
    before, job = text_of("pytorch_job").split("---\n")
    after = "kind: Secret   # spelled as it was\nstringData: {mode: 0755, 'on': yes}\n"
    parts = converted_text("---\n".join([before, job, after])).text.split("---\n")
    assert (parts[0], parts[2]) == (before, after)
    assert parts[1].startswith("# Converted from the PyTorchJob gpt.\n")


@pytest.mark.parametrize(
    "text",
    [
        yaml.dump({"apiVersion": "v1", "kind": "List", "items": [CONFIG_MAP, VALUE]}),
        json.dumps({"apiVersion": "v1", "kind": "List", "items": [CONFIG_MAP, VALUE]}, indent=2),
        f"{json.dumps(CONFIG_MAP)}\n{json.dumps(VALUE)}\n",
    ],
    ids=["list", "json list", "json lines"],
)
def test_lists_and_streams_are_split_into_documents(text):
    result = converted_text(text)
    assert result.documents == [CONFIG_MAP, converted_text(SAMPLE).job]
    assert not result.text.startswith("{")  # kubectl would take all of it for JSON


def test_converting_again_changes_nothing():
    once = converted_text(text_of("pytorch_job")).text
    assert converted_text(once).text == once


def test_kubectl_reads_the_same_values_after_conversion():
    text = SAMPLE.replace("train.py", "1:4, 1.10, 010, no, n, 1e3, 2026-01-02").replace(
        "          containers:\n            - name: worker",
        "          volumes: [{name: key, secret: {defaultMode: 0o400}}]\n          containers:\n            - name: w",
    )
    result = converted_text(text)
    assert result.trainer["command"][4:] == ["1:4", "1.10", "010", "no", "n", "1e3", "2026-01-02"]
    assert '- "n"\n' in result.text and '- "1e3"\n' in result.text  # PyYAML alone would leave these bare
    assert result.pod["volumes"][0]["secret"] == {"defaultMode": 0o400}


def test_a_script_stays_readable():
    script = "cat <<E \n\tZoë\nE\ntorchrun train.py\n"
    result = converted(pytorch_job(command=["sh", "-c", script]))
    assert result.trainer["command"][2] == script
    assert "- |\n" in result.text and "\tZoë\n" in result.text


@given(st.text(" \t\n\r\x85\u2028\ufeff#-:|'\"\\a0é😀"))
def test_any_text_is_written_as_it_was(text):
    assert yaml.load(dump({"args": [text]}), yaml.CSafeLoader) == {"args": [text]}


def test_a_warning_has_the_line_of_its_cause():
    text = text_of("pytorch_job").replace("value: INFO", "value: gpt-master-0")
    line = text[: text.index("gpt-master-0")].count("\n") + 1
    converted_text(text).warns(f"in.yaml:{line}: warning: PyTorchJob gpt: the host name gpt-master-0")


def test_a_repeated_key_is_reported():
    result = converted_text(SAMPLE.replace("  slotsPerWorker: 4\n", "  slotsPerWorker: 4\n  slotsPerWorker: 2\n"))
    assert result.spec["nprocPerNode"] == 2
    result.warns("in.yaml:6: warning: MPIJob allreduce: slotsPerWorker is given again below")


@pytest.mark.parametrize(
    ("document", "warning"),
    [
        (VALUE | {"apiVersion": "example.com/v1"}, "its apiVersion is not of kubeflow.org"),
        (VALUE | {"kind": "TFJob"}, "TFJob allreduce passes through unchanged: only a PyTorchJob, MPIJob"),
        ({"replicas": 2}, "it has no kind"),
    ],
)
def test_a_document_that_only_looks_convertible_is_reported(document, warning):
    result = converted(document, pytorch_job())
    assert result.documents[0] == document
    result.warns(warning)


@pytest.mark.parametrize("text", ["", "# nothing\n", yaml.dump(CONFIG_MAP)])
def test_a_file_without_a_job_is_reported(text):
    result = converted_text(text)
    assert result.text == text
    result.warns("there is no PyTorchJob, MPIJob, TrainJob, JobSet or HyperPodPyTorchJob to convert")


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (SAMPLE.replace("\n  ", "\n\t"), 4, "indent with spaces, not tabs"),
        (f"```yaml\n{SAMPLE}```\n", 1, "remove the lines with Markdown's ```"),
        (SAMPLE.replace("apiVersion: ", "apiVersion:\u00a0"), 1, "replace the no-break spaces"),
        ('// mine\n{\n  "kind": "MPIJob"\n}', 1, "remove the comment"),
        (SAMPLE.replace("allreduce", '"allreduce').replace('"8"', "8"), 4, "while scanning a quoted scalar"),
        (SAMPLE.replace("allreduce", "all\x00"), 4, "remove the control character"),
        (SAMPLE.replace("allreduce", "{{ .Values.name }}\n{{- end }}"), 4, "render it first"),
        (f"kind: A\n---\n{SAMPLE.replace('600', '*ttl')}", 10, "undefined alias"),
        ("&a [*a]", 1, "contains itself"),
        (SAMPLE.replace("replicas: 2", "replicas: two"), 22, 'replicas must be a whole number from 0 up, not "two"'),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_bad_input_is_refused_with_its_line_and_cause(text, line, cause):
    message = refusal_of(text)
    assert message.startswith(f"in.yaml:{line}: ") and cause in message
