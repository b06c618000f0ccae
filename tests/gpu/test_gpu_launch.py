"""Which GPUs a run takes, and what reaches them."""

import json
import os
import subprocess
import sys

import jobs
import pytest
import torch
from helpers import EXPKIT, cli, plain_environment, reach, status_of, until
from simulated_cuda import UUIDS

import expkit as ek
from expkit.config.settings import RunSettings
from expkit.launcher.devices import placement as devices


def uuids(job):
    return job.gather(f"GPU-{torch.cuda.get_device_properties(job.device).uuid}")


def test_one_rank_per_gpu_on_nccl_with_no_context_on_another(gpus):
    def train(job):
        torch.distributed.all_reduce(total := torch.ones(1, device=job.device))
        received = job.gather(total)
        job.track(model=job.wrap(torch.nn.Linear(2, 2)))
        for _ in job.batches(range(64), batch_size=job.world_size, steps=3):
            job.log(total=total)
        contexts = [i for i in range(job.world_size) if torch._C._cuda_hasPrimaryContext(i)]
        return job.gather([str(job.device), contexts, {str(each.device) for each in received}, total.item()])

    expected = [[f"cuda:{i}", [i], {f"cuda:{i}"}, gpus.count] for i in range(gpus.count)]
    assert (run := ek.launch({}, train)).wait() == expected
    assert len(json.loads((run.dir / "environment.json").read_text())["gpus"]) >= gpus.count
    with pytest.raises(ek.ConfigError, match=r"run\.devices=cpu"):
        ek.launch({}, train, nproc=gpus.count + 1)


def test_devices_picks_the_gpu_and_only_gloo_shares_one(gpus):
    last = gpus.count - 1
    (uuid,) = ek.launch({"run": {"devices": [last]}}, uuids).wait()
    assert ek.launch({}, uuids).wait()[-1] == uuid
    assert ek.launch({"run": {"devices": last, "backend": "gloo"}}, uuids, nproc=2).wait() == [uuid] * 2
    with pytest.raises(ek.ConfigError, match="need a GPU each"):
        ek.launch({"run": {"devices": last}}, uuids, nproc=2)


FROM_A_SESSION = """
import torch, expkit as ek

weights = torch.ones(3).cuda() * 2
teacher = torch.nn.Linear(3, 3).cuda().requires_grad_(False)

def train(job):
    x, y = torch.ones(2, 3, device=job.device), torch.zeros(2, dtype=torch.long, device=job.device)
    loss = torch.nn.functional.cross_entropy(teacher(x), y, weight=weights)
    return job.gather(loss.device == weights.device == job.device)

print(ek.launch({}, train).wait() == [True] * torch.cuda.device_count())
print(ek.launch({"run": {"devices": "cpu"}}, train).wait(), ek.launch({}, train, debug=True).wait())
"""


def test_gpu_tensors_of_a_launching_process_arrive_on_each_ranks_device():
    done = subprocess.run([sys.executable, "-c", FROM_A_SESSION], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["True", "[True] [True]"], done.stderr


def test_resume_with_tracking_before_the_wrap_and_expanded_batches():
    def train(job):
        model = torch.nn.Linear(2, 2)
        job.track(model=model, opt=(opt := torch.optim.Adam(model.parameters())))
        job.wrap(model)
        options = {"collate_fn": lambda items: torch.ones(2).expand(len(items), 2), "num_workers": 1}
        for x in job.batches(range(8), batch_size=2, steps=job.cfg.steps, **options):
            job.backward(model(x).sum())
            job.update(opt)
        return job.step

    (run := ek.launch({"steps": 2}, train, nproc=1)).wait()
    assert run.resume("steps=4").wait() == 4


def test_gpu_is_locked_however_it_is_spelt_and_its_use_is_shown(monkeypatch):
    (uuid,) = ek.launch({"run": {"devices": 0}}, uuids).wait()
    first = ek.launch({"run": {"devices": 0}}, jobs.endless)
    assert {"gpu", "gpu_memory"} <= until(lambda: status_of(first).usage)[0].keys()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid[:12])
    second = ek.launch(jobs.config(), jobs.flat)
    assert second.status == "queued" and f"{first.name} holds GPU " in repr(second) and "GPU-" not in repr(second)
    first.stop()
    assert second.wait() == 20


