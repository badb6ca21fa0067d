"""What `rtj convert` and `rtj doctor -f` read."""

import json

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from rtj.cli.doctor import manifests
from rtj.convert import BadManifestError, Source, convert, documents, draft
from rtj.errors import RtjError
from tests.fuzzing import garbled, mutated, seeded, spliced
from tests.packages import REPOSITORY
from tests.unit.convert.converting import SAMPLES, container_of, converted, load, pytorch_job, roles_of, text_of

NAMES = sorted(path.stem for path in SAMPLES.iterdir())
YAML = (
    ": ",
    "\n",
    "  ",
    "- ",
    "&a ",
    "*a",
    "<<: ",
    "? ",
    "[",
    "]",
    "{",
    "}",
    '"',
    "|",
    "#",
    "---\n",
    "...\n",
    "0x",
    "0b",
)
TAGS = ("!!int ", "!!float ", "!!bool ", "!!binary ", "!!set ", "!!omap ", "!!map ", "!!seq ", "!x ", ".inf", "\\ud800")
SHELL = spliced(
    *("torchrun ", "hyperpodrun ", "mpirun ", "python ", "-m ", "sh -c ", "train.py ", "--standalone ", "--nnodes="),
    *("--max-restarts=", "--nproc_per_node ", "--server-port ", "--pre-train-script=", "-H ", "1:4 ", "2 ", "$(N)"),
    *("\\\n", "\n", "'", '"', "; ", "# "),
)
VALUES = st.recursive(
    st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", max_size=2), inner, max_size=3),
    max_leaves=6,
)


def assert_converted_or_refused(text):
    try:
        conversion = convert([Source("in.yaml", text)])
    except BadManifestError as error:
        assert str(error).startswith("in.yaml:")
    else:
        documents.read(Source("out.yaml", conversion.text.encode().decode()))


@seeded(15)
@given(values=st.lists(st.dictionaries(st.just("a"), VALUES), max_size=3), as_json=st.booleans())
def test_documents_come_back(values, as_json):
    text = "\n".join(map(json.dumps, values)) if as_json else yaml.safe_dump_all(values, default_style='"')
    assert [each.value for each in documents.read(Source("in", text))] == values


@seeded(60)
@given(text=spliced(*YAML, *TAGS, "kind: List\nitems: ", "a: ") | garbled(text_of("mpi_job"), *YAML, *TAGS))
@example(text="!!set ")
@example(text="!!timestamp [a]")
@example(text="!!merge [a]: a")
def test_any_text_is_converted_or_refused_with_its_line(text):
    assert_converted_or_refused(text)


@pytest.mark.parametrize("name", NAMES)
@seeded(20)
@given(data=st.data())
def test_any_value_in_any_field_is_converted_or_refused_with_its_line(name, data):
    assert_converted_or_refused("\n".join(map(json.dumps, data.draw(mutated(load(name))))))


@seeded(30)
@given(words=st.lists(SHELL, min_size=1, max_size=3), name=st.sampled_from(["mpi_job", "hyperpod_job", None]))
@example(words=["torchrun --max-restarts=" + "9" * 5000], name=None)
@example(words=["torchrun --nnodes=1:" + "9" * 5000], name=None)
def test_any_command_line_is_converted(words, name):
    job = load(name)[0] if name else pytorch_job()
    for role in job["spec"].get("replicaSpecs") or roles_of(job).values():
        container_of(role).update(command=words[:1], args=words[1:])
    assert converted(job).trainer["command"]


@seeded(20)
@given(value=st.text("09:$(N)a", min_size=1), spelling=st.sampled_from("-_"), joint=st.sampled_from("= \n"))
def test_an_option_of_torchrun_is_found_however_it_is_spelled(value, spelling, joint):
    assert (
        draft.torchrun_option(f"x --max-restarts=0; torchrun --max{spelling}restarts{joint}{value} a", "max-restarts")
        == value
    )


@seeded(40)
@given(text=garbled((REPOSITORY / "examples/first/job.yaml").read_text(), *YAML, *TAGS))
def test_doctor_makes_json_of_any_text_or_refuses_it(text):
    try:
        json.dumps([each.body for each in manifests.parse([Source("in.yaml", text)]).jobs], allow_nan=False)
    except RtjError as error:
        assert "in.yaml" in str(error)
