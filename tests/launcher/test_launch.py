"""What a launch checks, ships and stores."""

import json
import os
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import jobs
import psutil
import pytest
import torch
from helpers import assert_same_run, lasting_pids, pids_of, plain_environment, reach, until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import expkit as ek
from expkit.config.settings import RunSettings
from expkit.launcher.code import serialization as shipping
from expkit.launcher.code import snapshot
from expkit.launcher.devices import gpus
from expkit.launcher.devices import placement as devices
from expkit.launcher.devices.gpus import visibility_variables
from expkit.launcher.devices.placement import count_cores, place


def test_digits_reaches_its_accuracy_and_tensorboard_reads_it(configs):
    run = ek.launch("configs/digits.yaml", nproc=2)
    assert run.status in ("starting", "running")
    assert run.wait()["val/accuracy"] >= 0.96
    events, table = EventAccumulator(str(run.dir / "tensorboard")).Reload(), run.metrics()
    for name in ("train/loss", "val/loss", "val/accuracy"):
        assert {e.step: e.value for e in events.Scalars(name)} == pytest.approx(table[name].dropna().to_dict())
    assert run.best.metrics["val/accuracy"] == table["val/accuracy"].max()


def test_runs_at_once_share_nothing_and_listen_on_loopback_only():
    runs = [ek.launch({}, jobs.endless, nproc=2) for _ in range(2)]
    addresses = []
    for run in runs:
        reach(run, 1)
        sockets = []
        for pid in pids_of(run):
            try:
                sockets += psutil.Process(pid).net_connections()
            except psutil.NoSuchProcess:
                assert pid not in lasting_pids(run)
        addresses += [c.laddr for c in sockets if c.status == "LISTEN"]
    assert runs[0].dir != runs[1].dir and ek.runs() == runs
    assert len(set(addresses)) == len(addresses) and {address.ip for address in addresses} == {"127.0.0.1"}


def test_cores_are_shared_out_and_every_rank_gets_one_config():
    cfg = {"stamp": "${now:%H%M%S%f}", "secret": "${oc.env:HOME}", "unread": "${oc.env:NOT_SET_ANYWHERE}"}
    run = ek.launch(cfg, lambda job: job.gather([torch.get_num_threads(), job.cfg.stamp, job.cfg.secret]), nproc=2)
    threads = min(max(count_cores() // 2, 1), int(os.environ.get("OMP_NUM_THREADS", "999")))
    assert run.wait() == [[threads, run.config.stamp, os.environ["HOME"]]] * 2
    assert "${oc.env:HOME}" in (run.dir / "config.yaml").read_text()


def test_spawned_ranks_give_the_same_run():
    runs = [ek.launch(jobs.config(f"run.start_method={how}"), jobs.flat, nproc=2) for how in ("fork", "spawn")]
    assert [run.wait() for run in runs] == [20, 20]
    assert_same_run(*runs)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="it takes a CUDA build of torch, though no GPU")
def test_counting_mig_slices_leaves_later_forks_usable():
    script = """
import os, torch
from unittest import mock
from expkit.launcher.devices.gpus import count_gpus
with mock.patch("os.path.exists", return_value=True):
    count_gpus()
if not os.fork():
    os._exit(torch.cuda._is_in_bad_fork())
print(os.wait()[1])
"""
    variables = plain_environment(CUDA_VISIBLE_DEVICES="MIG-1234")
    assert subprocess.check_output([sys.executable, "-c", script], env=variables) == b"0\n"


def test_inherited_scheduler_variables_are_ignored():
    script = "import expkit as ek; print(ek.launch({}, lambda job: job.gather(job.rank), nproc=2).wait())"
    inherited = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "RANK": "5", "WORLD_SIZE": "8", "MASTER_PORT": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=plain_environment(**inherited)) == b"[0, 1]\n"


@pytest.mark.parametrize("devices", ["cuda", 0, [0, 1]])
def test_missing_gpus_name_the_cpu_alternative(devices):
    with pytest.raises(ek.ConfigError, match=r"run.devices: .*no GPUs.*`run.devices=cpu`"):
        ek.launch({"run": {"devices": devices}}, jobs.flat)
    assert not Path("runs").exists()


def test_gpus_are_counted_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    assert place(RunSettings(), available=3).gpus == ("4", "5", "7")
    chosen = place(RunSettings(devices=[2, 0]), available=3)
    assert (chosen.world_size, chosen.gpus, chosen.device(1)) == (2, ("7", "4"), "cuda:1")


