"""A steered job on the rig, with the same methods as one on the sandbox."""

import asyncio

from rtj.control.straggler_analyzer import StragglerAnalyzer
from tests.jobs.steered import SteeredJob
from tests.rig.rig import Rig, template


class RigWithStragglers(Rig):
    """Passes the pods' timings to the operator's own analyzer."""

    def __init__(self, *arguments, **spec):
        super().__init__(*arguments, **spec)
        self._analyzer = StragglerAnalyzer(lambda _: self._news.set())
        self._analyzed = {}  # by pod uid: how many of its reports

    def _assess_timings(self):
        async def analyze():
            for pod in self.pods.values():
                new = self.nodes[pod.uid].reports[self._analyzed.get(pod.uid, 0) :]
                self._analyzed[pod.uid] = self._analyzed.get(pod.uid, 0) + len(new)
                for _, report in new:
                    if report.run:
                        self._analyzer.add_timings(self.job, pod, report.run)
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

        asyncio.run(analyze())
        return self._analyzer.assessment_of(self.job)


class Job(SteeredJob):
    rig = None

    def apply(self, command=("python", "trainer.py"), pod=(), snapshots=(), **spec):
        if self.rig:
            self.patch(template=template(command), **spec)
            return self
        checkpoint = {"path": str(self.folder / "checkpoints"), "interval": "1h", "snapshots": dict(snapshots)}
        spec = {"replicas": 3, "checkpoint": checkpoint, **spec}
        self.rig = RigWithStragglers(self.folder, command, {"OMP_NUM_THREADS": "1"}, **spec)
        self.patch(template={"spec": dict(pod)})
        self.rig.__enter__()
        return self

    def patch(self, **spec):
        self.rig.patch(**spec)

    def request_save(self, token):
        self.rig.request_save(token)

    def evict(self, node_rank):
        self.rig.delete_pod(self.rig.pods[node_rank])

    def delete(self):
        if self.rig:
            self.rig.__exit__()
            print(self.status, self.rig.log, sep="\n")

    def wait_for(self, condition, what, timeout=90):
        return super().wait_for(lambda: self.rig.raise_error() or condition(), what, timeout)

    @property
    def status(self):
        return self.rig.status.to_json()

    def events(self, reason=None):
        """The policy's events, and the pods' warnings, of which the operator makes events as they arrive."""
        events = [
            (event.reason, event.message, "Warning" if event.warning else "Normal") for _, event in self.rig.events
        ]
        events += [(*warning, "Warning") for warning in self.rig.warnings.items()]
        return [
            dict(zip(("reason", "message", "type"), each, strict=True)) for each in events if reason in (None, each[0])
        ]

    def pod_uids(self):
        return {node_rank: pod.uid for node_rank, pod in self.rig.pods.items()}

    def node(self, node_rank):
        return self.rig.node(node_rank).name

    def exit_codes(self):
        return [self.rig.node(node_rank).exit_code for node_rank in sorted(self.rig.pods)]

    def output(self, node_rank=None):
        """The log of that pod's trainer container, or of every pod's."""
        node_ranks = self.rig.pods if node_rank is None else [node_rank]
        return "".join(self.rig.node(each).supervisor.log for each in node_ranks)
