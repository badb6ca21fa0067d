"""A timer on a simulated clock or GPU, with the supervisor's end of its telemetry file."""

from types import SimpleNamespace

from trainer_sidecar.protocol.telemetry_file import StepReader, TelemetryFile, TimingMetadata, read_message
from trainer_sidecar.telemetry.sections import WARM_UP_STEPS, SectionTimer
from trainer_sidecar.telemetry.timeline import DeviceClock, HostClock


class Gpu:
    """Stands for `torch.cuda`. Work is queued at once and done later, and nothing can wait for it but `synchronize`."""

    def __init__(self, rig):
        self._rig = rig
        self.busy_until = 0.0
        self.events = self.synchronisations = 0
        self.is_capturing = False

    def queue(self, seconds):
        self.busy_until = max(self.busy_until, self._rig.now) + seconds

    def synchronize(self, device=None):
        self.synchronisations += 1
        self._rig.now = max(self._rig.now, self.busy_until)

    def current_stream(self, device):
        return self

    def Event(self, enable_timing):
        self.events += 1
        event = SimpleNamespace()

        def record(stream):
            assert not self.is_capturing
            event.at = max(self.busy_until, self._rig.now)

        def query():
            assert not self.is_capturing
            return event.at <= self._rig.now

        def elapsed_time(later):
            assert event.query() and later.query()
            return 1000 * (later.at - event.at)

        vars(event).update(record=record, query=query, elapsed_time=elapsed_time)
        return event


class Rig:
    def __init__(self, folder, on_gpu=False):
        self.now = 0.0
        self.gpu = Gpu(self)
        self.work = self.gpu.queue if on_gpu else self.idle
        self.timer = SectionTimer()
        self.timer.choose_clock = lambda: DeviceClock(self.gpu, 0) if on_gpu else HostClock(lambda: self.now)
        self.file = TelemetryFile(str(folder / "rank"))
        self.timer.attach(self.file)
        self.reader = StepReader(self.file.path)
        for _ in range(WARM_UP_STEPS):
            self.step(forward=99)

    def idle(self, seconds):
        self.now += seconds

    def wait(self, seconds):
        is_marked = self.timer.begin_wait()
        self.work(seconds)
        if is_marked:
            self.timer.end_wait()

    def passes(self, data=1, forward=2, backward=4, wait=0):
        self.idle(data)
        self.timer.begin_forward()
        self.work(forward)
        is_marked = self.timer.begin_backward()
        self.work(backward)
        is_waiting = is_marked and self.timer.begin_wait()
        self.work(wait)
        if is_marked:
            self.timer.end_backward(is_waiting)

    def update(self, seconds=8):
        self.timer.begin_update()
        self.work(seconds)
        self.timer.end_update()

    def end_step(self):
        self.timer.end_step(self.timer.finished_steps + 1)

    def step(self, **seconds):
        self.passes(**seconds)
        self.update()
        self.end_step()

    def metadata(self):
        return read_message(self.file.path, TimingMetadata)

    def published(self):
        """Return each new step's seconds, and those of its four sections."""
        return [(step.seconds, *step.sections[:4]) for step in self.reader.new_timed_steps()]
