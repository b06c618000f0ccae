"""What a run says about itself, beyond the idioms in `tests/idioms/`."""

import math
import re
from pathlib import Path

import jobs
import pytest
import torch
from helpers import assert_same_run, train_again_from
from jobs import after, plant
from torch.optim import lr_scheduler

import expkit as ek

DATA = torch.randn(16, 2, generator=torch.Generator().manual_seed(0))


def setup(job):
    model = job.wrap(torch.nn.Linear(2, 1))
    return model, torch.optim.SGD(model.parameters(), lr=job.cfg.get("lr", 0.01))


class PlainDecay:
    def __init__(self, optimizer):
        self.opt, self.base_lrs, self.count = optimizer, [group["lr"] for group in optimizer.param_groups], 0

    def step(self):
        self.count += 1
        self.opt.param_groups[0]["lr"] = self.base_lrs[0] * 0.99**self.count

    def state_dict(self):
        return {"base_lrs": self.base_lrs, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


def scheduled(job):
    model, opt = setup(job)
    kind = job.cfg.kind
    if kind == "plain, made late":
        job.track(opt=opt)
    sched = {
        "lambda": lambda: lr_scheduler.LambdaLR(opt, lambda step: 0.99**step),
        "lambda by epochs": lambda: lr_scheduler.LambdaLR(opt, lambda epoch: 0.99**epoch),
        "exponential": lambda: lr_scheduler.ExponentialLR(opt, 0.99),
        "warm-up": lambda: lr_scheduler.LambdaLR(opt, lambda step: (step + 1) / 100),
    }.get(kind, lambda: PlainDecay(opt))()
    job.track(sched=sched, **{} if kind == "plain, made late" else {"opt": opt})
    if job.cfg.get("handler"):
        job.on_change("lr", lambda lr: opt.param_groups[0].update(lr=lr))
    for _ in job.epochs(job.cfg.epochs):
        for x in job.batches(DATA, batch_size=2):
            jobs.fault(job)
            if kind == "hard-coded":
                opt.param_groups[0]["lr"] = 0.01
            job.log(lr=opt.param_groups[0]["lr"])
            model(x).square().mean().backward()
            job.update(opt)
            if kind != "lambda by epochs":
                sched.step()
        if kind == "lambda by epochs":
            sched.step()


@pytest.mark.parametrize(
    ("kind", "handler", "follows"),
    [
        ("lambda", True, False),
        ("lambda by epochs", True, False),
        ("plain", True, False),
        ("hard-coded", False, False),
        ("exponential", True, True),
        ("lambda", False, True),
        ("warm-up", False, True),
        ("plain", False, True),
        ("plain, made late", False, True),
    ],
)
def test_rate_follows_an_edit_or_a_note_says_that_it_does_not(kind, handler, follows):
    plant(2, "await")
    run = ek.launch({"lr": 0.01, "kind": kind, "handler": handler, "epochs": 2}, scheduled)
    after(2, lambda: run.set("lr=0.005"))
    run.wait()
    if follows:
        assert not run.notes
        assert run.metrics()["lr"][16] == pytest.approx(
            0.005 * {"warm-up": 0.16, "exponential": 0.99**13}.get(kind, 0.99**15)
        )
    else:
        [note] = run.notes
        assert "`lr` was changed from 0.01 to 0.005, but the learning rate has not followed" in note


def test_edit_of_fits_rate_reaches_a_scheduler_that_is_a_plain_object():
    plant(2, "await")
    optim = {"lr": 0.01, "scheduler": {"_target_": f"{__name__}.PlainDecay"}}
    run = ek.launch({"optim": optim, "data": {"batch_size": 12}, "train": {"steps": 6}}, jobs.fitted)
    after(2, lambda: run.set("optim.lr=0.005"))
    run.wait()
    assert not run.notes and run.metrics()["train/lr"][6] == pytest.approx(0.005 * 0.99**5)


def test_batch_size_beside_ready_batches_is_named():
    def train(job):
        batches = iter([(DATA[:4], torch.zeros(4).long())] * 2)
        ek.fit(job, model=torch.nn.Linear(2, 2), train_data=batches)

    (run := ek.launch({"data": {"batch_size": 8}, "train": {"steps": 2}}, train)).wait()
    assert run.notes[0].endswith("makes its own batches. The global batch is 4, and not 8.")


def poisoned(job):
    model, opt = setup(job)
    job.track(opt=opt)
    for x in job.batches(DATA, batch_size=4, steps=job.cfg.steps):
        loss = model(x).square().mean() * (math.nan if job.step in job.cfg.bad and job.rank == 1 else 1)
        job.backward(loss)
        if job.cfg.guarded:
            job.update(opt)
        else:
            opt.step()
            opt.zero_grad()


@pytest.mark.parametrize("guarded", [True, False])
def test_last_sound_checkpoint_outlives_the_rest_also_across_a_resume(guarded):
    rules = {"every": 2, "keep": 2, "thin": 0}
    cfg = {"steps": 14, "bad": [7, 9, 17], "guarded": guarded, "run": {"checkpoint": rules}}
    (run := ek.launch(cfg, poisoned, nproc=2)).wait()
    run.resume("steps=20").wait()
    assert [checkpoint.step for checkpoint in run.checkpoints] == [6, 18, 20]
    assert run.checkpoints[0].weights()["weight"].isfinite().all()
    if guarded:
        assert run.metrics()["train/skipped_steps"].to_dict() == {7: 1, 9: 2, 17: 3}
        assert [note[:43] for note in run.notes] == ["3 of the first 17 steps skipped the update,"]


def test_loss_scaler_finds_its_scale_without_a_note():
    def train(job):
        model, opt = setup(job)
        job.track(opt=opt)
        for x in job.batches(DATA, batch_size=4, steps=30):
            with job.autocast():
                job.backward(100 * model(x).float().square().mean())
            job.update(opt, clip_norm=1.0)

    (run := ek.launch({"run": {"precision": "fp16"}}, train)).wait()
    assert run.metrics()["train/skipped_steps"].max() >= 3 and not run.notes


def test_changed_file_is_blamed_at_its_step_though_only_one_rank_reads_it():
    class FromFile(list):
        def __getitem__(self, index):
            return DATA[index] + (float(Path("offset").read_text()) if index == 13 else 0)

    def train(job):
        model, opt = setup(job)
        job.track(opt=opt)
        for x in job.batches(FromFile(DATA), batch_size=2, shuffle=False):
            (loss := model(x).square().mean()).backward()
            job.update(opt)
            job.log(loss=loss, step_time=torch.rand(()) + id(x), mystery=id(x))

    Path("offset").write_text("0")
    (run := ek.launch({"run": {"checkpoint": {"every": 3}}}, train, nproc=2)).wait()
    train_again_from(run, 3)
    assert not run.notes
    Path("offset").write_text("1")
    train_again_from(run, 3)
    [note] = run.notes
    assert re.match("Step 7 was trained again, and the data differed", note)


def test_steps_that_differ_by_an_edit_get_no_note():
    (run := ek.launch(jobs.config("steps=8"), jobs.flat)).wait()
    train_again_from(run, 4, "lr=0.1")
    train_again_from(run, 6)
    assert not run.notes


def drawing(job):
    model, opt = setup(job)
    job.track(opt=opt)
    draws = []
    for step in job.steps(job.cfg.steps, accumulate=2):
        assert step == job.step
        jobs.fault(job)
        draws.append(chosen := torch.randint(16, (4,)))
        (loss := model(DATA[chosen]).square().mean()).backward()
        job.log({"loss": loss, f"rank{job.rank}": chosen.sum()})
        if job.updating:
            job.update(opt)
    return len(draws)


def test_steps_loop_resumes_exactly_and_goes_straight_to_its_step():
    cfg = {"steps": 10, "run": {"max_restarts": 1, "checkpoint": {"every": 3}}}
    (whole := ek.launch(cfg, drawing, nproc=3)).wait()
    plant(8, "raise")
    run = ek.launch(cfg, drawing, nproc=3)
    assert run.wait() == 4 and len(run.notes) == 1 and "; 10 steps" in run.logs()
    assert_same_run(run, whole)
    assert not run.metrics()["rank0"].equals(run.metrics()["rank1"])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda job: [list(job.steps(2)) for _ in job.epochs(2)], "cannot be inside `job.epochs`"),
        (lambda job: [list(job.steps(2)), job.steps(2)], "one training loop"),
        (lambda job: job.steps(0), "at least 1"),
    ],
)
def test_misused_steps_loop_shows_only_the_users_frames(fn, message):
    with pytest.raises(ek.RunFailed, match=message) as caught:
        ek.launch({}, fn).wait()
    files = re.findall(r'File "(.*)"', caught.value.traceback)
    assert files and set(files) == {__file__}


def test_mistake_in_the_config_that_only_ranks_see_has_no_traceback(configs):
    with pytest.raises(ek.RunFailed, match="do not fill one step") as caught:
        ek.launch("digits.yaml", overrides=["data.batch_size=100000"]).wait()
    assert caught.value.traceback == ""
