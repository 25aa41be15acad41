from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope.camera import open_camera
from berryscope.errors import BerryscopeError
from berryscope.system.passwords import escape_password, redact_message, redact_source


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("rtsp://admin:hunter2@camera:554/row", "rtsp://***@camera:554/row"),
        ("rtsp://admin:a@hunter2/#? x@camera/row", "rtsp://***@camera/row"),
        ("http://camera/video?user=a&pwd=hunter2&channel=1", "http://camera/video?user=a&pwd=***&channel=1"),
        ("rtsp://camera/user=admin_password=hunter2_channel=1", "rtsp://camera/user=admin_password=***"),
        ("gst:rtspsrc user-pw='a hunter2' ! decodebin", "gst:rtspsrc user-pw=*** ! decodebin"),
        ("admin:hunter2@camera/row", "admin:***@camera/row"),
    ],
)
def test_password_is_redacted_from_source_and_message(source, expected):
    assert redact_source(source) == expected
    assert "hunter2" not in redact_message(f"could not open {source}", source)


@pytest.mark.parametrize("source", ["rtsp://camera:554/row", "/dev/video0", "gst:videotestsrc pattern=ball"])
def test_source_without_password_is_unchanged(source):
    assert redact_source(source) == source


@given(st.text("aZ9@:/#?&= +!$ü", max_size=12))
def test_any_password_is_redacted_and_survives_escaping(characters):
    password = f"hunter{characters}"
    url = f"rtsp://admin:{password}@camera/row"
    assert redact_source(url) == "rtsp://***@camera/row"
    parts = urlsplit(escape_password(url))
    assert (parts.hostname, unquote(parts.password)) == ("camera", password)


@pytest.mark.parametrize("source", ["rtps://a:hunter2@127.0.0.1/", "rtsp:/a:hunter2@127.0.0.1/", "gst:x pw='hunter2"])
def test_invalid_source_error_omits_password(source):
    with pytest.raises(BerryscopeError) as raised:
        open_camera(source)
    assert "hunter2" not in str(raised.value)
