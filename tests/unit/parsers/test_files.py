"""Kubeconfigs, recorded timings, and the chart's tables."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rtj.cli import stragglers
from rtj.cluster.error_patterns import ErrorPatternTable
from rtj.cluster.signals import NodeSignal, SignalKind, SignalTable
from rtj.cluster.tables import TableError
from rtj.errors import RtjError
from rtj.kube import kubeconfig, protocol, sync_client
from rtj.policy.assessment import Thresholds
from rtj.policy.stragglers.detector import replay
from tests.fuzzing import garbled, mutated, seeded, spliced

KUBECONFIG = {
    "current-context": "c",
    "clusters": [{"name": "k", "cluster": {"server": "https://127.0.0.1:1", "insecure-skip-tls-verify": True}}],
    "users": [{"name": "u", "user": {"token": "hidden", "as": "ada", "as-groups": ["team"]}}],
    "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u", "namespace": "n"}}],
}
TRACE = "step,rank,node,seconds\n" + "".join(f"{step},{rank},n{rank},1.5\n" for step in range(4) for rank in range(3))
PATTERN = {"patterns": ["a+b"], "exitCodes": [3], "role": "Culprit", "cause": "Node", "advice": "None."}
SIGNAL = {"kind": "Event", "keys": ["k"], "value": ".*", "text": "a", "harmlessXids": [13], "meaning": "Deadline"}
SHIPPED_SIGNALS, SHIPPED_PATTERNS = SignalTable(), ErrorPatternTable()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "input"


@seeded(60)
@given(text=mutated(KUBECONFIG).map(json.dumps) | garbled(json.dumps(KUBECONFIG), "[", "&a ", "*a", "!!int "))
@example(text=json.dumps(KUBECONFIG).replace('"name": "u"', '"name": null'))
@example(text=json.dumps(KUBECONFIG | {"contexts": "c"}))
@example(text=json.dumps(KUBECONFIG).replace('"namespace": "n"', '"namespace": 7'))
@example(text=json.dumps(KUBECONFIG).replace('["team"]', "7"))
def test_any_kubeconfig_gives_a_connection_or_a_sentence_without_its_token(file, text):
    file.write_text(text)
    try:
        cluster = sync_client.connect(None, None, str(file))  # which sends nothing
        assert cluster.within(protocol.PODS) and kubeconfig.context_names(str(file))
    except RtjError as error:
        assert "hidden" not in str(error)


@seeded(20)
@given(
    steps=st.lists(st.dictionaries(st.integers(0, 9999), st.floats(1e-9, 1e9), min_size=1, max_size=3), min_size=1),
    form=st.sampled_from([",.", ";,", "\t.", "|,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_timings_come_back(file, steps, form, encoding):
    rows = [(index, rank, "nœud", seconds) for index, step in enumerate(steps) for rank, seconds in step.items()]
    lines = [form[0].join(map(str, row)).replace(".", form[1]) for row in [("step", "rank", "node", "seconds"), *rows]]
    file.write_text("\r\n".join(lines), encoding=encoding)
    assert [*stragglers.read_steps(file)] == [{rank: ("nœud", each) for rank, each in step.items()} for step in steps]


@seeded(50)
@given(data=garbled(TRACE, ",", ";", '"', "\n", ".", "e308", "e-320", "_").map(str.encode) | st.binary(max_size=9))
@example(data=TRACE.replace("n1,1.5", "n1,1e308").replace("n2,1.5", "n2,5e-324").encode())
def test_any_trace_is_judged_or_refused_with_its_line(file, data):
    file.write_bytes(data)
    try:
        steps = stragglers.read_steps(file)
    except stragglers.BadTimingsError as error:
        assert ", line " in str(error)
    else:
        assert stragglers.as_text(replay(steps, Thresholds(0.7, 0.7)), steps)


@seeded(20)
@given(rows=mutated({"new": PATTERN}), pattern=spliced("(", ")", "[", "a", "+", "*", "{", "}", "|", "\\", "(?"))
@example(rows={}, pattern="a{99999999999}")
@example(rows={}, pattern="(" * 2000 + ")" * 2000)
@example(rows={"killed": None}, pattern="")
def test_any_error_pattern_is_usable_or_is_named(rows, pattern):
    for overrides in (rows, {"new": {**PATTERN, "patterns": [pattern]}}):
        try:
            assert ErrorPatternTable(overrides).classify(1, "aab")
        except TableError as error:
            assert "the chart's value errorPatterns." in str(error)


@seeded(20)
@given(rows=mutated({"new": SIGNAL}))
def test_any_signal_is_usable_or_is_named(rows):
    try:
        SignalTable(rows).classify([NodeSignal(SignalKind.EVENT, "k", text="a Xid 79")])
    except TableError as error:
        assert "the chart's value signals.new" in str(error)


@seeded(30)
@given(text=spliced("Xid ", "(PCI:0): ", "13", "79", ", ", "Traceback (most recent call last)", "MemoryError"))
@example(text="Xid " + "9" * 5000)
def test_the_shipped_tables_read_any_text(text):
    SHIPPED_SIGNALS.classify(NodeSignal(row.kind, row.keys[0], "True", text) for row in SHIPPED_SIGNALS.rows.values())
    assert SHIPPED_PATTERNS.classify(None, text)
