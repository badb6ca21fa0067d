import signal
from datetime import timedelta
from pathlib import Path

import pytest

from trainer_sidecar.protocol.rank import SaveSettings
from trainer_sidecar.training.settings import resolve

ENVIRONMENT = {
    "RTJ_CHECKPOINT_PATH": "/shared/gpt",
    "RTJ_CHECKPOINT_INTERVAL": "1m30s",
    "RTJ_CHECKPOINT_KEEP": "5",
    "RTJ_STOP_SIGNAL": "SIGUSR1",
}


def values(settings):
    return settings.path, settings.interval_seconds, settings.keep, settings.stop_signal


def test_defaults():
    assert values(resolve(dict.fromkeys(ENVIRONMENT, ""))) == (None, None, 3, signal.SIGTERM)


def test_the_supervisor_wins_over_the_environment():
    settings = resolve(ENVIRONMENT)
    assert values(settings) == (Path("/shared/gpt"), 90, 5, signal.SIGUSR1)
    assert values(settings.updated(SaveSettings(None, 2)))[1:3] == (None, 2)


@pytest.mark.parametrize(("interval", "seconds"), [("auto", None), ("2s", 2), (2, 2), (timedelta(minutes=1), 60)])
def test_keywords_win_over_both(interval, seconds):
    settings = resolve(ENVIRONMENT, "/mine", interval, 7, signal.SIGUSR2).updated(SaveSettings(9, 9))
    assert values(settings) == (Path("/mine"), seconds, 7, signal.SIGUSR2)


@pytest.mark.parametrize(
    ("keyword", "variable", "value"),
    [
        ("path", "RTJ_CHECKPOINT_PATH", "s3://bucket/run"),
        ("interval", "RTJ_CHECKPOINT_INTERVAL", "soon"),
        ("interval", "RTJ_CHECKPOINT_INTERVAL", "0s"),
        ("keep", "RTJ_CHECKPOINT_KEEP", "0"),
        ("keep", "RTJ_CHECKPOINT_KEEP", "2.5"),
        ("stop_signal", "RTJ_STOP_SIGNAL", "SIGNOPE"),
        ("stop_signal", "RTJ_STOP_SIGNAL", "SIGKILL"),
    ],
)
def test_a_bad_setting_is_named(keyword, variable, value):
    with pytest.raises(ValueError, match=f"^{keyword}: .*{value}"):
        resolve({}, **{keyword: value})
    with pytest.raises(ValueError, match=f"^{variable}: .*{value}"):
        resolve({variable: value})
