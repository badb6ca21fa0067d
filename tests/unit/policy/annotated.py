"""A simulation whose job has annotations, in which users make their requests."""

from dataclasses import replace

from rtj.api import names
from rtj.cluster.jobs import Job, RestartRequest
from tests.unit.policy.simulation import Simulation


class AnnotatedSimulation(Simulation):
    def __init__(self, **options):
        super().__init__(**options)
        self.annotations = {}

    def body(self):
        metadata = {"namespace": "ns", "name": "job", "uid": self.uid, "annotations": self.annotations}
        return {"metadata": metadata, "spec": self.spec, "status": self.status.to_json()}

    def _observed_state(self, pods, links, signals):
        return replace(super()._observed_state(pods, links, signals), job=Job.from_json(self.body()))

    def ask_to_restart(self, at_once=False):
        request = RestartRequest(self.status.attempt, at_once)
        self.annotations[names.RESTART_REQUEST_ANNOTATION] = request.to_annotation(self.uid)
