"""Translates Kubeflow's PyTorchJob. Its Master and Workers become the pods of one template."""

import re

from rtj.api.names import TORCHRUN_CALL
from rtj.convert import commands, kubeflow
from rtj.convert.draft import Draft, merge_roles
from rtj.convert.fields import Fields

_RENDEZVOUS = ("rdzvBackend", "rdzvPort", "rdzvId")


def translate(draft: Draft, spec: Fields) -> None:
    roles = kubeflow.read_roles(spec, "pytorchReplicaSpecs", ("Master", "Worker"), usual_names=["pytorch"])
    draft.role = merge_roles(list(roles.values()))
    draft.hostnames = kubeflow.hostnames_of(draft)
    if len(roles) == 1:  # with a Master, a Worker's index is not its node rank
        draft.index_keys.add(kubeflow.REPLICA_INDEX_LABEL)
    kubeflow.read_restart_policies(draft, list(roles.values()))
    draft.set_ranks_per_pod(spec, "nprocPerNode")
    _warn_about_world_size(draft)
    _read_elastic_policy(draft, spec.part("elasticPolicy"))
    kubeflow.read_run_policy(draft, spec)
    if spec.values.get("nprocPerNode") != "cpu":
        commands.warn_about_ranks_per_cpu(draft)


def _read_elastic_policy(draft: Draft, policy: Fields) -> None:
    if not policy.values:
        return
    draft.set_ranks_per_pod(policy, "nProcPerNode")
    kubeflow.read_elastic_range(draft, policy, "minReplicas", "maxReplicas")
    policy.ignore(*_RENDEZVOUS)
    for key in ("rdzvHost", "rdzvConf"):
        policy.drop(key, "rtj does the rendezvous itself, so nothing need take its place")
    if policy.flag("standalone") and draft.role.pods > 1:
        policy.drop("standalone", "all pods train together; for separate runs, make a job of each")


def _warn_about_world_size(draft: Draft) -> None:
    role, ranks = draft.role, draft.spec.get("nprocPerNode", 1)
    beside_nnodes = re.sub(r"--nnodes[=\s]+\S+", "", role.command_line)
    if ranks > 1 and ("WORLD_SIZE" in beside_nnodes or not TORCHRUN_CALL.search(role.command_line)):
        role.warn(
            f"the command's WORLD_SIZE will be {role.pods}, the number of pods, where Kubeflow's was "
            f"{role.pods * ranks}: if it reads that outside torchrun, multiply by PET_NPROC_PER_NODE",
            near="nprocPerNode",
        )
