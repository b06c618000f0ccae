"""The CUDA paths. These skip on a machine without a GPU."""

import os

import jobs
import pytest
import torch
from helpers import assert_same_run, until
from live_kernel import Kernel
from test_kernel import CELLS

import expkit as ek
from expkit.launcher.devices import count_gpus

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    """The number of GPUs, which the other tests hide."""
    if (visible := os.environ["EXPKIT_TEST_GPUS"]) == "all":
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if not (count := count_gpus()):
        pytest.skip("there is no CUDA device")
    return count


def test_one_rank_per_gpu_on_nccl(gpus):
    def train(job):
        torch.distributed.all_reduce(total := torch.ones(1, device=job.device))
        return job.gather([str(job.device), torch.cuda.current_device(), total.item()])

    assert ek.launch({}, train).wait() == [[f"cuda:{i}", i, gpus] for i in range(gpus)]
    with pytest.raises(ek.ConfigError, match=r"run\.devices=cpu"):
        ek.launch({}, train, nproc=gpus + 1)


def test_devices_picks_the_gpu(gpus):
    def train(job):
        return job.gather(str(torch.cuda.get_device_properties(job.device).uuid))

    assert ek.launch({"run": {"devices": [gpus - 1]}}, train).wait() == ek.launch({}, train).wait()[-1:]


def test_launch_after_the_kernel_has_used_cuda(project):
    kernel = Kernel(project)
    try:
        kernel.run(CELLS + "\npoints = (points.cuda() * 2).cpu(); scale = torch.ones(1).cuda()")
        assert (
            kernel.run("print(ek.launch({'steps': 5}, lambda job: train(job) * scale.item() > 0, nproc=1).wait())")
            == "True\n"
        )
    finally:
        kernel.close()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_deterministic_resume_is_exact(precision, gpus):
    cfg = ek.load_config(
        jobs.FIT, overrides=["run.deterministic=true", f"run.precision={precision}", "data.num_workers=1"]
    )
    jobs.plant(8, "raise")
    with pytest.raises(ek.RunFailed, match="planted"):
        (run := ek.launch(cfg, jobs.fitted, nproc=min(gpus, 4))).wait()
    run.resume().wait()
    (whole := ek.launch(cfg, jobs.fitted, nproc=min(gpus, 4))).wait()
    assert_same_run(run, whole)
    assert run.notes == [] and run.last.load()["model"]["0.weight"].is_cpu


def test_logging_does_not_wait_for_the_device():
    def train(job):
        for x in job.batches(torch.ones(8, 2), batch_size=2):
            with job._rank.recorder.lock:  # the mode would hold for the flushing thread too
                torch.cuda.set_sync_debug_mode("error")
                job.log(total=x.sum())
                torch.cuda.set_sync_debug_mode("default")

    (run := ek.launch({}, train, nproc=1)).wait()
    assert list(run.metrics()["total"]) == [4] * 4


def test_logging_and_control_cause_no_host_sync_and_batches_arrive_whole():
    def train(job):
        data, total = torch.utils.data.TensorDataset(torch.arange(4096.0)), torch.zeros((), device=job.device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for (x,) in job.batches(data, batch_size=8):
                total += x.sum()
                job.log(mean=x.mean())
        syncs = sum(event.count for event in profile.key_averages() if event.key == "aten::_local_scalar_dense")
        return total.item(), syncs

    total, syncs = ek.launch({"run": {"devices": "cuda"}}, train, nproc=1).wait()
    assert total == 4096 * 4095 / 2 and syncs < 20


@pytest.mark.parametrize("strategy", ["zero", "fsdp"])
def test_sharded_run_resumes_exactly(strategy):
    cfg = jobs.config(f"run.strategy={strategy}", "run.devices=cuda", "run.deterministic=true", "batch=48")
    (whole := ek.launch(cfg, jobs.flat)).wait()
    jobs.plant(7, "raise")
    with pytest.raises(ek.RunFailed):
        (broken := ek.launch(cfg, jobs.flat)).wait()
    broken.resume().wait()
    assert_same_run(broken, whole)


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


def test_second_run_queues_for_the_gpus():
    first = ek.launch({"batch": 48, "run": {"devices": "cuda"}}, jobs.endless)
    until(lambda: first.step)
    second = ek.launch(jobs.config("run.devices=cuda", "batch=48"), jobs.flat)
    assert second.status == "queued" and first.name in repr(second)
    first.stop()
    assert second.wait() == 20
