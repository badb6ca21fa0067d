"""The sidecar's parsers give a sound result or their own error, whatever a cloud or the operator sends."""

import contextlib
import ipaddress
import json
import re

from hypothesis import example, given
from hypothesis import strategies as st

from tests.fuzzing import phrases, seeded, with_any_value
from trainer_sidecar.sidecar import cloud
from trainer_sidecar.sidecar.peer_probe import probeable_addresses

AZURE = {"Events": [{"EventType": "Preempt", "Resources": ["vm"]}]}
BODIES = (with_any_value(AZURE) | with_any_value({"action": "stop"})).map(json.dumps) | phrases("TRUE", "NONE", "[")


@seeded()
@given(BODIES)
@example('{"Events": [{"Resources": [' + "[" * 900 + "]" * 900 + "]}]}")
def test_a_clouds_replies(body):
    readers = (cloud.gcp_preempted, cloud.gcp_maintenance, lambda body: cloud.azure_events(body, "vm"))
    for read in (*readers, lambda body: cloud.aws_notice("aws/spot", "action", body)):
        with contextlib.suppress(cloud.BadReply):
            assert all(re.fullmatch(r"[!-~]{1,64}", notice.value) for notice in read(body))


@seeded()
@given(st.lists(phrases("127.0.0.1", "::1", "10.0.0.", "%", "1"), max_size=3))
def test_addresses_to_probe(addresses):
    peers = probeable_addresses(addresses)

    assert len(peers) == len(set(peers) & set(addresses))
    assert all(ipaddress.ip_address(peer) and "%" not in peer for peer in peers)