def test_idle_gpus_are_taken_first_and_a_full_one_is_named(gpus):
    gpus.pretend(busy={0: (100, 15 * 10**9, os.getpid()), 1: (0, 5 * 10**8, 0)})
    run = ek.launch({}, uuids, nproc=2)
    assert run.wait() == UUIDS[2:] and run.notes == [] and "2 ranks on GPU 2, 3" in run.logs(0)
    run = ek.launch({}, uuids, nproc=3)
    assert run.wait() == UUIDS[1:] and run.notes == []
    run = ek.launch({}, uuids)
    assert run.wait() == UUIDS
    (note,) = run.notes
    assert "GPU 0 is used by another program" in note and f"process {os.getpid()}" in note and "15.0 of 16.0 GB" in note


def test_index_is_cudas_where_nvml_counts_otherwise(gpus):
    gpus.pretend(count=2, names=["A", "Faster"], busy={1: (37, 10**6, 0)})
    run = ek.launch({"run": {"devices": 0}}, lambda job: (print(*uuids(job)), jobs.endless(job)))
    reach(run, 1)
    assert UUIDS[1] in run.logs(0) and "1 rank on GPU 1" in run.logs(0)
    assert until(lambda: status_of(run).usage)[0]["gpu"] == 37


def test_runs_side_by_side_share_out_the_cores(gpus, monkeypatch):
    gpus.pretend(count=4)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(devices, "count_cores", lambda: 128)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    assert [devices.place(RunSettings(nproc=ranks)).threads for ranks in (1, 2, 4)] == [32] * 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert devices.place(RunSettings()).threads == 32
    monkeypatch.setattr(devices, "count_cores", lambda: 16)  # as a scheduler leaves it
    assert devices.place(RunSettings()).threads == 16


def test_build_for_the_cpu_on_a_machine_with_a_gpu_gets_a_note(gpus, monkeypatch):
    gpus.pretend(count=1)
    monkeypatch.delenv("PYTHONPATH")  # NVML stays, and torch is as it was built
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    runs = [ek.launch({"run": {"devices": where}}, lambda job: job.device.type) for where in ("auto", "cpu")]
    assert [run.wait() for run in runs] == ["cpu", "cpu"] and runs[1].notes == []
    assert "trains on the CPU" in runs[0].notes[0] and "Install a CUDA build" in runs[0].notes[0]


def test_doctor_says_who_holds_each_gpu_and_tries_the_free_ones(gpus):
    gpus.pretend(busy={1: (90, 8 * 10**9, os.getpid())})
    reach(run := ek.launch({"run": {"devices": 2}}, jobs.endless), 1)
    run.pause()
    lines = {line[7:20].strip(): line for line in cli("doctor").stdout.splitlines()}
    assert (
        lines["GPU 0"].endswith("Free.") and f"process {os.getpid()}" in lines["GPU 1"] and run.name in lines["GPU 2"]
    )
    assert "2 GPUs over NCCL" in lines["collective"] and lines["resume"].startswith("ok")


@pytest.fixture
def own_config(project):
    (project / "own.py").write_text(
        "import torch\ndef uuids(job): return job.gather(f'GPU-{torch.cuda.get_device_properties(job.device).uuid}')"
    )
    (project / "own.yaml").write_text("run: {entry: 'own.py:uuids'}")


def as_tasks(seen):
    """Two tasks as srun starts them, which see these GPUs. Returns their exit codes and output."""
    tasks = []
    for rank, visible in enumerate(seen):
        task = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_STEP_NUM_TASKS": 2, "SLURM_GTIDS": "0,1"}
        variables = plain_environment(CUDA_VISIBLE_DEVICES=visible, **{name: str(v) for name, v in task.items()})
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        tasks.append(subprocess.Popen([*EXPKIT, "train", "own.yaml"], env=variables, **output))
    outputs = [task.communicate()[0] for task in tasks]
    return [task.returncode for task in tasks], "".join(outputs)


def test_tasks_of_another_launcher_are_told_apart_by_uuid(gpus, own_config):
    gpus.pretend(count=4)
    codes, output = as_tasks(["3", "1"])
    assert codes == [0, 0], output
    assert ek.runs()[-1].wait() == [UUIDS[3], UUIDS[1]]
    codes, output = as_tasks(["2", UUIDS[2]])
    assert codes == [1, 1] and "2 ranks need a GPU each" in output


def test_torchrun_with_virtual_local_ranks(gpus, own_config):
    gpus.ranks(2, may_share=False)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*torchrun, "--virtual-local-rank", "-m", "expkit", "train", "own.yaml"], env=plain_environment(), check=True
    )
    assert len(set(ek.runs()[-1].wait())) == 2
