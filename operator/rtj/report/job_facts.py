"""The labelled lines of `rtj status JOB` about progress, saves, size, goodput, retries, slow ranks and warnings."""

from collections.abc import Iterator

from rtj.api.model import Json, parse_time
from rtj.api.status import IncidentKind, JobStatus, Phase
from rtj.api.stragglers import Score, lowest
from rtj.report.job_state import Fact
from rtj.report.job_view import JobView
from rtj.text import duration, listing, local_time, plural, sentence

_MAX_LISTED = 3
_NOTABLE_SCORE = 0.9
_NOTABLE_SHARE = 0.005
_USES = {
    "kept": "training",
    "redone": "on steps that were lost",
    "waiting": "waiting for nodes",
    "starting": "starting",
    "noticing": "noticing faults",
    "restarting": "restarting",
    "saving": "saving",
    "loading": "loading",
    "slowed": "held up by slow ranks",
}
# The reasons of warning events whose content is in other lines already.
_COVERED_REASONS = {
    *IncidentKind,
    "Waiting",
    "PreemptionNotice",
    "SaveMissed",
    "StragglerFound",
    "StragglersUnseen",
    "Shrunk",
    "NodeQuarantined",
    "NodeSick",
    "BackingOff",
    "PodsReleased",
    "MoveDidNotHelp",
}


def facts(view: JobView) -> list[Fact]:
    """Return the lines that apply to the job, in the order in which they are printed."""
    status = view.status
    found = [
        ("Progress", progress(view)),
        ("Saved", _saved(view)),
        ("Size", _size(view)),
        ("Goodput", _goodput(status)),
        ("Time", _time(status)),
        ("Retries", _retries(view)),
        *_slow_ranks(view),
        ("Avoiding", _avoided(view)),
        *_warnings(view),
    ]
    return [(label, text) for label, text in found if text]


def seconds_left(status: JobStatus) -> float | None:
    """Estimate the training time left, from the healthy step time and the share that saves have taken so far."""
    step_seconds, seconds = status.goodput_inputs.step_seconds, status.seconds
    if status.is_over or status.step is None or not status.total_steps or not step_seconds:
        return None
    saving = min(1.0, seconds.saving / seconds.kept) if seconds and seconds.kept > 0 else 0.0
    return max(0, status.total_steps - status.step) * step_seconds * (1 + saving)


def progress(view: JobView) -> str:
    status = view.status
    if status.step is None:
        has_run = status.phase is Phase.RUNNING and not status.finished
        return (
            "No steps seen. rtj counts those of a torch optimizer, of `Training` or of a framework's callback."
            * has_run
        )
    if status.steps_from_optimizer:
        doubt = " rtj can't tell whether the script resumed, or began again." * (status.attempt > 1)
        return f"{plural(status.step, 'step')} of the optimizer since the ranks last started.{doubt}"
    text = f"Step {status.step:,}"
    if status.total_steps:
        text += f" of {status.total_steps:,} ({min(100, 100 * status.step // status.total_steps)}%)"
    if status.goodput_inputs.step_seconds:
        text += f", {duration(status.goodput_inputs.step_seconds)} a step"
    if left := seconds_left(status):
        left = round(left / 60) * 60 if left > 180 else left
        return f"{text}. About {duration(left)} {'left' if status.phase is Phase.RUNNING else 'of training left'}."
    return f"{text}."


def _saved(view: JobView) -> str:
    status, path = view.status, view.job.spec.checkpoint.path
    if not status.has_training:
        return ""
    if status.checkpoint_step:
        text = f"Step {status.checkpoint_step:,}{f', in {path}' if path else ''}."
    else:
        text = (
            ("No checkpoint." if status.is_over else "No checkpoint yet.")
            if path
            else "Nothing: spec.checkpoint.path is not set."
        )
    if status.stored_snapshot_step:
        text += f" A snapshot of step {status.stored_snapshot_step:,} on the checkpoint volume."
    if status.snapshot_steps and status.live:
        text += f" A snapshot in memory every {plural(status.snapshot_steps, 'step').removeprefix('1 ')}."
    return text


