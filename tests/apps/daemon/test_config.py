import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berryscope.apps.daemon.config import KEYS_BY_SECTION, load_config
from berryscope.errors import BerryscopeError
from tests.support.checkout import CHECKOUT

REFERENCE = CHECKOUT / "docs/reference/config.md"


def load_config_text(directory, text, encoding="utf-8"):
    (directory / "config.toml").write_bytes(text.encode(encoding))
    return load_config(directory / "config.toml")


@pytest.mark.parametrize(
    ("text", "expected_hint"),
    [
        ('[camera]\nsorce = "csi"', "[camera] sorce is unknown; did you mean source?"),
        ('[camera]\nSource = "csi"', "did you mean source?"),
        ("[model]\nmin-score = 0.3", "did you mean min_score?"),
        ('[mqqt]\nhost = "a"', "did you mean [mqtt]?"),
        ('[mqtt]\nhots = "a"', "did you mean host?"),
        ('[mqtt]\nhost = "a"\nuser = "b"', "did you mean username?"),
        ('source = "csi"', "did you mean source under [camera]?"),
        ("[camera]\nquota_mb = 5", "did you mean quota_mb under [log]?"),
        ("[passes]\nresume_mins = 5", "did you mean resume_minutes?"),
        ("[gps]\nxyzzy = 1", "the choices are host, port"),
        ("[mqtt]", "[mqtt] host is missing"),
        ('log = "/data"', "log is a section"),
        ('[mqtt]\nhost = "mqtt://broker:1883"', "without a scheme"),
        ('[mqtt]\nhost = "a"\ntopic = "farm/#"', "contain #"),
        ("[picking]\nworkspace_max_m = [600, 300, 900]", "divide millimetres by 1000"),
        ("[picking]\nworkspace_max_m = [1, 1]", "at least 3"),
        ("[picking]\nworkspace_min_m = [0, 1, 0]\nworkspace_max_m = [1, -1, 1]", "less than workspace_max_m"),
        ("[picking]\ncamera_quaternion_xyzw = [0, 90, 0]", "unit quaternion"),
        ("[picking]\ncamera_translation_m = [0, 0, 1]", "set both"),
        ('[picking]\nmount_frame = "tool0"', "requires robot_frame"),
        ("[camera]\nfps = nan", "[camera] fps"),
        ("[camera]\nfps = true", "[camera] fps"),
        ('[page]\nstills = "masks"', "'detector' or 'hppem'"),
        ("[camera]\nsource = “csi”", "line 2"),
        pytest.param("a = " + "[" * 20_000, "not valid TOML", id="deep"),
        pytest.param("#" * 100_000, "over 64 kB", id="long"),
    ],
)
def test_invalid_config_error_includes_hint(tmp_path, text, expected_hint):
    with pytest.raises(BerryscopeError, match=re.escape(expected_hint)):
        load_config_text(tmp_path, text)


@given(
    st.sampled_from(
        [(section, key) for section in KEYS_BY_SECTION for key in KEYS_BY_SECTION[section] if len(key) > 4]
    ),
    st.data(),
)
def test_key_with_missing_letter_gets_suggestion(tmp_path_factory, section_and_key, data):
    section, key = section_and_key
    missing = data.draw(st.integers(0, len(key) - 1))
    with pytest.raises(BerryscopeError, match=rf"did you mean {key}\?"):
        load_config_text(tmp_path_factory.mktemp("config"), f"[{section}]\n{key[:missing]}{key[missing + 1 :]} = 1")


@pytest.mark.parametrize("text", ['[mqtt]\nhost = "a"\npasword = "hunter2"', '[page]\ntoken = "hunter2"'])
def test_errors_omit_secret_values(tmp_path, text):
    with pytest.raises(BerryscopeError) as raised:
        load_config_text(tmp_path, text)
    assert "hunter2" not in str(raised.value)


def test_load_accepts_bom_and_crlf_and_rejects_utf16(tmp_path):
    text = '[camera]\nsource = 0\n[model]\nprecision = "INT8"\n[mqtt]\nhost = "broker"\nport = "1884"\n'

    config = load_config_text(tmp_path, text.replace("\n", "\r\n"), "utf-8-sig")

    assert config == load_config_text(tmp_path, text)
    assert (config.camera.source, config.model.precision, config.mqtt.port) == ("0", "int8", 1884)
    with pytest.raises(BerryscopeError, match="save it as UTF-8"):
        load_config_text(tmp_path, text, "utf-16")


def test_paths_resolve_against_config_file_and_overrides_apply(tmp_path):
    (tmp_path / "row.mp4").touch()

    config = load_config_text(
        tmp_path, '[camera]\nsource = "row.mp4"\nfps = 10\n[log]\nfolder = "log"\n[sync]\nurl = "out"'
    )

    assert (config.camera.source, config.log.folder) == (str(tmp_path / "row.mp4"), tmp_path / "log")
    assert config.sync.url == str(tmp_path / "out")
    changed = config.with_overrides("camera", source="csi", fps=None).camera
    assert (changed.source, changed.fps) == ("csi", 10)


def test_reference_documents_every_key_and_examples_load(tmp_path):
    text = REFERENCE.read_text()
    for section, keys in KEYS_BY_SECTION.items():
        section_text = text.partition(f"## `[{section}]`")[2].partition("\n## ")[0]
        assert set(re.findall(r"^\| `(\w+)`", section_text, re.MULTILINE)) == set(keys)
    for page in (REFERENCE, *REFERENCE.parents[1].glob("guides/[hi]*.md")):
        for example in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL):
            load_config_text(tmp_path, example)
