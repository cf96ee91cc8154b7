"""What an alert quotes leaves the node."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import run, watch, write_script
from torch import nn

from memwatch.privacy import is_spelt_as_key, masked_line
from memwatch.probes.module_names import ModuleNames

SOURCE = '''
rows.append(fetch(who, key="SECRET", other='SECRET'))  # was SECRET
log.append(f"{who} has {d['SECRET']}" rb"SECRET\\" SECRET", 3)
kept.append(run("""SECRET
    SECRET
    SECRET""", len(rows)))
é = "SECRET#" + é
'''


def test_strings_and_comments_are_masked_also_across_lines(tmp_path):
    file = str(write_script(tmp_path, SOURCE))
    assert [masked_line(file, number) for number in range(1, 8)] == [
        'rows.append(fetch(who, key="...", other="..."))',
        'log.append("..." "...", 3)',
        'kept.append(run("..."',
        '"..."',
        '"...", len(rows)))',
        'é = "..." + é',
        None,
    ]


@given(st.text(alphabet="'\"\\#{}fr \n", max_size=6), st.sampled_from([repr, ascii, json.dumps]), st.integers())
def test_no_literal_shows_through(tmp_path_factory, noise, quote, number):
    file = tmp_path_factory.mktemp("source") / "job.py"
    file.write_text(f"kept.append({quote(noise + 'SECRET' + noise)}, {number})\n")
    assert masked_line(str(file), 1) == f'kept.append("...", {number})'


def test_source_that_has_changed_into_something_else_is_not_quoted(tmp_path):
    assert masked_line(str(write_script(tmp_path, 'key = "SECRET\n')), 1) is None


@pytest.mark.parametrize(
    ("source", "is_shown"),
    [
        ('logs["loss"].append(x)', True),
        ('logs = {"loss": []}', True),
        ("logs = dict(loss=[])", True),
        ('logs = {name: [] for name in ("loss", "accuracy")}', True),
        ('logs.setdefault("loss", [])', True),
        ('token = "loss"; logs[token] = []', False),
        ('connect(password="loss")', False),
        ('logs["lo" + "ss"] = []  # loss', False),
    ],
)
def test_a_key_is_shown_only_if_the_source_spells_it_as_one(tmp_path, source, is_shown):
    assert is_spelt_as_key("loss", [str(write_script(tmp_path, source))]) is is_shown


@pytest.mark.slow
def test_neither_data_nor_a_literal_reaches_the_log_the_recording_or_the_page(tmp_path):
    source = """
        import os, torch
        def fetch(who, api_key): return torch.ones(100_000)
        who = "patient" + str(4711)
        model = torch.nn.ModuleDict({who: torch.nn.Linear(8, 8)})
        optimizer, records = torch.optim.SGD(model.parameters(), 0.01), {who + "@clinic.example": {"scans": []}}
        model[who].table = torch.ones(10_000_000)
        for _ in range(250):
            model[who](torch.ones(8)).sum().backward(); optimizer.step()
            records[who + "@clinic.example"]["scans"].append(fetch(who, api_key="sk-SECRET"))  # SECRET
        torch.empty(1 << 45 + len(os.getenv("SECRET", "")))
    """
    (process,), done = watch(tmp_path, source, check=False)
    run(["memwatch", "report", "--html", tmp_path / "run.html"])
    leak, oom = process["alerts"]
    assert leak["holder"] == "records[*]['scans']" and oom["post_mortem"]["holders"][1]["holder"] == "model[*].table"
    assert leak["lines"][0]["code"] == 'records[who + "..."]["..."].append(fetch(who, api_key="..."))'
    ours = [line for line in done.stderr.splitlines() if not line.startswith("    ")]  # less Python's traceback
    files = [tmp_path / "run.html", tmp_path / "report.json", *(tmp_path / "state").glob("runs/*/*/*.json")]
    for text in ("\n".join(ours), *(file.read_text() for file in files)):
        assert "SECRET" not in text and "patient4711" not in text


def test_a_layers_name_shows_a_key_only_if_the_source_spells_it():
    layers = {"vision": nn.Conv1d(1, 1, 1), "tenant" + str(4711): nn.Conv1d(1, 1, 1)}
    names = ModuleNames(model := nn.Sequential(nn.ModuleDict(layers)))
    assert [names.of([layer]) for layer in model[0].values()] == ["0.vision", "0.*"]
