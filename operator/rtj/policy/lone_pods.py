"""Pods of one job that each train alone, as under a launcher that knows only its own machine."""

from rtj.api.status import JobStatus
from rtj.policy.fault import Defeat
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.launching import Kind

_SECONDS_TO_JOIN = 30.0  # a script may try out its model before it forms its group


def find(situation: Situation, status: JobStatus, has_finished: bool) -> Defeat | None:
    launcher, live = situation.job.spec.launcher, status.live
    if live is None or live.size == 1 or launcher.independent_pods or launcher.kind in (Kind.MPI, Kind.XLA):
        return None
    pulses = situation.pulses(status.attempt)
    spans = [each.last_step_at - each.first_step_at for each in pulses if each.first_step_at and each.last_step_at]
    if len(spans) < live.size or any(each.spans_pods for each in pulses):
        return None
    if not has_finished and min(spans) < _SECONDS_TO_JOIN:
        return None
    size = max(each.world_size for each in pulses)
    groups = f"its process group has only its own {size} rank(s)" if size else "its ranks form no process group"
    return Defeat(
        "PodsTrainAlone",
        f"Each of the {live.size} pods trains alone: {groups}. Start the script with python or torchrun, and have it "
        "use WORLD_SIZE, as with Lightning's num_nodes. If the pods are meant to train apart, set "
        "spec.launcher.independentPods: true.",
    )
