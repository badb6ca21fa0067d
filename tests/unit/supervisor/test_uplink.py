from types import SimpleNamespace

from trainer_sidecar.protocol.pod import Report, Run
from trainer_sidecar.protocol.pulse import Pulse
from trainer_sidecar.supervisor.uplink import Uplink


def test_only_a_report_with_a_live_pulse_is_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(Uplink, "_dial", lambda _: None)
    uplink, sent = Uplink(tmp_path, print), []
    uplink._channel = SimpleNamespace(send=sent.append)
    live = Report(run=Run(1, alive=1, pulse=Pulse()))

    for report in (Report(), Report(), live, live):
        uplink.report(report)

    assert sent == [Report(), live, live]
