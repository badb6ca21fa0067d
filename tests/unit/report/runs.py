"""Jobs and histories to report on, from the smallest to the largest."""

import math
import random

from rtj.api.history import (
    MAX_BANDS,
    MAX_FRAMES,
    MAX_INCIDENTS,
    MAX_POINTS,
    History,
    IncidentTotal,
    ProgressPoint,
    ScoreFrame,
)
from rtj.api.spec import JobSpec
from rtj.api.status import Action, Cause, Condition, Incident, IncidentKind, JobStatus, Phase, TimeBreakdown
from rtj.api.stragglers import Score
from rtj.cluster.jobs import Job
from rtj.report.html.page import render
from rtj.report.job_view import JobView

START = 1_790_000_000.0
HOUR, WEEK = 3600, 7 * 86400
HOSTILE = (
    "</pre></title></style></svg>\"'><script>alert(1)</script><img src=planted.png onerror=alert(2)>"
    "<link rel=stylesheet href=planted.css>{{ 7 * 7 }}&amp;"
)
TRACEBACK = "Traceback (most recent call last):\n" + 12 * (
    '  File "/opt/venv/lib/python3.11/site-packages/torch/nn/modules/module.py", line 1762, in _call_impl\n'
    "    return forward(*args)\n"
)
FAULTS = {
    IncidentKind.CRASH: (Cause.CODE, Action.RESTART, f"exited with code 1.\n{TRACEBACK}ValueError: the loss is nan"),
    IncidentKind.HANG: (Cause.UNKNOWN, Action.RESTART, f"has kept the others waiting for 300 s.\n{TRACEBACK}"),
    IncidentKind.PREEMPTION: (Cause.PREEMPTION, Action.REPLACE, "is about to lose its node."),
    IncidentKind.NODE_LOST: (Cause.NODE, Action.REPLACE, "is silent, and its peers can't reach it."),
    IncidentKind.NODE_UNHEALTHY: (Cause.NODE, Action.REPLACE, "has a GPU that reports Xid 79."),
    IncidentKind.STRAGGLER: (Cause.NODE, Action.REPLACE, "is slow in backward."),
    IncidentKind.RESCALE: (None, Action.RESTART, "has joined."),
}


def job_of(replicas=4, devices=None, spec=None, **status):
    limits = {"nvidia.com/gpu": 8} if devices is None else devices
    template = {"spec": {"containers": [{"name": "trainer", "resources": {"limits": limits}}]}}
    whole = JobSpec.model_validate({"replicas": replicas, "template": template, **(spec or {})})
    return Job("research", "gpt", "uid-1", whole, JobStatus(**status))


def running(age=HOUR, **more):
    return job_of(**{"phase": Phase.RUNNING, "attempt": 1, "start_time": START, "update_time": START + age, **more})


def condition(kind, message):
    return Condition(type=kind, status="True", reason="Reason", message=message, last_transition_time=START)


def incident(after, kind=IncidentKind.CRASH, rank=1, node="node2", **more):
    cause, action, what = FAULTS[kind]
    usual = {"cause": cause, "action": action, "message": f"Rank {rank} on {node} {what}", "downtime_seconds": 30.0}
    return Incident(time=START + after, kind=kind, rank=rank, node=node, **(usual | more))


def point(after, replicas=4, step=None):
    return ProgressPoint(time=START + after, attempt=1, replicas=replicas, step=step)


