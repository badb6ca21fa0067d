import pytest

from tests.unit.convert.converting import GPU, converted, pytorch_job

EIGHT_GPUS = {"limits": {GPU: 8}}


@pytest.mark.parametrize(
    ("command", "resources", "launcher"),
    [
        ("python train.py", {"limits": {GPU: 1}}, None),
        ("python train.py", EIGHT_GPUS, "Process"),
        ("python train.py", {"limits": {"aws.amazon.com/neuron": 1}}, "Process"),
        ("python train.py", {"limits": {GPU: 1, "aws.amazon.com/neuron": 0}}, None),
        ("python train.py --rank $(PET_NODE_RANK)", {}, "Process"),
        ("/opt/bin/python3.12 -u -m train --like torchrun", EIGHT_GPUS, "Process"),
        ("python -W ignore -m torch.distributed.run train.py", EIGHT_GPUS, None),
        ("python -mtorch.distributed.launch train.py", EIGHT_GPUS, None),
        ("python -m accelerate.commands.launch train.py", EIGHT_GPUS, None),
        ("sh run.sh", EIGHT_GPUS, None),
    ],
)
def test_a_script_that_ran_once_per_pod_still_does(command, resources, launcher):
    result = converted(pytorch_job(command=command.split(), resources=resources))
    assert result.spec.get("launcher", {}).get("kind") == launcher
    result.warns()


def test_a_missing_command_says_where_to_find_it():
    result = converted(pytorch_job(command=None, args=["--epochs", "3"]))
    assert result.trainer["args"] == ["--epochs", "3"]
    result.warns("set command to the ENTRYPOINT that `docker inspect example.com/gpt:1` shows.")


def test_a_missing_command_on_several_gpus_must_not_become_a_rank_for_each():
    converted(pytorch_job(command=None, resources=EIGHT_GPUS)).warns("also set launcher.kind to Process")


def test_args_that_are_plainly_a_command_become_one():
    result = converted(pytorch_job(command=None, args=["torchrun", "train.py"]))
    assert result.trainer["command"] == ["torchrun", "train.py"] and "args" not in result.trainer
    result.warns("its args are taken for one")


def test_devices_that_auto_does_not_know_are_counted():
    assert converted(pytorch_job(resources={"limits": {"habana.ai/gaudi": 8}})).spec["nprocPerNode"] == 8
    assert "nprocPerNode" not in converted(pytorch_job(resources=EIGHT_GPUS)).spec


def test_torchruns_range_and_restarts_move_to_the_spec():
    env = [{"name": "TRIES", "value": "7"}]
    result = converted(pytorch_job(command=["torchrun", "--nnodes=2:4", "--max_restarts", "$(TRIES)", "a.py"], env=env))
    assert (result.spec["elasticPolicy"], result.spec["runPolicy"]) == ({"minReplicas": 2}, {"backoffLimit": 7})
    result.warns()


@pytest.mark.parametrize(
    ("container", "warning"),
    [
        ({"command": ["torchrun", "--nnodes", "2", "a.py"]}, "nodes was 2, and rtj makes it use 4 pods"),
        ({"command": ["torchrun", "--standalone", "a.py"]}, "number of nodes was 1"),
        ({"resources": {}}, "a rank for each CPU of the node"),
        ({"command": ["sh", "-c", "cd /app && deepspeed train.py"]}, "deepspeed can't reach the other pods"),
        ({"command": ["mpirun", "python", "a.py"]}, "set spec.launcher.kind: MPI"),
        ({"resources": {"limits": {"google.com/tpu": 4}}}, "set launcher.kind to XLA"),
    ],
)
def test_a_command_that_will_behave_differently_is_reported(container, warning):
    converted(pytorch_job(**container)).warns(warning)


def test_a_world_size_that_changes_from_ranks_to_pods_is_reported():
    job = pytorch_job(command=["python", "spawn.py"])
    job["spec"]["nprocPerNode"] = "2"
    converted(job).warns("WORLD_SIZE will be 4, the number of pods, where Kubeflow's was 8")
