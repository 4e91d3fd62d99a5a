import pytest

from tierserve.tables.devices import Device


@pytest.mark.parametrize(
    ("text", "pooled_by"),
    [
        ("cpu", "cpu"),
        ("ssd", "cpu"),
        ("cuda:12", "cuda:12"),
        ("remote:a", "remote"),
        ("remote:a:ssd", "remote"),
        ("remote:ssd", "remote"),
    ],
)
def test_a_device_keeps_its_stored_form_and_knows_who_pools_it(text, pooled_by):
    device = Device.parse(text)
    assert (str(device), str(device.pooled_by)) == (text, pooled_by)


@pytest.mark.parametrize("text", ["", "cuda", "cuda:x", "cpu:0", "remote:", "remote:a:cpu", "CPU"])
def test_other_text_is_no_device(text):
    with pytest.raises(ValueError, match="is not a device"):
        Device.parse(text)
