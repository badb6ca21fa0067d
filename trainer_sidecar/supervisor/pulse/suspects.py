"""Chooses the ranks and stacks that a report has room for. Pure."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from trainer_sidecar.protocol.pulse import RankState
from trainer_sidecar.protocol.wire import encode

_MAX_BYTES = 64 * 1024
_MAX_STACKS = 2


def shortlist(ranks: Collection[RankState]) -> tuple[RankState, ...]:
    """Return, by rank, the likeliest culprits that fit. One that waits is kept too, as the evidence against them."""
    furthest: dict[str, int] = {}
    for state in ranks:
        for sequence in state.sequences:
            furthest[sequence.group] = max(furthest.get(sequence.group, 0), sequence.queued)

    def innocence(state: RankState) -> tuple[float, ...]:
        behind = sum(furthest[sequence.group] - sequence.queued for sequence in state.sequences)
        idle = 0 if state.waiting else round(state.idle_seconds)
        proofs = -state.stopped_seconds, -state.failed_seconds, -state.blocked_seconds, not state.stalled_seconds
        # Of ranks that wait, the ones that may yet move must not be left out.
        return *proofs, state.waiting, not state.may_go_on, -idle, -behind, -state.waiting_from, state.rank

    ordered = sorted(ranks, key=innocence)
    with_stack = [state.rank for state in ordered if state.stack][:_MAX_STACKS]
    if witness := next((state for state in ordered[_MAX_STACKS:] if state.waiting), None):
        ordered.remove(witness)
        ordered.insert(_MAX_STACKS, witness)
    kept, room = [], _MAX_BYTES
    for state in ordered:
        sent = state if state.rank in with_stack else replace(state, stack="")
        if (room := room - len(encode(sent))) < 0:
            break
        kept.append(sent)
    return tuple(sorted(kept, key=lambda state: state.rank))
