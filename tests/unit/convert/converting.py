"""Helpers that load the sample manifests, convert them and parse the result."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from rtj.api import names
from rtj.api.spec import JobSpec
from rtj.convert import BadManifestError, Source, convert
from rtj.convert.fields import unshared

SAMPLES = Path(__file__).parent / "samples"
GPU = "nvidia.com/gpu"


@dataclass
class Converted:
    text: str
    warnings: list[str]

    @property
    def documents(self):
        return [each for each in yaml.load_all(self.text, yaml.CSafeLoader) if each]

    @property
    def job(self):
        (job,) = (each for each in self.documents if each.get("kind") == names.KIND)
        return job

    @property
    def spec(self):
        return self.job["spec"]

    @property
    def pod(self):
        return self.spec["template"]["spec"]

    @property
    def trainer(self):
        return JobSpec.model_validate(self.spec).trainer

    @property
    def env(self):
        return {each["name"]: each.get("value", each.get("valueFrom")) for each in self.trainer.get("env", ())}

    def warns(self, *phrases):
        """Each phrase must be in a warning, and each warning must have one of the phrases."""
        assert [phrase for phrase in phrases if not any(phrase in each for each in self.warnings)] == [], self.warnings
        assert [each for each in self.warnings if not any(phrase in each for phrase in phrases)] == []


def text_of(sample):
    return (SAMPLES / f"{sample}.yaml").read_text(encoding="utf-8")


def load(sample):
    return [unshared(each) for each in yaml.load_all(text_of(sample), yaml.CSafeLoader)]


def converted_text(text):
    conversion = convert([Source("in.yaml", text)])
    return Converted(conversion.text, conversion.warnings)


def converted(*documents):
    """Unless a warning says that the new job will be refused, the API must know every field of it."""
    result = converted_text(yaml.dump_all(documents, Dumper=yaml.CSafeDumper, sort_keys=False))
    if not any("will refuse" in warning for warning in result.warnings):
        for spec in (each["spec"] for each in result.documents if each.get("kind") == names.KIND):
            model = JobSpec.model_validate(spec)
            assert model.model_dump(mode="json", by_alias=True, exclude_unset=True) == spec
            assert model.trainer["command"]
    return result


def refusal_of(*documents):
    with pytest.raises(BadManifestError) as caught:
        converted_text(documents[0]) if isinstance(documents[0], str) else converted(*documents)
    return str(caught.value)


def pod_of(role):
    return role["template"]["spec"]


def container_of(role):
    return pod_of(role)["containers"][0]


def field_ref(path):
    return {"fieldRef": {"fieldPath": path}}


def pytorch_job(pod=None, **container):
    """Four pods of one GPU, whose Master and Worker have the same template."""
    container = {
        "name": "pytorch",
        "image": "example.com/gpt:1",
        "command": ["torchrun", "train.py"],
        "resources": {"limits": {GPU: 1}},
        **container,
    }
    template = {"spec": {"containers": [container], **(pod or {})}}
    roles = {"Master": {"template": template}, "Worker": {"replicas": 3, "template": template}}
    spec = {"pytorchReplicaSpecs": unshared(roles)}
    return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "gpt"}, "spec": spec}


def roles_of(job):
    return job["spec"].get("pytorchReplicaSpecs") or job["spec"]["mpiReplicaSpecs"]


def replicated_job(name, pods=1, image="example.com/resnet:3", command=("sh", "run.sh"), **fields):
    pod = {"containers": [{"name": name, "image": image, "command": list(command)}]}
    return {"name": name, "template": {"spec": {"parallelism": pods, "template": {"spec": pod}}}, **fields}
