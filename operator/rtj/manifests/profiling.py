"""What is wrong or unwise in `spec.profiling`."""

import fnmatch
import re
from collections import Counter

from rtj.api.spec import JobSpec
from rtj.cluster.volumes import problem_with_folder
from trainer_sidecar.protocol.profiling import breaks_the_rank, long_flag, worker_name

_FLAG = re.compile(r"-{0,2}[a-z][a-z0-9-]{0,63}")
_MOST_RANKS_TRIED = 16_384  # a warning is not worth more of the shared operator's time


def errors_in_profiling(spec: JobSpec) -> list[str]:
    profiling, errors = spec.profiling, []
    # The API server refuses these two, but it never sees the cluster's defaults.
    if (profiling.workers is None) != (profiling.steps is None):
        errors.append("spec.profiling: workers and steps must be set together")
    if profiling.steps and profiling.steps.stop <= profiling.steps.start:
        errors.append("spec.profiling.steps: stop must be greater than start")
    for name, value in profiling.options.items():
        if not _FLAG.fullmatch(name) or "\0" in value:
            errors.append(f"spec.profiling.options: {name[:80]!r} is no flag of nsys with its value, as trace: cuda is")
        elif breaks_the_rank(name, value):
            errors.append(f"spec.profiling.options.{name}: with this, nsys would break off the rank's training")
    return errors


def warnings_about_profiling(spec: JobSpec) -> list[str]:
    profiling, ranks = spec.profiling, spec.replicas * spec.ranks_per_pod
    if not profiling.workers:
        return []
    workers = [worker_name(rank) for rank in range(ranks)] if ranks <= _MOST_RANKS_TRIED else []
    warnings = [
        f"spec.profiling.workers: {pattern} matches none of {worker_name(0)} to {worker_name(ranks - 1)}"
        for pattern in profiling.workers
        if workers and not any(map(re.compile(fnmatch.translate(pattern)).match, workers))
    ]
    spellings = Counter(map(long_flag, profiling.options))
    warnings += [f"spec.profiling.options names {flag} twice" for flag, count in spellings.items() if count > 1]
    folder = profiling.folder(spec.checkpoint.path)
    if problem := problem_with_folder(spec, folder, "traces"):
        warnings.append(f"the folder for traces, {folder}, {problem}; set spec.profiling.path to one on a volume")
    return warnings