def test_on_rocm_the_variable_of_hip_is_read_and_written(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,5,6,7")
    chosen = place(RunSettings(devices=[2]), available=4).gpus
    for name, value in visibility_variables(chosen).items():
        monkeypatch.setenv(name, value)
    assert chosen == ("6",) and torch.cuda._parse_visible_devices() == [6]


def test_mac_is_told_that_its_gpu_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(gpus, "list_gpus", list)
    monkeypatch.setattr(
        gpus.os.path, "exists", lambda path, real=os.path.exists: "/dev/" not in str(path) and real(path)
    )
    monkeypatch.setattr(devices, "count_gpus", lambda: 0)
    assert ek.launch({}, lambda job: 1, debug=True).notes == []  # the tests hide all GPUs, on purpose
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert "trains on the CPU. expkit does not use a Mac's GPU" in ek.launch({}, lambda job: 2, debug=True).notes[0]


@pytest.mark.parametrize(("given", "spins"), [({}, False), ({"OMP_WAIT_POLICY": "ACTIVE"}, True)])
def test_waiting_threads_sleep_unless_the_user_says_otherwise(given, spins):
    """OpenMP prints what it has read, so this shows that the setting came before torch was imported."""
    script = "import expkit as ek; (run := ek.launch({}, lambda job: 1)).wait(); print(run.logs())"
    variables = {name: value for name, value in plain_environment().items() if name != "OMP_WAIT_POLICY"}
    variables |= {"OMP_DISPLAY_ENV": "verbose", **given}
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert ("GOMP_SPINCOUNT = '0'" not in output) == spins


def test_run_under_jupyterhub_is_told_that_it_may_end_with_the_server():
    script = "import expkit as ek; (run := ek.launch({}, lambda job: 1)).wait(); print(run.notes)"
    output = subprocess.check_output([sys.executable, "-c", script], env=plain_environment(JUPYTERHUB_USER="a"))
    assert b"Under JupyterHub, a run may end" in output


def test_launch_never_overwrites(project):
    (run := ek.launch({}, lambda job: 1, dir="here")).wait()
    with pytest.raises(ek.RunError, match="already holds a run"):
        ek.launch({}, lambda job: 2, dir="here")
    (project / "mine").mkdir()
    (project / "mine" / "config.yaml").write_text("precious: true")
    with pytest.raises(ek.RunError, match="would overwrite"):
        ek.launch({}, lambda job: 2, dir="mine")
    assert run.wait() == 1 and os.listdir("mine") == ["config.yaml"]


def test_captures_are_named(monkeypatch):
    lock, model, big = threading.Lock(), torch.nn.Linear(2, 2), torch.zeros(20_000_000)

    def helper():
        return lock

    with pytest.raises(ek.RunError, match=r"`lock`.*cannot be sent"):
        ek.launch({}, lambda job: helper())
    with pytest.warns(UserWarning, match=r"`model`.*copied.*load_into"):
        assert torch.equal(ek.launch({}, lambda job: model.weight).wait(), model.weight)
    with pytest.warns(UserWarning, match=r"`big`.*80 MB"):
        assert ek.launch({}, lambda job: len(big)).wait() == len(big)
    monkeypatch.setattr(shipping, "TOO_LARGE", 60_000_000)
    with pytest.raises(ek.RunError, match=r"`big`.*limit"):
        ek.launch({}, lambda job: len(big))
    assert len(ek.runs()) == 2


def test_prints_go_to_each_ranks_log():
    def train(job):
        print(f"hello from {job.rank}")
        os.write(2, b"from C, with no newline")

    (run := ek.launch({}, train, nproc=2)).wait()
    assert "rank1 INFO hello from 1" in run.logs(1) and "hello from 0" not in run.logs(1)
    assert "rank0 WARNING from C, with no newline" in run.logs(0)


def test_snapshot_and_environment(project, monkeypatch):
    files = {"kept.py": 10, "pkg/kept.py": 10, "ignored.py": 10, "huge.py": 5_000_001, "last.txt": 4_000_000, ".env": 1}
    for name, size in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("#" * size)
    Path(".gitignore").write_text("ignored.py\n")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "kept.py"], ["commit", "-qm", "start"]):
        subprocess.run([*git, *command], check=True)
    monkeypatch.setattr(snapshot, "MAX_TOTAL", 3_000_000)
    for _ in range(2):
        (run := ek.launch({}, lambda job: None)).wait()
    copy = run.dir / "code/0/project"
    assert sorted(str(p.relative_to(copy)) for p in copy.rglob("*") if p.is_file()) == [
        "kept.py",
        "pkg/kept.py",
        "settings.ini",
    ]
    assert "huge.py" in run.notes[0]
    text = (run.dir / "environment.json").read_text()
    environment, commit = json.loads(text), subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert environment["git"] == {"commit": commit, "dirty": True} and environment["devices"] == ["cpu"]
    assert (
        torch.__version__.startswith(environment["torch"]) and environment["command"] and os.environ["PATH"] not in text
    )


def test_result_that_cannot_be_kept_does_not_fail_the_run():
    run = ek.launch({}, lambda job: {"model": torch.nn.ReLU()})
    assert run.wait() is None and "`result.model` is a ReLU" in run.notes[0]


def test_likely_slips_get_a_warning():
    with pytest.warns(UserWarning, match="`rnu`. Did you mean `run`"):
        first = ek.launch({"rnu": {"seed": 1}}, jobs.endless)
    with pytest.warns(UserWarning) as caught:
        ek.launch({"rnu": {"seed": 1}}, jobs.endless)
    assert f"{first.name} has the same config, and is still going" in str(caught[-1].message)


def test_debug_run_leaves_torchs_settings_as_they_were():
    def settings():
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        flags = [cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32, matmul.fp32_precision]
        return [*flags, torch.get_float32_matmul_precision(), os.environ.get("CUBLAS_WORKSPACE_CONFIG")]

    before = settings()
    for changes in ({"tf32": True, "cudnn_benchmark": True}, {"tf32": False, "deterministic": True}):
        assert ek.launch({"run": changes}, lambda job: settings(), debug=True).wait() != before == settings()


def test_finished_debug_run_is_not_interrupted_however_slowly_it_winds_down(monkeypatch):
    destroy = torch.distributed.destroy_process_group

    def slowly():
        until(lambda: ek.runs()[0].status == "finished")  # the supervisor has lost its patience
        destroy()

    monkeypatch.setattr(torch.distributed, "destroy_process_group", slowly)
    assert ek.launch({}, lambda job: 1, debug=True).wait() == 1


def test_duplicate_of_a_live_run_is_noticed_at_any_hour(monkeypatch):
    times = iter(["20260101-200001", "20260101-205959"])
    monkeypatch.setattr(
        "expkit.store.run_folder.time", types.SimpleNamespace(time=time.time, strftime=lambda _: next(times))
    )
    ek.launch({}, jobs.endless)
    with pytest.warns(UserWarning, match="endless-20260101-200001 has the same config"):
        ek.launch({}, jobs.endless)
