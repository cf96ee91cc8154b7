"""The service's life: who starts it, what it survives, and when it leaves."""

import json
import os
import shutil
import socket
import time

import psutil
import pytest
from jobs import run, wait_for
from recordings import an_alert
from services import Service, Webhook, answers, client, parse_metrics, rig_fixture  # noqa: F401

from memwatch.service import web
from memwatch.service.address import publish
from memwatch.service.node import Node
from memwatch.settings import load_settings

pytestmark = pytest.mark.slow

AS_PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}


def statuses(metrics):
    return {(labels["run"], labels["status"]) for labels, _ in metrics.get("process_status", [])}


def test_sixteen_jobs_that_start_at_once_share_one_detached_service(rig, tmp_path):
    jobs = [rig.job(run=f"run-{number}", start_service=True, wait=False) for number in range(16)]
    for job in jobs:
        job.wait_for_write()
    service = Service()
    assert statuses(service.metrics()) == {(f"run-{number}", "running") for number in range(16)}
    pid = service.published()["pid"]
    assert os.getsid(pid) != os.getsid(0)
    assert not any(psutil.Process(job.pid).children(recursive=True) for job in jobs)
    assert not any("libtorch" in region.path for region in psutil.Process(pid).memory_maps())
    assert (service.folder / "service.log").read_text() == ""
    targets = json.loads((tmp_path / "state/targets/node-a.json").read_text())
    assert targets == [{"targets": [service.url.removeprefix("http://")]}]
    shared = [path for path in (tmp_path / "state").rglob("*") if not path.is_symlink() and path.stat().st_mode & 0o77]
    assert shared == []


def test_a_job_replaces_a_killed_service_which_finds_the_kill_that_it_missed(rig):
    target = rig.serve(Webhook())
    survivor, victim = rig.job(start_service=True), rig.job(run="victim", urls=[target.url])
    service = Service()
    service.kill()
    # Its process id now belongs to a live process, which must not make it look alive.
    victim.update(pid=survivor.pid)
    victim.kill()
    survivor.update(steps=501)
    assert wait_for(lambda: target.bodies)[0][0]["labels"]["alertname"] == "MemwatchJobKilled"
    assert statuses(service.metrics()) == {("train", "running"), ("victim", "killed")}


def test_a_job_s_service_stays_for_live_jobs_and_owed_alerts_and_then_leaves(rig, tmp_path):
    target = rig.serve(Webhook())
    target.status = 500
    job = rig.job(urls=[target.url])
    service = rig.service(by_a_job=True, service__LINGER_SECONDS=0.5)
    assert service.url
    time.sleep(1)
    job.finish(alerts=[an_alert()])
    wait_for(lambda: len(target.bodies) >= 3)
    assert service.runs()
    target.status = 200
    assert service.process.wait(60) == 0
    assert (job.folder / "delivered.json").exists()
    assert not (tmp_path / "state/targets/node-a.json").exists()


def test_a_job_s_service_leaves_when_its_folder_is_deleted(rig, tmp_path):
    service = rig.service(by_a_job=True)
    assert service.url
    shutil.rmtree(tmp_path / "state")
    assert service.process.wait(60) == 0


def test_a_job_s_service_makes_way_for_a_newer_job_that_it_cannot_read_at_all(rig):
    rig.job()
    service = rig.service(by_a_job=True, service__LINGER_SECONDS=0.5)
    assert statuses(service.metrics()) == {("train", "running")}
    (rig.job(run="newer").folder / "process.json").write_text('{"format": 2, "everything": "renamed"}')
    assert service.process.wait(60) == 0
    assert "format 2 is newer" in service.log.read_text()


def test_a_busy_port_stops_no_delivery_and_is_taken_once_free(rig, monkeypatch):
    target = rig.serve(Webhook())
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        address = f"127.0.0.1:{occupant.getsockname()[1]}"
        monkeypatch.setenv("MEMWATCH_LISTEN", address)
        refused = run(["memwatch", "serve"], check=False)
        assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
        assert f"MEMWATCH_LISTEN: cannot listen on {address}" in refused.stderr
        rig.job(urls=[target.url], alerts=[an_alert()])
        service = rig.service(by_a_job=True)
        wait_for(lambda: target.bodies)
    assert service.url == f"http://{address}"


