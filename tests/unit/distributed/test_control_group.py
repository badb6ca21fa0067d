from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from trainer_sidecar.distributed import control_group


def test_ranks_get_one_new_prefix_on_a_store_that_holds_the_keys_of_earlier_groups():
    store = dist.HashStore()

    with ThreadPoolExecutor(3) as pool:
        rounds = [set(pool.map(lambda rank: control_group.agree_on_prefix(store, rank, 3), range(3))) for _ in range(3)]

    assert [len(each) for each in rounds] == [1, 1, 1]
    assert len(set.union(*rounds)) == 3
