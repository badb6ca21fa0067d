from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from trainer_sidecar.checkpoint import handshake


def name_run_at_level_2(store, rank, size):
    """What the release with level 2 says and reads. It takes snapshots if it gets 2 or more."""
    if rank == 0:
        store.set("rtj/run/asks", "1")
        handshake._answer_everyone(store, "run", size)
        key = "rtj/run/level/1"
        store.set("rtj/run/level", str(level := min(2, int(store.get(key))) if store.check([key]) else 1))
        return "run", level
    store.set("rtj/says/1", "mine")
    run = store.get("rtj/answer/mine").decode()
    store.set(f"rtj/{run}/level/1", "2")
    store.set("rtj/says/1", run)
    return run, int(store.get(f"rtj/{run}/level"))


@pytest.mark.parametrize(("old_rank", "level"), [(None, handshake.LEVEL), (0, 1), (1, 1)])
def test_ranks_of_two_releases_do_only_what_the_first_level_can(old_rank, level):
    store = dist.HashStore()

    def meet(rank):
        return (name_run_at_level_2 if rank == old_rank else handshake.name_run)(store, rank, 2)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(meet, (0, 1))

    assert first == second and first[1] == level
