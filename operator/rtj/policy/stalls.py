"""What the pods' pulses say together of a job in which no step or collective finishes. `hangs.py` judges it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from rtj.cluster.pods import Pod
from rtj.policy.members import Members
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.heartbeat import Activity, Heartbeat, RankState
from trainer_sidecar.protocol.pod import Run


@dataclass(frozen=True)
class Rank:
    pod: Pod
    state: RankState
    quiet_seconds: float  # of its pod

    @property
    def still_seconds(self) -> float:
        """For a rank that waits or is stalled: how long nothing has moved."""
        return self.state.stalled_seconds or self.quiet_seconds - self.state.waiting_from


@dataclass(frozen=True)
class Stall:
    runs: Sequence[Run | None]  # of the members that are heard
    live: Sequence[tuple[Pod, Heartbeat]]
    hears_all: bool

    @classmethod
    def of(cls, situation: Situation, attempt: int, members: Members) -> Self | None:
        runs = [(pod, situation.run(pod, attempt)) for pod in members if pod and situation.is_heard(pod)]
        live = [(pod, run.pulse) for pod, run in runs if run and run.alive and run.pulse]
        return cls([run for _, run in runs], live, len(runs) == len(members)) if live else None

    @cached_property
    def pulses(self) -> list[Heartbeat]:
        return [pulse for _, pulse in self.live]

    @cached_property
    def ranks(self) -> list[Rank]:
        fresh = ((pod, pulse) for pod, pulse in self.live if not pulse.stale_seconds)
        return [Rank(pod, state, pulse.quiet_seconds) for pod, pulse in fresh for state in pulse.ranks]

    @cached_property
    def awaited(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.state.is_awaited]

    @cached_property
    def stalled(self) -> list[Rank]:
        """The ranks whose GPU is stuck, or else is in a collective that can't be seen."""
        return [rank for rank in self.ranks if rank.state.stalled_seconds]

    @cached_property
    def quiet(self) -> float:
        return min(pulse.quiet_seconds for pulse in self.pulses)

    @property
    def steps(self) -> int:
        return max(pulse.steps for pulse in self.pulses)

    @property
    def is_told_by_all(self) -> bool:
        """A pod that tells nothing of its ranks may be the one at work."""
        return all(run and run.started_at is not None and (run.pulse or not run.alive) for run in self.runs)

    @cached_property
    def sees_all(self) -> bool:
        return self.hears_all and all(pulse.ranks and not pulse.stale_seconds for pulse in self.pulses)

    @property
    def has_outside_ranks(self) -> bool:
        """Whether the process group has ranks that no pod reports, such as an inference server's."""
        pulses = [run.pulse for run in self.runs if run and run.pulse]
        return sum(pulse.joined_ranks for pulse in pulses) < max(pulse.world_size for pulse in pulses)

    @property
    def someone_waits(self) -> bool:
        return any(rank.state.waiting for rank in self.ranks)

    @property
    def is_starting(self) -> bool:
        return any(pulse.activity is Activity.STARTING for pulse in self.pulses)

    @cached_property
    def loop_seconds(self) -> float | None:
        """How long the training loop has been quiet, or None if the job is outside it.

        Ranks that have gone on to a save, and only wait there for one that has not, leave the job in the loop.
        """
        outside = [pulse for pulse in self.pulses if pulse.activity is not Activity.STEPPING]
        has_exits = not all(run and run.alive for run in self.runs)
        if has_exits or any(pulse.stale_seconds or not pulse.ranks for pulse in outside):
            return None
        ahead = [(pulse, state) for pulse in outside for state in pulse.ranks if not state.in_loop]
        is_any_inside = len(outside) < len(self.pulses) or any(rank.state.in_loop for rank in self.ranks)
        if not (is_any_inside and all(state.waiting for _, state in ahead)):
            return None
        return min([self.quiet, *(pulse.quiet_seconds - state.waiting_from for pulse, state in ahead)])

    @property
    def jam_seconds(self) -> float:
        """For how long every rank has been in a collective, or on a stuck GPU, with nothing moving."""
        if not self.sees_all or self.awaited or any(rank.state.may_go_on for rank in self.ranks):
            return 0.0
        return min(self.quiet, *(rank.still_seconds for rank in self.ranks))

    @property
    def idle_seconds(self) -> float:
        """For how long no rank has worked, or gone from one wait to another."""
        if not self.sees_all:
            return 0.0
        if not self.awaited:
            occupied = [rank.state.idle_seconds for rank in self.ranks if rank.state.may_go_on]
            return min(self.quiet, *(rank.still_seconds for rank in self.ranks), *occupied)
        stalls = [rank.state.stalled_seconds for rank in self.stalled]
        return min(self.quiet, *(rank.state.idle_seconds for rank in self.awaited), *stalls)

    @property
    def held_up_seconds(self) -> float:
        """Ranks that work while nobody waits for them are never taken for hung."""
        return self.quiet if self.someone_waits else self.idle_seconds