def test_only_the_default_address_falls_back_to_a_free_port(monkeypatch, tmp_path):
    assert web.DEFAULT_LISTEN == ("127.0.0.1", 21940)
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        monkeypatch.setattr(web, "DEFAULT_LISTEN", occupant.getsockname())
        with web.make_server(load_settings(), Node(tmp_path, "a"), "token") as server:
            assert server.server_name == "127.0.0.1" and server.server_port != occupant.getsockname()[1]


def test_a_service_on_every_interface_is_published_under_its_node_s_name(tmp_path):
    (tmp_path / "state/nodes/gpu-07").mkdir(parents=True)
    assert publish(load_settings(node="gpu-07"), "0.0.0.0", 4000, "token") == "localhost:4000"
    assert json.loads((tmp_path / "state/targets/gpu-07.json").read_text()) == [{"targets": ["gpu-07:4000"]}]


def test_a_second_service_is_refused_and_the_token_is_in_no_log(rig):
    service = rig.service()
    token = wait_for(service.published)["token"]
    refused = run(["memwatch", "serve"], check=False)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1) and "already running" in refused.stderr
    client.get(f"{service.url}/?token={token}")
    assert answers(f"{service.url}/healthz") and not answers(f"{service.url}/")
    assert service.url in service.log.read_text() and token not in service.log.read_text()


def test_bad_recordings_are_skipped_counted_and_logged_once(rig):
    rig.job(run="good")
    whole = (rig.job(run="model").folder / "process.json").read_bytes()
    contents = {
        "torn": whole[: len(whole) // 2],
        "empty": b"",
        "foreign": b'{"format": 1, "hello": "world"}',
        "binary": bytes(range(256)),
        "deep": b"[" * 100_000,
        "newer": b'{"format": 2}',
    }
    service = rig.service()
    for name, content in contents.items():
        job = rig.job(run=name)
        (job.folder / "draft").write_bytes(content)
        (job.folder / "draft").replace(job.folder / "process.json")
    rig.job(run="absurd", steps=10**400, ring_file="/nowhere/memwatch-ring-x", step_seconds=1e308)
    pruned = rig.job(run="pruned")
    pruned.finish()
    shutil.rmtree(pruned.folder)
    for _ in range(2):
        metrics = service.metrics()
        assert {run for run, _ in statuses(metrics)} - {"absurd"} == {"good", "model"}
    assert len(contents) <= metrics["unreadable_recordings"][0][1] <= len(contents) + 1
    assert [service.log.read_text().count(f"/{name}/0.1/") for name in contents] == [1] * len(contents)


def test_a_recording_that_moves_is_followed(rig):
    job = rig.job()
    service = rig.service(serve__TICK_SECONDS=600)
    assert [labels["rank"] for labels, _ in service.metrics()["running"]] == ["0"]
    shutil.rmtree(job.folder)
    rig.job()  # takes the place that the first has left
    job.update(rank=5)
    assert sorted(labels["rank"] for labels, _ in service.metrics()["running"]) == ["0", "5"]


def test_scrapers_that_hang_hold_up_no_scrape_and_no_alert(rig):
    target = rig.serve(Webhook())
    jobs = [rig.job(rank=rank, urls=[target.url]) for rank in range(4)]
    service = rig.service()
    for request in [b"", b"GET /metr", b"GET /metrics HTTP/1.1\r\n\r\n"] * 5:
        hung = rig.enter_context(socket.socket())
        hung.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        hung.connect(("127.0.0.1", int(service.url.rpartition(":")[2])))
        hung.sendall(request)
    jobs[0].kill()
    assert len(service.metrics()["running"]) == 4
    wait_for(lambda: target.bodies)


def test_a_stopped_service_waits_for_prometheus_to_see_how_the_job_ended(rig):
    job = rig.job()
    service = rig.service(service___LAST_SCRAPE_SECONDS=600)
    url = f"{service.url}/metrics"
    client.get(url, headers=AS_PROMETHEUS)
    job.finish()
    service.process.terminate()
    time.sleep(3)
    assert statuses(parse_metrics(client.get(url, headers=AS_PROMETHEUS).text)) == {("train", "finished")}
    assert service.process.wait(60) == 0
