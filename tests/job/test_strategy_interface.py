"""What every registered strategy must do. A new entry of `STRATEGIES` is tried here without further ado."""

import typing

import pytest
import torch
from torch import nn

import expkit as ek
from expkit.config.settings import STRATEGIES_THAT_PARTITION_OPTIMIZERS, STRATEGIES_THAT_SHARD_WEIGHTS, RunSettings
from expkit.job.strategies import STRATEGIES
from expkit.job.strategies.base import Strategy

X = torch.linspace(-1, 1, 64).view(16, 4)


def test_the_setting_offers_the_registered_strategies():
    choices = typing.get_args(typing.get_type_hints(RunSettings)["strategy"])
    assert set(choices) == set(STRATEGIES), (
        "`run.strategy` in config/settings and `STRATEGIES` must have one set of names"
    )


@pytest.mark.parametrize("name", STRATEGIES)
def test_the_settings_know_what_it_shards(name):
    strategy = STRATEGIES[name]
    assert (name in STRATEGIES_THAT_SHARD_WEIGHTS) == strategy.shards_weights
    partitions = strategy.setup_optimizer is not Strategy.setup_optimizer and strategy.shards_optimizer
    assert (name in STRATEGIES_THAT_PARTITION_OPTIMIZERS) == partitions


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_rank_that_evaluates_alone_is_named(name):
    """The agreement rule. Rank 0 waits in the backward pass, so without `before_collective` the run would time out."""

    def train(job):
        model = job.wrap(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        job.track(model=model, optimizer=optimizer)
        for x in job.batches(X, batch_size=4):
            loss = model(x).sum()
            if job.rank == 1 and job.step == 3:
                job.evaluate(lambda x: {"y": model(x)}, X, batch_size=4)
            job.backward(loss)
            job.update(optimizer)

    with pytest.raises(ek.RunFailed, match=r"rank 1 called `job.evaluate`"):
        ek.launch({"run": {"strategy": name, "timeout": 60}}, train, nproc=2).wait()


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_clipped_update_is_that_of_plain_torch(name):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
        return model, nn.Parameter(torch.ones(()))  # and one that no wrapped model holds

    def train(job):
        model, scale = make()
        job.wrap(model)
        optimizer = torch.optim.SGD([*model.parameters(), scale], lr=1.0, foreach=False)
        job.track(model=model, optimizer=optimizer, loose={"scale": scale})
        for x in job.batches(X, batch_size=16, steps=2):
            job.backward((model(x) * scale - 1).square().mean())
            job.update(optimizer, clip_norm=0.5, clip_value=0.2)

    run = ek.launch({"run": {"strategy": name}}, train, nproc=2)
    model, scale = make()
    parameters = [*model.parameters(), scale]
    optimizer = torch.optim.SGD(parameters, lr=1.0)
    for _ in range(2):
        optimizer.zero_grad()
        (model(X) * scale - 1).square().mean().backward()
        assert nn.utils.clip_grad_norm_(parameters, 0.5) > 0.5
        nn.utils.clip_grad_value_(parameters, 0.2)
        optimizer.step()
    run.wait()
    torch.testing.assert_close(dict(run.last.weights()), dict(model.state_dict()))


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_resume_continues_bit_for_bit(name):
    def train(job):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
        model[0].bias.requires_grad_(False)
        job.wrap(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        job.track(model=model, optimizer=optimizer)
        for x in job.batches(X, batch_size=4, steps=job.cfg.steps):
            job.backward(model(x).square().mean())
            job.update(optimizer)

    whole, resumed = (ek.launch({"steps": steps, "run": {"strategy": name}}, train, nproc=2) for steps in (6, 3))
    resumed.wait()
    resumed.resume("steps=6").wait()
    whole.wait()
    assert resumed.last.step == 6
    torch.testing.assert_close(dict(resumed.last.weights()), dict(whole.last.weights()), rtol=0, atol=0)
