"""DDP's buckets: their order, what freezing does to them, DDP's options, and exact resumes through all of it."""

import jobs
import pytest
import torch
from helpers import assert_same_run
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import expkit as ek

CONFIG = {"run": {"threads": 1, "checkpoint": {"every": 1, "keep": None}}}


class EmbeddingLast(nn.Module):
    """Its first layer is registered last. Each weight is just over a megabyte, and so fills a small bucket."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*[nn.Linear(520, 520, bias=False) for _ in range(3)])
        self.embed = nn.Linear(520, 520, bias=False)

    def forward(self, x):
        return self.body(self.embed(nn.functional.pad(x, (0, 514))))[:, :3]


def train_with(job, model, before_step=lambda: None):
    job.track(opt=(opt := torch.optim.SGD(model.parameters(), lr=0.1)))
    for x, y in job.batches(jobs.Augmented(), batch_size=12, steps=9):
        jobs.fault(job)
        before_step()
        loss = nn.functional.cross_entropy(model(x), y)
        job.backward(loss)
        job.update(opt)
        job.log(loss=loss)


def watched(job):
    """By step, the layers that DDP sent, in order, and how many gradients there were when it sent the first."""
    model, sent = EmbeddingLast(), {}
    names = {parameter: name.removesuffix(".weight") for name, parameter in model.named_parameters()}

    def hook(state, bucket):
        ready = sum(parameter.grad is not None for parameter in names)
        sent.setdefault(job.step, [ready, []])[1].extend(names[parameter] for parameter in bucket.parameters())
        return allreduce_hook(state, bucket)

    def unfreeze():
        if job.step == job.cfg.get("unfreeze"):
            model.requires_grad_(True)

    model.body[1].requires_grad_("unfreeze" not in job.cfg)
    job.wrap(model, ddp={"comm_hook": hook, "bucket_cap_mb": 1}, find_unused=job.cfg.get("find_unused", False))
    train_with(job, model, unfreeze)
    return sent


def assert_resumes_exactly(whole, cfg, function, steps):
    for step in steps:
        jobs.plant(step, "raise")
    run = ek.launch(cfg, function, nproc=3, overrides=[f"run.max_restarts={len(steps)}"])
    run.wait()
    assert len(run.notes) == len(steps)
    assert_same_run(run, whole)


BACKWARD = ["body.2", "body.1", "body.0", "embed"]


@pytest.mark.parametrize("find_unused", [False, True])
def test_buckets_follow_the_backward_pass_and_resume_exactly(find_unused):
    sent = (whole := ek.launch(cfg := CONFIG | {"find_unused": find_unused}, watched, nproc=3)).wait()
    assert sent[1] == [4, ["embed", "body.2", "body.1", "body.0"]]  # the guess, with nothing sent until the end
    assert all(sent[step] == [1, BACKWARD] for step in range(2, 10))
    assert_resumes_exactly(whole, cfg, watched, [2, 5])


def test_unfreezing_keeps_the_overlap_and_resumes_exactly():
    sent = (whole := ek.launch(cfg := CONFIG | {"unfreeze": 4}, watched, nproc=3)).wait()
    assert sent[3] == [1, ["body.2", "body.0", "embed"]] and sorted(sent) == [1, 2, 3, 6, 7, 8, 9]
    assert sent[6] == sent[9] == [1, BACKWARD] and whole.notes == []
    assert_resumes_exactly(whole, cfg, watched, [5, 6, 8])


def test_gradients_that_ddp_does_not_cover_are_averaged_in_buckets():
    def train(job):
        model = nn.Sequential(nn.Linear(6, 3), *[nn.Linear(3, 3) for _ in range(20)])
        model[0].spare = nn.Parameter(torch.ones(2))
        job.wrap(model.requires_grad_(False)).requires_grad_(True)
        calls, real = [], torch.distributed.all_reduce
        torch.distributed.all_reduce = lambda *args: (calls.append(job.step), real(*args))
        job.track(opt=(opt := torch.optim.SGD(model.parameters(), lr=0.1)))
        for x, _ in job.batches(jobs.Augmented(), batch_size=12, steps=100):
            model(x).square().mean().backward()
            job.update(opt)
        first, second = job.gather(nn.utils.parameters_to_vector(model.parameters()).detach())
        return calls.count(50), torch.equal(first, second)

    run = ek.launch({}, train, nproc=2)
    assert run.wait() == (2, True) and "`0.spare` gets none" in run.notes[0]


def test_loop_that_keeps_changing_what_is_frozen_seldom_rebuilds():
    def train(job):
        model, built = job.wrap(nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 3))), []
        for x, _ in job.batches(jobs.Augmented(), batch_size=12, steps=40):
            model[0].requires_grad_(job.step % 4 < 2)
            model[1].requires_grad_(job.step % 4 >= 2)
            model(x).sum().backward()
            built.append(job._strategy.replicas[0].ddp)
        return len(set(map(id, built)))

    assert ek.launch({}, train, nproc=2).wait() <= 4


def small(job):
    train_with(job, job.wrap(jobs.network(8)))


@pytest.mark.parametrize("option", ["gradient_as_bucket_view=true", "static_graph=true", "comm_hook=fp16"])
def test_options_of_ddp(option):
    cfg = ek.load_config(CONFIG, overrides=[f"run.ddp.{option}"])
    (whole := ek.launch(cfg, small, nproc=3)).wait()
    (plain := ek.launch(CONFIG, small, nproc=3)).wait()
    tolerance = 1e-2 if "fp16" in option else 0
    torch.testing.assert_close(whole.last.weights(), plain.last.weights(), rtol=0, atol=tolerance)
    assert torch.equal(whole.last.weights()["0.weight"], plain.last.weights()["0.weight"]) == (not tolerance)
    assert_resumes_exactly(whole, cfg, small, [4])


@pytest.mark.parametrize("option", ["gradient_as_bucket_view=true", "static_graph=true"])
def test_options_go_with_accumulation(option):
    cfg = ek.load_config(jobs.FIT, overrides=["+optim._target_=torch.optim.SGD"])
    runs = [ek.launch(cfg, jobs.fitted, nproc=2, overrides=words) for words in ([], [f"run.ddp.{option}"])]
    assert runs[0].wait() == pytest.approx(runs[1].wait())
    torch.testing.assert_close(*(run.last.weights() for run in runs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_cap": 5}, "no option `bucket_cap`. Did you mean `bucket_cap_mb`"),
        ({"device_ids": [0]}, "`device_ids` cannot be set"),
        ({"comm_hook": "fp8"}, "`comm_hook` is"),
    ],
)
def test_bad_options_are_refused_on_one_rank_too(options, message):
    with pytest.raises(ek.RunFailed, match=message):
        ek.launch({}, lambda job: job.wrap(nn.Linear(1, 1), ddp=options)).wait()
