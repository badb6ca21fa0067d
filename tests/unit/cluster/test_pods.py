import pytest

from rtj.cluster.pods import PendingReason, PendingStage, pending_reason_of


def waiting(reason):
    state = {"waiting": {"reason": reason, "message": "no\nluck."}}
    return {"containerStatuses": [{"name": "trainer", "image": "i", "state": state}]}


REFUSED = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "0/1 fit. preemption: no victims."}]}


@pytest.mark.parametrize(
    ("spec", "status", "pending_reason"),
    [
        ({}, {}, None),
        ({"schedulingGates": [{"name": "a"}]}, REFUSED, PendingReason(PendingStage.GATE, "a")),
        ({}, REFUSED, PendingReason(PendingStage.SCHEDULER, text="0/1 fit")),
        ({}, {**REFUSED, "nominatedNodeName": "n"}, PendingReason(PendingStage.PREEMPTING)),
        ({"nodeName": "n"}, waiting("PodInitializing"), None),
        ({"nodeName": "n"}, waiting("ImagePullBackOff"), PendingReason(PendingStage.IMAGE, "i", "no luck")),
        (
            {"nodeName": "n"},
            waiting("CreateContainerConfigError"),
            PendingReason(PendingStage.CONTAINER, "trainer", "no luck"),
        ),
    ],
)
def test_why_a_pod_is_pending(spec, status, pending_reason):
    assert pending_reason_of(spec, status) == pending_reason
