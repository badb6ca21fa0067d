import pytest

from trainer_sidecar.protocol.pod import DesiredAttempt, DesiredPodState
from trainer_sidecar.supervisor.launchers import launcher

DESIRED = DesiredPodState(
    "job", node_rank=1, nodes=2, attempt=DesiredAttempt(1, "10.0.0.1", 1, hosts=("10.0.0.1", "10.0.0.2"))
)


@pytest.mark.parametrize(("per_pod", "is_torchruns"), [("1", False), ("4", True)])
def test_a_tpu_rank_learns_its_slice_and_a_lone_one_gets_all_chips(per_pod, is_torchruns):
    values = launcher.xla_variables(
        {"LOCAL_WORLD_SIZE": per_pod, "TORCHELASTIC_RUN_ID": "job"}, DESIRED, {"PJRT_DEVICE": "TPU"}
    )

    assert (values["TPU_WORKER_ID"], values["TPU_WORKER_HOSTNAMES"]) == ("1", "10.0.0.1,10.0.0.2")
    assert ("TORCHELASTIC_RUN_ID" in values) == is_torchruns


def test_neuron_needs_only_torchruns_variables():
    values = {"LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "job"}

    assert launcher.xla_variables(values, DESIRED, {"PJRT_DEVICE": "NEURON"}) == values


def test_metadata_is_skipped_only_by_a_pod_that_knows_its_slice():
    assert "TPU_SKIP_MDS_QUERY" in launcher.with_xla_defaults({"TPU_ACCELERATOR_TYPE": "v5litepod-8"})
    assert launcher.with_xla_defaults({}) == {}
