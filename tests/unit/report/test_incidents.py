"""The explanations of incidents. Most incidents here come from the real policy, whose messages `explain` must parse."""

import itertools

import pytest

from rtj.api.status import Action, Cause, Incident, IncidentKind
from rtj.report.incidents import explain
from tests.unit.policy.simulation import VICTIM, Simulation


def test_every_kind_cause_and_action_has_whole_sentences():
    for kind, cause, action, seconds in itertools.product(IncidentKind, [None, *Cause], Action, [None, 3.0]):
        explanation = explain(
            Incident(time=0, kind=kind, cause=cause, action=action, message="M.", downtime_seconds=seconds)
        )
        assert explanation.title and explanation.culprit
        assert all(
            each.endswith(".") and "None" not in each
            for each in (explanation.fault, explanation.action, explanation.cost)
        )


@pytest.mark.parametrize(
    ("code", "tail", "title", "culprit", "advice"),
    [
        (1, "Traceback (most recent call last):\nValueError: bad", "Script error", "the script", "Fix the error"),
        (137, "KeyError: survived", "Killed rank", "unknown", "OOM kill"),
        (1, "torch.OutOfMemoryError: CUDA out of memory.", "Memory shortage", "the job's memory", "batch size"),
        (127, "rtj: can't run pyton: No such file", "Script error", "the command", "against the image"),
        (1, VICTIM, "Lost connection", "unknown", "network"),
        (1, "RuntimeError: ncclSystemError", "Crash", "unknown", "suspect the node"),
        (1, "RuntimeError: uncorrectable ECC error", "Faulty node", "{node}", "looked at"),
    ],
)
def test_crashes(code, tail, title, culprit, advice):
    sim = Simulation.training()
    node = sim.pod(1).node
    sim.exit(sim.pod(1), code, tail)
    sim.wait(6)
    explanation = explain(sim.status.incidents[0])
    assert (explanation.title, explanation.culprit, explanation.evidence) == (title, culprit.format(node=node), tail)
    assert advice in explanation.advice
    assert (tail.splitlines()[-1] in explanation.what) == (code == 1)


def test_the_tense_and_the_cost_follow_the_recovery():
    sim = Simulation.training()
    sim.crash()
    explanation = explain(sim.status.incidents[0])
    assert explanation.action.startswith("rtj is restarting all ranks") and explanation.cost == "Not known yet."
    sim.step()
    explanation = explain(sim.status.incidents[0])
    assert explanation.action == "rtj restarted all ranks in the same pods. That counts against the job's backoffLimit."
    assert explanation.cost == "1 s without training, and 10 steps to do again."


def test_a_preemption_reports_its_save():
    sim = Simulation.training()
    sim.taint(sim.pod(1))
    sim.reconcile()
    sim.warm_up()
    sim.save_and_stop()
    sim.reconcile()
    sim.step()
    explanation = explain(sim.status.incidents[0])
    assert explanation.fault.startswith("Not the job's") and "saved" not in explanation.what
    assert (
        explanation.action.startswith("All ranks saved at step 10. rtj replaced the pod")
        and "not count" in explanation.action
    )
    assert explanation.cost.endswith("no step lost.")


def test_a_hang_names_the_rank_and_keeps_its_stack():
    sim = Simulation.training()
    sim.deadlock(600, culprit=2)
    explanation = explain(sim.status.incidents[0])
    assert (explanation.culprit, explanation.evidence) == ("rank 2", '  File "train.py", line 2, in <module>')
    assert explanation.what.endswith("2 ranks wait for it.")


def test_a_stragglers_plan_is_replaced_by_its_result():
    what, plan = "Rank 1 on n3 runs at 28% of its earlier speed in forward.", "It moves once a pod is warm there."
    fields = {"kind": "Straggler", "cause": "Node", "node": "n3", "action": "Replace"}
    incident = Incident(time=0, message=f"{what} {plan}", **fields)
    assert (explain(incident).what, explain(incident).action, explain(incident).culprit) == (what, plan, "n3")
    incident.message += " Rank 1 is no longer slow."
    incident.step_seconds_before, incident.downtime_seconds = 0.2, 2.0
    assert explain(incident).action == "rtj moved it to another node. Rank 1 is no longer slow."
