"""What `rtj status JOB` prints, for statuses that the real policy wrote."""

from dataclasses import replace

from rtj.api.status import Condition, TimeBreakdown
from rtj.api.stragglers import Score, Suspect
from rtj.report import job_facts, status_text
from rtj.report.job_view import JobView
from tests.unit.policy.simulation import Simulation


def view_of(sim, **more):
    return JobView(sim.observed().job, 1_000_000.0, sim.now, **more)


def text_of(view, **options):
    return "\n".join(" ".join(line.text.split()) for line in status_text.job_lines(view, **options))


def crash(sim, times=1):
    for _ in range(times):
        sim.crash()
        sim.step(12)


def test_many_incidents_are_summed_up_and_only_the_last_are_explained():
    sim = Simulation.training(runPolicy={"backoffLimit": 9})
    crash(sim, 7)
    text = text_of(view_of(sim))
    assert "7 incidents: 7 killed ranks. In all they cost 7.1 s without training, and 82 steps to do again." in text
    assert "Whose fault: unknown (7)." in text
    assert "Retries: 7 of 9 used" in text
    assert [text.count("Fault:"), text_of(view_of(sim), full=True).count("Fault:")] == [5, 7]


def test_time_left_allows_for_saves():
    sim = Simulation.training()
    sim.report_run(sim.pod(0), progress=replace(sim.run(sim.pod(0)).progress, last_step=1000))
    sim.step(10)
    sim.status.step, sim.status.seconds = 400, TimeBreakdown(kept=400, saving=40)
    assert job_facts.progress(view_of(sim)) == "Step 400 of 1,000 (40%), 1 s a step. About 11 min left."


def test_a_long_time_without_a_step_is_mentioned():
    sim = Simulation.training()
    assert "No step has finished" not in text_of(view_of(sim))
    sim.wait(130)
    assert "No step has finished for 2 min" in text_of(view_of(sim))


def test_slow_ranks_are_named_but_not_by_the_scores_of_an_attempt_that_is_over():
    sim = Simulation.training()
    sim.status.stragglers.scores = [Score(rank=2, node="node7", section="forward", relative=0.4, individual=0.9)]
    sim.status.stragglers.suspects = [Suspect(rank=2, node="node7", section="forward", proven=True)]
    text = text_of(view_of(sim))
    assert "Slowest: Rank 2 on node7 runs at 40% of the fastest rank's speed in forward.\n" in text
    assert "Slow nodes: node7 (rank 2, proven)." in text
    crash(sim)
    assert "Slowest" not in text_of(view_of(sim))


def test_a_failed_job_says_why_and_how_to_go_on():
    sim = Simulation.training(runPolicy={"backoffLimit": 0})
    sim.save()
    sim.exit(sim.pod(1), 1, "Traceback:\nValueError: bad")
    sim.reconcile()
    why, remedy = text_of(view_of(sim)).splitlines()[1:3]
    assert why.startswith("Why: The job crashed with its 0 restarts used up. Rank 1 on") and "ValueError: bad" in why
    assert "`kubectl delete rtj job -n ns`" in remedy and remedy.endswith("the checkpoint of step 10.")


def test_waiting_suspension_and_a_missing_operator_are_explained():
    sim = Simulation()
    assert "rtj doctor" in text_of(replace(view_of(sim), now=sim.now + 60))
    sim.reconcile()
    waiting = Condition(type="Waiting", status="True", reason="NeverFits", message="Add nodes.", last_transition_time=0)
    sim.status.conditions.insert(0, waiting)
    assert text_of(view_of(sim)).splitlines()[1] == "Waiting: Add nodes."
    sim.spec["suspend"] = True
    sim.reconcile()
    assert "`rtj resume job -n ns`" in text_of(view_of(sim))
    sim = Simulation.training()
    assert "This status is 1 h old" in text_of(replace(view_of(sim), now=sim.status.update_time + 3600))


def test_a_pipe_gets_an_incident_once_its_cost_is_known():
    sim = Simulation.training()
    views = [view_of(sim)]
    for change in (sim.crash, sim.step, sim.reconcile):
        change()
        views.append(view_of(sim))
    during, after, quiet = (
        "\n".join(line.text for line in status_text.change_lines(*views[n : n + 2])) for n in range(3)
    )
    assert "Restarting." in during and "Cost:" not in during
    assert "Cost:" in after and quiet == ""


def test_incidents_are_matched_to_attempts_also_across_a_suspension():
    sim = Simulation.training()
    crash(sim)
    sim.spec["suspend"] = True
    sim.reconcile()
    sim.save_and_stop()
    sim.reconcile()
    for pod in list(sim.pods.values()):
        sim.remove(pod)
    sim.spec["suspend"] = False
    sim.reconcile()
    sim.warm_up()
    sim.step(3)
    sim.power_off(sim.pod(1))
    sim.wait(20)
    assert (sim.status.attempt, view_of(sim).attempts) == (3, [1, 3])
    sim.warm_up()
    assert (sim.status.attempt, view_of(sim).attempts) == (4, [1, 3])
