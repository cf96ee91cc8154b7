"""MEMWATCH_DIR may be the user's project. Nothing of theirs in it is counted, deleted or called torn."""

import os
import shutil
import time

import pytest
from recordings import NODE, a_process

from memwatch.recording import layout, reader
from memwatch.recording.prune import prune
from memwatch.recording.writer import Writer
from memwatch.service import address
from memwatch.service.node import Node
from memwatch.settings import load_settings
from memwatch.wording import MIB

USERS = {
    "runs/exp1/checkpoints/best.pt": bytes(2 * MIB),
    "runs/exp1/config.yaml": b"lr: 0.1",
    "runs/exp1/0.1/notes.txt": b"inside a recording",
    "runs/exp1/0.1/oom-snapshot.pickle": bytes(2 * MIB),
    "runs/exp1/0.1/history.json": b'{"loss": [0.5, 0.25]}',
    "runs/exp1/0.1/paper.draft": b"",
    "runs/exp1/0.5/process.json": b'{"format": 1, "tokenizer": "bpe"}',
    "runs/exp1/0.5/history.json": b"{}",
    "runs/exp2/0.01/events.out": b"",
    "pruned": b"a model",
    f"nodes/{NODE}/watched/list.txt": b"",
    f"targets/{NODE}.json": b'[{"targets": ["mine:9100"], "labels": {}}]',
}


def finished(root, run):
    writer = Writer(root, a_process(run, status="finished"))
    writer.close()
    return writer.folder


def age(root):
    for path in root.rglob("*"):
        os.utime(path, (time.time() - 3 * 86400,) * 2, follow_symlinks=False)


def files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "state"
    finished(root, "exp1")
    for name, content in USERS.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    age(root)
    return root


def test_only_recordings_are_counted(project):
    prune(project, NODE, MIB)
    assert (project / "runs/exp1/0.1/process.json").exists()


def test_only_our_files_are_deleted_and_readers_pass_over_the_rest(project):
    assert [path.name for path in reader.process_folders(project / "runs/exp1")] == ["0.1"]
    prune(project, NODE, 0)
    assert Node(project, NODE).refresh() == reader.run_folders(project) == []
    address.publish(load_settings(node=NODE), "127.0.0.1", 1, "token")
    address.withdraw(load_settings(node=NODE))
    assert files(project) == USERS | {"nodes/.pruned": b"", f"nodes/{NODE}/pruned": b""}


def test_nothing_is_deleted_through_a_link(tmp_path):
    root, archive = tmp_path / "state", tmp_path / "archive"
    kept, own = finished(archive, "kept"), finished(root, "own")
    (root / "runs/linked").symlink_to(kept.parent)
    (own.parent / "1.1").symlink_to(kept)
    (own / layout.HISTORY_FILE).symlink_to(kept / layout.PROCESS_FILE)
    age(tmp_path)
    before = files(archive)
    prune(root, NODE, 0)
    assert files(archive) == before and os.listdir(own) == [layout.HISTORY_FILE]


def test_a_sparse_file_counts_by_its_size_on_disk(tmp_path):
    folder = finished(tmp_path, "run")
    with (folder / "oom-snapshot.pickle.1.2.draft").open("wb") as draft:
        draft.truncate(100 * MIB)
    age(tmp_path)
    prune(tmp_path, NODE, MIB)
    assert folder.exists()
    age(tmp_path)
    prune(tmp_path, NODE, 0)
    assert not folder.parent.exists()


def test_a_discarded_recording_leaves_the_user_s_file(tmp_path):
    writer = Writer(tmp_path, a_process())
    (writer.folder / "model.pt").touch()
    writer.discard()
    assert os.listdir(writer.folder) == ["model.pt"]


def test_each_node_cleans_up_whatever_another_has_just_done(tmp_path):
    shutil.rmtree(finished(tmp_path, "deleted"))
    prune(tmp_path, "another-node", 0)
    assert os.listdir(layout.watched_folder(tmp_path, NODE))
    prune(tmp_path, NODE, 0)
    assert not os.listdir(layout.watched_folder(tmp_path, NODE))
