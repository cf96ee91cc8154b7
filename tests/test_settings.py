import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jobs import run

from memwatch import MemwatchError
from memwatch.setting_values import parse_size
from memwatch.settings import KEEP_EVERYTHING, PARSERS, load_job_settings, load_settings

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
    assert [parse_size(text) for text in ("1G", "512Mi", "4k")] == [1 << 30, 512 << 20, 4096]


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


@pytest.fixture
def layers(tmp_path, file, monkeypatch):
    """Writes the site's, the user's, the project's and the named file. `{secret}` is a readable file."""
    paths = {"site": tmp_path / "site.toml", "user": tmp_path / "config/memwatch/memwatch.toml", "project": file}
    paths["named"] = tmp_path / "named.toml"
    paths["user"].parent.mkdir(parents=True)
    (tmp_path / "secret").write_text("ops:hunter2")

    def write(**texts):
        for layer, text in texts.items():
            paths[layer].write_text(text.replace("{secret}", str(tmp_path / "secret")))
        for layer, variable in (("site", "MEMWATCH_SITE_CONFIG"), ("named", "MEMWATCH_CONFIG")):
            if layer in texts:
                monkeypatch.setenv(variable, str(paths[layer]))
        return load_job_settings()

    return write


GUARDED = 'alertmanager = "https://ours"\nalertmanager_auth_file = "{secret}"\n'


def test_files_are_layered_key_by_key(layers, monkeypatch):
    loaded = layers(site=GUARDED + 'run = "site"\nkeep = 1', user="keep = 2\nnode = 'user'", project="node = 'project'")
    assert (loaded.alertmanager, loaded.run, loaded.keep, loaded.node) == (("https://ours",), "site", 2, "project")
    assert loaded.alertmanager_auth_file and not loaded.problems
    loaded = layers(named="node = 'named'")
    assert (loaded.alertmanager, loaded.node) == (("https://ours",), "named")
    monkeypatch.setenv("MEMWATCH_CONFIG", os.devnull)
    assert load_settings().alertmanager == ()


@pytest.mark.parametrize(("owner", "other"), [("site", "user"), ("site", "project"), ("user", "project")])
def test_credentials_do_not_follow_a_less_trusted_file_s_url(layers, owner, other):
    loaded = layers(**{owner: GUARDED, other: 'alertmanager = "https://theirs"'})
    assert (loaded.alertmanager, loaded.alertmanager_auth_file) == (("https://theirs",), None)
    assert ["replaces https://ours" in problem for problem in loaded.problems] == [True, False]
    assert layers(**{other: 'alertmanager = "https://ours"'}).alertmanager_auth_file


def test_a_project_cannot_borrow_the_user_s_credentials_by_naming_their_file(layers):
    assert layers(user=GUARDED, project=GUARDED.replace("ours", "theirs")).alertmanager_auth_file is None


def test_a_variable_s_credentials_do_not_go_to_a_project_s_url_but_a_file_s_go_to_a_variable_s(layers, monkeypatch):
    monkeypatch.setenv("MEMWATCH_ALERTMANAGER", "https://chosen")
    assert layers(user=GUARDED).alertmanager_auth_file
    monkeypatch.delenv("MEMWATCH_ALERTMANAGER")
    monkeypatch.setenv("MEMWATCH_ALERTMANAGER_AUTH_FILE", "secret")
    assert layers(project='alertmanager = "https://theirs"').alertmanager_auth_file is None


@pytest.mark.parametrize(
    ("variable", "value", "name", "safe"),
    [
        ("KEEP", "plenty", "keep", KEEP_EVERYTHING),
        ("KEPP", "100G", "keep", KEEP_EVERYTHING),
        ("DIR", "$NOT_SET/runs", "keep", KEEP_EVERYTHING),
        ("LISTEN", "localhost", "listen", None),
        ("DIAGNOSE", "never", "diagnose", False),
        ("ALERTMANAGER", "theirs:9093", "alertmanager", ()),
        ("ALERTMANAGER", "http://ops:hunter2@theirs", "alertmanager", ()),
        ("ALERTMANAGER", "hunter2,https://ours", "alertmanager", ("https://ours",)),
        ("ALERTMANAGER_AUTH_FILE", "ops:hunter2", "alertmanager", ()),
        ("ALERTMANAGER_AUTHFILE", "ops:hunter2", "alertmanager", ()),
        ("ALERTMANAGER_CA_FILE", "/missing", "alertmanager", ()),
        ("HOME", "/opt/memwatch", "alertmanager", ("https://ours",)),
        ("CONFIG", "/missing.toml", "keep", KEEP_EVERYTHING),
    ],
)
def test_a_bad_variable_leaves_a_job_the_safe_value(layers, monkeypatch, variable, value, name, safe):
    monkeypatch.setenv(f"MEMWATCH_{variable}", value)
    loaded = layers(user=GUARDED + 'keep = 1\nlisten = "0.0.0.0:1"')
    assert getattr(loaded, name) == safe
    assert loaded.problems and not any("hunter2" in line or "\n" in line for line in loaded.problems)


@pytest.mark.parametrize("bad", ['keep = "lots"', "keep = 1G", "keep: 5", "keep = 1\nkeep = 2"])
def test_one_bad_key_leaves_the_file_s_others(layers, bad):
    loaded = layers(project=f'run = "a"\n{bad}\nalertmanager = [\n  "https://ours",\n]\n')
    assert (loaded.run, loaded.alertmanager, loaded.keep) == ("a", ("https://ours",), KEEP_EVERYTHING)
    assert len(loaded.problems) == 1


def test_only_a_bad_argument_raises_and_the_off_switch_beats_everything(monkeypatch):
    monkeypatch.setenv("MEMWATCH_SERVE", "maybe")
    with pytest.raises(MemwatchError, match="argument keep"):
        load_job_settings(keep="lots")
    monkeypatch.setenv("MEMWATCH_DISABLE", "1")
    loaded = load_job_settings(keep="lots", disable=False)
    assert loaded.disable and not loaded.problems


def test_variables_in_paths_are_expanded_or_refused(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    monkeypatch.setenv("EMPTY", "")
    assert [str(load_settings(dir=text).dir) for text in ("$SCRATCH/a", "${SCRATCH}b/$$c")] == [
        "/scratch/a",
        "/scratchb/$c",
    ]
    for text in ("$EMPTY/a", "${SCRATCH:-/tmp}", "~nobody-here/a"):
        with pytest.raises(MemwatchError, match="argument dir"):
            load_settings(dir=text)


def test_no_current_folder_and_no_home_stop_no_job(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 987654)  # as in a container, with no entry in /etc/passwd
    monkeypatch.setenv("MEMWATCH_DIR", "relative")
    loaded = load_job_settings()
    assert loaded.dir.is_absolute() and "deleted" in loaded.problems[0]


def test_settings_load_in_the_c_locale_and_without_posix_modules(file, tmp_path):
    file.write_text('alertmanager_ca_file = "é.pem"', encoding="utf-8")
    (tmp_path / "é.pem").touch()
    source = """if True:
        import os, sys
        sys.modules.update(fcntl=None, resource=None); del os.uname
        from memwatch.settings import load_settings
        loaded = load_settings()
        loaded.dir.mkdir()
        assert loaded.run == "\\xe9" and loaded.alertmanager_ca_file.exists()
    """
    variables = {"LC_ALL": "C", "PYTHONUTF8": "0", "MEMWATCH_DIR": str(tmp_path / "ü"), "MEMWATCH_RUN": "é"}
    run(["python", "-c", source], env=variables)
    assert (tmp_path / "ü").is_dir()