def _size(view: JobView) -> str:
    status, spec = view.status, view.job.spec
    size = status.current.size if status.current and (status.live or status.is_over) else spec.replicas
    text = plural(size, "pod") if size >= spec.replicas else f"{size:,} of its {spec.replicas:,} pods"
    if gpus := sum(number for name, number in spec.devices.items() if name.endswith("/gpu")):
        text += f", {plural(size * gpus, 'GPU')}"
    if spec.spares and status.spares is not None and not status.is_over:
        text += f", and {status.spares} of {plural(spec.spares, 'spare')} warm"
    if not (status.live or status.is_over or status.finished):
        return f"It asks for {text}."
    grows = status.live and status.live.wanted and size < spec.replicas
    return f"{text}.{' It grows when more pods are warm.' if grows else ''}"


def _goodput(status: JobStatus) -> str:
    if status.goodput is None:
        return ""
    return f"{status.goodput:.0%}: the share of its time that went into steps that were kept, at full speed."


def _time(status: JobStatus) -> str:
    spent = [(seconds, _USES[use]) for use, seconds in status.seconds or () if seconds >= 0.05]
    total = sum(seconds for seconds, _ in spent)
    parts = [
        f"{duration(seconds)} {use}"
        for seconds, use in sorted(spent, reverse=True)
        if seconds >= total * _NOTABLE_SHARE
    ]
    return f"{', '.join(parts)}." if parts and status.attempt else ""


def _retries(view: JobView) -> str:
    used, limit = view.status.restarts_counted, view.job.spec.run_policy.backoff_limit
    if not used or view.status.is_over:
        return ""
    outlook = "The next crash or hang fails the job, unless" if used >= limit else "It gets them back once"
    return f"{used} of {limit} used (backoffLimit). {outlook} it makes steady progress{' first' * (used >= limit)}."


def _slow_ranks(view: JobView) -> Iterator[Fact]:
    state = view.status.stragglers
    if not view.status.live:
        return
    scores = sorted(state.scores, key=lowest) if _has_fresh_scores(view) else []
    if notable := [each for each in scores if lowest(each) < _NOTABLE_SCORE][:_MAX_LISTED]:
        verdict = "" if state.suspects or state.workload else " That is too little, or too new, to count as slow."
        yield "Slowest", sentence("; ".join(map(_score, notable))) + verdict
    elif scores:
        yield "Slowest", f"None stands out: {_score(scores[0])}."
    slow = [f"{each.node} (rank {each.rank}, {'proven' if each.proven else 'suspected'})" for each in state.suspects]
    if slow:
        yield "Slow nodes", f"{listing(slow)}. {state.message or ''}".rstrip()
    elif state.message:
        yield "Slow nodes", state.message
    if state.workload:
        ranks = listing([str(each.rank) for each in state.workload])
        yield (
            "Uneven",
            f"Rank{'s' * (len(state.workload) > 1)} {ranks}: more work than the others, so no node is blamed.",
        )


def _has_fresh_scores(view: JobView) -> bool:
    """Return whether the scores are this attempt's. Older ones stay until the next report, and may name a lost node."""
    since = view.condition.last_transition_time if view.condition else 0.0
    is_settled = view.status.attempt == 1 or view.now > since + 2 * view.job.spec.stragglers.report_seconds
    return view.status.phase is Phase.RUNNING and is_settled


def _score(score: Score) -> str:
    whose = "the fastest rank's" if lowest(score) == score.relative else "its own best"
    return f"rank {score.rank} on {score.node} runs at {lowest(score):.0%} of {whose} speed in {score.section}"


def _avoided(view: JobView) -> str:
    ends = {each.node: end for each in view.status.strikes if (end := each.quarantined_until or 0) > view.now}
    nodes = [f"{node} until {local_time(end, view.now)}" for node, end in ends.items()]
    return f"{listing(nodes)}. `rtj nodes` says why." if nodes and not view.status.is_over else ""


def _warnings(view: JobView) -> Iterator[Fact]:
    """Yield the newest warning events that no other line covers, one for each reason."""
    covered = _COVERED_REASONS | {each.reason for each in view.status.conditions}
    newest = {
        each.get("reason"): each for each in sorted(view.warnings, key=_time_of) if each.get("reason") not in covered
    }
    for event in sorted(newest.values(), key=_time_of)[-_MAX_LISTED:]:
        message = event.get("message", "").partition("\n")[0]
        yield "Warning", f"{message} ({local_time(_time_of(event), view.now)})"


def _time_of(event: Json) -> float:
    return parse_time(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
