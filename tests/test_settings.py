from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from memwatch import MemwatchError
from memwatch.setting_values import parse_size
from memwatch.settings import PARSERS, load_settings

CLEAN = 'run = "ünï"\nkeep = "512MiB"\ndiagnose = false\nalertmanager = ["http://a:9093", "https://b/am"]\n'


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "memwatch.toml"


def test_an_argument_beats_a_variable_which_beats_the_file(file, monkeypatch):
    file.write_text('run = "file"\nnode = "file"\nkeep = 7\n')
    monkeypatch.setenv("MEMWATCH_RUN", "variable")
    monkeypatch.setenv("MEMWATCH_NODE", "variable")
    loaded = load_settings(run="argument")
    assert (loaded.run, loaded.node, loaded.keep, loaded.diagnose) == ("argument", "variable", 7, True)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("512MiB", " 512 mib").replace("false", '"OFF"'),
        CLEAN.replace("keep", "Keep").replace("run", "MEMWATCH_RUN"),
        CLEAN.replace('["http://a:9093", "https://b/am"]', '"http://a:9093/, https://b/am/api/v2/alerts"'),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_settings(file, text):
    file.write_bytes(text.encode())
    loaded = load_settings()
    assert (loaded.run, loaded.keep, loaded.diagnose) == ("ünï", 512 << 20, False)
    assert loaded.alertmanager == ("http://a:9093", "https://b/am")


def test_a_path_in_the_file_starts_from_the_file(tmp_path, monkeypatch):
    (tmp_path / "site.toml").write_text('dir = "runs"')
    monkeypatch.delenv("MEMWATCH_DIR")
    monkeypatch.setenv("MEMWATCH_CONFIG", str(tmp_path / "site.toml"))
    assert load_settings().dir == tmp_path / "runs"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("MEMWATCH_ALERTMANGER", "http://a", "did you mean MEMWATCH_ALERTMANAGER"),
        ("MEMWATCH_SERVE", "maybe", "MEMWATCH_SERVE: 'maybe' is neither"),
        ("MEMWATCH_LISTEN", "21940", "MEMWATCH_LISTEN: '21940' is not HOST:PORT"),
        ("MEMWATCH_LISTEN", "localhost:99999", "not HOST:PORT"),
        ("MEMWATCH_ALERTMANAGER", "localhost:9093", "not a base URL"),
        ("MEMWATCH_KEEP", "lots", "MEMWATCH_KEEP: 'lots' is not a size"),
        ("MEMWATCH_BUDGET", "1", "not a percentage"),
        ("MEMWATCH_RUN", "x" * 201, "at most 200"),
        ("MEMWATCH_CONFIG", "/nowhere.toml", "/nowhere.toml: No such file"),
    ],
)
def test_a_bad_setting_is_named_by_commands(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(MemwatchError, match=message):
        load_settings()


@pytest.mark.parametrize("name", ["alertmanager", "alertmanager_auth_file"])
def test_a_password_in_the_wrong_place_is_refused_and_not_repeated(name):
    with pytest.raises(MemwatchError) as error:
        load_settings(**{name: "http://user:hunter2@host"})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"run = \n", "not TOML"),
        (CLEAN.encode("utf-16"), "not TOML in UTF-8"),
        (b'run = "a"\nRun = "b"', "set twice"),
        (b"[run]\na = 1", "not a table"),
        (b"#" * 70_000, "at most 64 KiB"),
        (b"run = " + b"[" * 5000, "not TOML"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(file, content, message):
    file.write_bytes(content)
    with pytest.raises(MemwatchError, match=f"memwatch.toml.*{message}"):
        load_settings()


def test_a_kubernetes_service_named_memwatch_stops_no_job(monkeypatch):
    before = load_settings()
    for name, value in (("PORT", "tcp://10.0.0.1:80"), ("SERVICE_HOST", "10.0.0.1"), ("PORT_80_TCP_PROTO", "tcp")):
        monkeypatch.setenv(f"MEMWATCH_{name}", value)
    assert load_settings() == before


def test_sizes():
    assert [parse_size(text) for text in ("12", "1.5 GB", "2kib", "1TiB")] == [12, 1_500_000_000, 2048, 1 << 40]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.sampled_from(list(PARSERS)), st.text() | st.from_regex(r"https?://\S+|[\d.]+ ?\S{0,3}"))
def test_any_text_gives_a_setting_or_one_clear_line(name, text):
    try:
        assert isinstance(load_settings(**{name: text}).dir, Path)
    except MemwatchError as error:
        assert name in str(error) and "\n" not in str(error)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(st.integers(0, len(CLEAN)), st.binary(max_size=6), st.integers(0, 5))
def test_a_mangled_file_gives_settings_or_names_the_file(file, position, junk, cut):
    file.write_bytes(CLEAN.encode()[:position] + junk + CLEAN.encode()[position + cut :])
    try:
        assert load_settings().keep >= 0
    except MemwatchError as error:
        assert "memwatch.toml" in str(error)


def test_the_docs_list_every_setting():
    docs = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    assert [name for name in PARSERS if f"`MEMWATCH_{name.upper()}`" not in docs] == []
