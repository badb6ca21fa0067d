import pytest

from trainer_sidecar.sidecar import cloud


@pytest.mark.parametrize("read", [cloud.gcp_preempted, cloud.gcp_maintenance])
@pytest.mark.parametrize("body", ["", "<html>TRUE</html>", "TRUE\nFALSE", "X" * 1000])
def test_garbage_from_gcp_is_neither_a_notice_nor_its_absence(read, body):
    with pytest.raises(cloud.BadReply):
        read(body)


@pytest.mark.parametrize(
    "body", ["", "[]", "{}", '{"Events": [1]}', '{"Events": [{"EventType": "Preempt", "Resources": "vm"}]}']
)
def test_garbage_from_azure_is_neither_a_notice_nor_its_absence(body):
    with pytest.raises(cloud.BadReply):
        cloud.azure_events(body, "vm")
