"""A synthetic job under the policy of a running one, swap test included.

It has one pod to a node. Nothing is replaced, so that a faulty node is still there to be counted at the end.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from benchmarks.stragglers import traces
from rtj.api.status import JobStatus
from rtj.api.stragglers import Move, StragglerAction, StragglerPolicy
from rtj.policy.assessment import Assessment
from rtj.policy.decision import Decision
from rtj.policy.stragglers import mitigation, reporting, verification
from rtj.policy.stragglers.detector import WHOLE_STEP, RankInterval
from rtj.policy.stragglers.mitigation import ROUNDS_TO_ACT
from rtj.policy.stragglers.scorer import PodTimings, StragglerScorer
from trainer_sidecar.protocol.timings import RankTimings, Timings

_COST_SHARE = 2 * 60 / 3600  # a swap and a move of a minute each, against the hour that a gain is counted over


@dataclass
class Outcome:
    named: list[set[str]] = field(default_factory=list)  # after each report
    swaps: int = 0


def run(job: traces.Job) -> Outcome:
    scorer, decision, outcome = StragglerScorer(), Decision(JobStatus(attempt=1)), Outcome()
    status = decision.status
    for reports in job.reports():
        assessment = scorer.assess(status.attempt, _entries(job, reports), StragglerPolicy())
        assert assessment
        if assessment.rounds >= ROUNDS_TO_ACT:
            reporting.update_slow_ranks(decision, assessment, verification.verify_move(decision, assessment))
            if status.stragglers.move is None and (move := _swap_to_try(job, status, assessment)):
                job.swap(move.node_rank, move.partner)
                status.stragglers.move = move
                status.attempt += 1
                outcome.swaps += 1
        outcome.named.append({suspect.node for suspect in status.stragglers.suspects})
    return outcome


def _entries(job: traces.Job, reports: dict[int, RankInterval]) -> list[PodTimings]:
    step_seconds = max(report.seconds[WHOLE_STEP] for report in reports.values())
    pods = defaultdict(list)
    for rank, report in reports.items():
        timings = RankTimings(rank, report.steps, step_seconds, report.seconds[WHOLE_STEP], dict(report.seconds))
        pods[report.node, rank // job.per_node].append(timings)
    return [PodTimings(node, node_rank, Timings(0, 0, tuple(ranks))) for (node, node_rank), ranks in pods.items()]


def _swap_to_try(job: traces.Job, status: JobStatus, assessment: Assessment) -> Move | None:
    state = status.stragglers
    slow = mitigation.next_candidate(state, assessment)
    if slow is None or any(each.proven for each in state.suspects) or mitigation.reason_to_give_up(state, proven=False):
        return None
    nodes = {rank // job.per_node: job.node(rank) for rank in range(0, job.ranks, job.per_node)}
    node_rank = assessment.node_ranks[slow.rank]
    partner = mitigation.swap_partner(node_rank, nodes, assessment.verdict)
    if (
        partner is None
        or mitigation.seconds_saved_per_step(assessment, slow.node) <= _COST_SHARE * assessment.step_seconds
    ):
        return None
    return Move(
        rank=slow.rank,
        node=slow.node,
        section=slow.section,
        action=StragglerAction.RESTART,
        node_rank=node_rank,
        proven=False,
        attempt=status.attempt,
        partner=partner,
        before=verification.baseline(assessment, slow),
    )
