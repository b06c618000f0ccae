"""`ek.check` passes sound code, and for any other names the step, the part and the variable."""

import json
import os
import random
import time
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from helpers import cli

import expkit as ek

CPU = {"run": {"devices": "cpu"}}
DATA = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))


def setup(job, model=None):
    model = job.wrap(model or torch.nn.Linear(4, 1))
    job.track(model=model, opt=(opt := torch.optim.Adam(model.parameters())))
    return model, opt


def learn(job, opt, loss):
    job.backward(loss)
    job.update(opt)
    job.log(loss=loss, seconds=time.time())


@pytest.mark.parametrize(("fn", "cfg"), [(jobs.by_epochs, jobs.BASE), (jobs.fitted, jobs.FIT)])
def test_sound_code_passes_and_leaves_nothing(fn, cfg, project):
    report = ek.check(cfg, fn, nproc=2)
    assert report.ok and report.problems == [] and report.exact and report.ranks_agree and not report.repeats_samples
    assert report.unread == (["momentum", "steps", "accumulate", "val_every"] if fn is jobs.by_epochs else [])
    assert "has passed, in 10 steps on 2 ranks" in repr(report) and "exact, from step 5" in str(report)
    assert [path.name for path in project.iterdir()] == ["settings.ini"]


def counter(job):
    model, opt = setup(job)
    seen = 0
    for x in job.batches(DATA, batch_size=4, steps=1000):
        seen += len(x)
        learn(job, opt, (model(x) - seen).square().mean())


def attribute_of_a_layer(job):
    class Annealed(torch.nn.Linear):
        def forward(self, x):
            self.temperature = self.temperature * 0.5
            return super().forward(x) * self.temperature

    layer = Annealed(4, 1)
    layer.temperature = 1.0
    model, opt = setup(job, torch.nn.Sequential(layer))
    for x in job.batches(DATA, batch_size=4, steps=1000):
        learn(job, opt, model(x).square().mean())


def generator_in_the_dataset(job):
    class Noisy(list):
        def __getitem__(self, index):
            return super().__getitem__(index) + self.rng.random()

    model, opt = setup(job)
    data = Noisy(DATA)
    data.rng = random.Random(0)
    for x in job.batches(data, batch_size=4, steps=1000):
        learn(job, opt, model(x).square().mean())


def vocabulary_from_a_set(job):
    model, opt = setup(job)
    words = list({f"word{number}" for number in range(40)})
    for x in job.batches(DATA[[int(word[4:]) for word in words]], batch_size=4, steps=1000):
        learn(job, opt, model(x).square().mean())


def incomplete_state_dict(job):
    class Decay:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            """It has forgotten its count."""

    model, opt = setup(job)
    job.track(decay=(decay := Decay()))
    decay.count = 0
    for x in job.batches(DATA, batch_size=4, steps=1000):
        decay.count += 1
        opt.param_groups[0]["lr"] = 1 / decay.count
        learn(job, opt, model(x).square().mean())


@pytest.mark.parametrize(
    ("fn", "part", "culprit"),
    [
        (counter, "the gradients differed", "`seen` is 0 after the resume, and was 20"),
        (attribute_of_a_layer, "the gradients differed", "temperature` is 1.0 after the resume, and was 0.03125"),
        (generator_in_the_dataset, "the batch differed", "the generator `data.rng` starts over"),
        (vocabulary_from_a_set, "the batch differed", "the list `words` differs"),
        (incomplete_state_dict, "the state differed", "`decay.count` is 0 after the resume, and was 5"),
    ],
)
def test_difference_is_traced_to_its_variable(fn, part, culprit, monkeypatch):
    if fn is vocabulary_from_a_set and "PYTHONHASHSEED" in os.environ:
        monkeypatch.delenv("PYTHONHASHSEED")
    report = ek.check(CPU, fn)
    assert not report.ok and report.exact is False and report.step == 6
    assert "At step 6" in report.problems[0] and part in report.problems[0] and culprit in report.problems[0], report


def test_ranks_that_drift_and_repeat_each_others_batches():
    def train(job):
        model, opt = setup(job)
        job.track(rng=(rng := np.random.default_rng(0)))
        for _ in job.steps(1000):
            learn(job, opt, model(DATA[rng.integers(40, size=4)]).square().mean())
            model.bias.data += job.rank

    report = ek.check(CPU, train, nproc=2)
    assert not report.ranks_agree and report.repeats_samples
    assert "drifted apart in `model.bias`" in str(report) and "repeat each other's samples" in str(report)


@pytest.mark.parametrize(("options", "steps"), [({"steps": 4}, (3, 4)), ({"steps": 99, "accumulate": 16}, (16, 32))])
def test_run_that_is_shorter_than_the_check_or_updates_seldom(options, steps):
    def train(job):
        model, opt = setup(job)
        history = []
        for x in job.batches(DATA, batch_size=4, **options):
            model(x).square().mean().backward()
            history.append(job.step)
            if job.updating:
                job.update(opt)

    report = ek.check(CPU, train)
    assert report.ok and report.exact and (report.resumed_from, report.steps) == steps
    assert "`history`" in report.remarks[0]


def test_failure_and_a_missing_loop_are_problems():
    assert "KeyError: 'planted'" in ek.check(CPU, lambda job: {}["planted"]).problems[0]
    assert "cannot be resumed: it has no training loop" in ek.check(CPU, lambda job: 1).problems[0]
    with pytest.raises(ValueError, match="at least 2"):
        ek.check(CPU, counter, steps=1)


def test_command(configs):
    done = cli("check", "digits.yaml", "+train_steps=5", "run.devices=cpu", "--nproc", "2", "--json")
    assert json.loads(done.stdout) | {"ok": True, "exact": True, "unread": ["train_steps"]} == json.loads(done.stdout)
    Path("mine.py").write_text("def train(job):\n    for i, _ in enumerate(job.steps(20)):\n        job.log(loss=i)")
    Path("mine.yaml").write_text("run: {entry: 'mine.py:train', devices: cpu}")
    done = cli("check", "mine.yaml", check=False)
    assert done.returncode == 1 and "NOT EXACT" in done.stdout and "the logged `loss` differed" in done.stdout