def frame(since, until, scores, ranks=None, node="node2", section="backward"):
    ranks, lowest = ranks or len(scores), min(each for each in scores if each >= 0)
    worst = Score(rank=scores.index(lowest) * ranks // len(scores), node=node, section=section, relative=lowest / 100)
    return ScoreFrame(since=START + since, until=START + until, ranks=ranks, scores=scores, worst=worst)


def page_of(job, history=None):
    return render(JobView(job, START, (job.status.update_time or START) + 60, history or History()))


def small():
    incidents = [
        incident(600, steps_lost=3, exit_code=1),
        incident(1500, IncidentKind.PREEMPTION, 2, "node3", steps_lost=0, downtime_seconds=12.0),
        incident(2700, IncidentKind.STRAGGLER, 3, "node4", section="backward", downtime_seconds=9.0),
    ]
    seconds = TimeBreakdown(
        kept=3240, starting=60, saving=40, noticing=2, restarting=45, loading=4, redone=9, slowed=200
    )
    job = running(replicas=4, step=900, total_steps=2000, goodput=0.89, seconds=seconds, incidents=incidents)
    job.status.replicas = 4
    points = [point(after, step=after // 4) for after in range(0, HOUR, 60)]
    frames = [frame(t, t + 50, [98, 95, 100, 45 if 2400 <= t < 2700 else 93]) for t in range(60, HOUR - 60, 60)]
    return job, History(points=points, frames=frames, incidents=incidents[:2])


def large(noise=4):
    """A week at 4,096 ranks, with a history that is full."""
    chance = random.Random(8)
    nodes = [f"ip-10-0-{number}-17.us-west-2.compute.internal" for number in range(60)]
    times = [chance.uniform(WEEK / 6, WEEK) for _ in range(MAX_INCIDENTS - 40)] + [WEEK / 2 + 90 * n for n in range(40)]
    incidents = [
        incident(
            after,
            chance.choices(list(FAULTS), [4, 1, 6, 2, 1, 1, 2])[0],
            chance.randrange(4096),
            chance.choice(nodes),
            downtime_seconds=round(chance.lognormvariate(4, 1), 2),
            steps_lost=chance.randrange(30),
        )
        for after in sorted(times)
    ]
    points, step = [], 0
    for index in range(MAX_POINTS):
        pods = 0 if 700 <= index < 730 else 384 if 300 <= index < 380 else 512
        step += 0 if 500 <= index < 506 else pods * 3
        points.append(point(index * WEEK / MAX_POINTS, pods, step))
    frames = []
    for index in (each for each in range(MAX_FRAMES) if not 67 <= each < 70):
        ranks = 3072 if 29 <= index < 36 else 4096
        scores = [max(0, 99 - math.floor(abs(chance.gauss(0, noise)))) for _ in range(MAX_BANDS)]
        scores[-8:] = [each * 85 // 100 for each in scores[-8:]]
        for band, first, last, score in ((37, 10, 14, 45), (90, 55, 56, 22), (5, 80, 95, 66)):
            scores[band] = score if first <= index < last else scores[band]
        since = index * WEEK / MAX_FRAMES
        frames.append(frame(since, since + WEEK / MAX_FRAMES - 10, scores, ranks, chance.choice(nodes)))
    earlier = [IncidentTotal(kind=kind, count=12 + len(kind), downtime_seconds=900) for kind in list(FAULTS)[:3]]
    seconds = TimeBreakdown(
        kept=530_000, starting=900, saving=6000, noticing=5000, restarting=14_000, loading=3000, redone=9000,
        slowed=11_000, waiting=7700,
    )  # fmt: skip
    spec = {"spares": 4, "elasticPolicy": {"minReplicas": 256}}
    job = running(WEEK, replicas=512, spec=spec, step=step, total_steps=2_000_000, goodput=0.871, seconds=seconds)
    job.status.replicas, job.status.incidents = 512, incidents[-20:]
    return job, History(points=points, frames=frames, incidents=incidents, earlier_incidents=earlier)


def hostile():
    """Markup, terminal controls and endless words, wherever a job can put text."""
    message = f"{HOSTILE}\n{HOSTILE}\n\x1b]0;title\x07\u202edesrever\x00\ud800 {'x' * 1000}"
    incidents = [
        incident(60 * number, kind, node=f"{HOSTILE}{'n' * 100}", section=HOSTILE, cause=Cause.NODE).model_copy(
            update={"message": message}
        )
        for number, kind in enumerate(IncidentKind, start=1)
    ]
    conditions = [condition("Failed", HOSTILE)]
    job = running(phase=Phase.FAILED, incidents=incidents, conditions=conditions, seconds=TimeBreakdown(kept=1))
    frames = [frame(10, 20, [50, 100], node=HOSTILE, section=f"{HOSTILE}\u202e")]
    return job, History(points=[point(0, step=0), point(60, step=5)], frames=frames)


def waiting():
    conditions = [condition("Waiting", "The job asks for 4 pods of 8 GPUs; 3 of 12 nodes fit: 9 are full.")]
    return running(
        phase=Phase.PENDING, attempt=0, conditions=conditions, seconds=TimeBreakdown(waiting=HOUR)
    ), History()


def without_steps():
    job = running(devices={}, seconds=TimeBreakdown(kept=3500, starting=100), incidents=[incident(900)])
    return job, History(points=[point(0), point(HOUR)])


def without_history():
    job, _ = small()
    job.status.stragglers.scores = [Score(rank=3, node="node4", section="backward", relative=0.5, individual=0.9)]
    return job, History()


def unseen():
    return job_of(), History()
