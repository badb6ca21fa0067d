"""A job whose ranks have weights of their own, as pipeline stages do, keeps its size whatever its spec says."""

from dataclasses import replace

from rtj.api import names
from rtj.api.spec import JobSpec
from rtj.api.status import FixedSize
from rtj.policy.decision import Decision
from rtj.policy.situation import Situation


def follow(situation: Situation, decision: Decision) -> Situation:
    """Return the situation with the size that the job can have."""
    status, spec = decision.status, situation.job.spec
    checkpoints = names.digest(spec.template_hash, spec.checkpoint.path, status.stages_done)
    is_as_begun = status.live is not None and status.template_hash == spec.template_hash
    if is_as_begun and any(each.fixes_size for each in situation.progresses(status.attempt)):
        status.fixed_size = status.fixed_size or FixedSize(replicas=status.replicas, checkpoints=checkpoints)
    if status.fixed_size and status.fixed_size.checkpoints != checkpoints:
        status.fixed_size = None
    if (fixed := status.fixed_size) is None or spec.sizes == [fixed.replicas]:
        return situation
    if fixed.refused != spec.replicas:
        fixed.refused = spec.replicas
        decision.warn(
            "SizeFixed",
            f"The job stays at {fixed.replicas} pod(s): it would not go on exactly at another size, as when its ranks "
            "have weights of their own. Shard them as DTensors, or start over with a new checkpoint path.",
        )
    spec = JobSpec.model_validate({**spec.to_json(), "replicas": fixed.replicas, "elasticPolicy": None})
    return replace(situation, job=replace(situation.job, spec=spec))
