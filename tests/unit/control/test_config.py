"""The chart and the operator must agree on the keys of RTJ_POLICY and RTJ_SIDECAR."""

import re
from dataclasses import fields

from rtj import shipped
from rtj.control.config import settings_from
from rtj.manifests.sidecar import SidecarConfig

DEPLOYMENT = (shipped.CHART / "templates/deployment.yaml").read_text()


def keys_of(variable):
    lines = [line for line in DEPLOYMENT.splitlines() if f"set ${variable} " in line or f"${variable} := " in line]
    return {key for line in lines for key in re.findall(r'(?<!include )(?<!printf )"([a-z_]+)"', line)}


def test_the_operator_takes_every_setting_that_the_chart_passes():
    values = dict.fromkeys(keys_of("policy"), 7)
    values |= {"quarantine_duration": "2h", "sidecar_resources": {}, "signals": {}, "error_patterns": {}}

    settings = settings_from(values)

    assert (settings.handover_seconds, settings.quarantine_seconds) == (7, 7200)


def test_the_chart_passes_every_setting_of_the_sidecar_but_the_ca():
    assert keys_of("sidecar") == {field.name for field in fields(SidecarConfig)} - {"operator_ca"}
