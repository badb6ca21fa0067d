"""Builds the NetworkPolicy that lets only a job's own pods reach its pods.

torch's store and collectives authenticate nobody, and may unpickle what they receive.
"""

from collections.abc import Sequence

from rtj.api import names
from rtj.api.model import Json
from rtj.cluster.jobs import Job

API_VERSION = "networking.k8s.io/v1"


def build_network_policy(job: Job, extra_ingress: Sequence[Json] = ()) -> Json:
    own_pods = {"matchLabels": {names.JOB_NAME_LABEL: job.name}}
    metadata = {
        "name": names.group_name(job.name, job.uid),
        "namespace": job.namespace,
        "labels": {names.JOB_NAME_LABEL: job.name},
        "ownerReferences": [job.owner_reference],
    }
    ingress = [{"from": [{"podSelector": own_pods}]}, *extra_ingress]
    spec = {"podSelector": own_pods, "policyTypes": ["Ingress"], "ingress": ingress}
    return {"apiVersion": API_VERSION, "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}
