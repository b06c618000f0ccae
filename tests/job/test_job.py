"""What a function can count on inside its ranks."""

import copy
import functools
import re
import threading
import time

import jobs
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

import expkit as ek

X = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.label = nn.Linear(4, 8), nn.Linear(8, 1), "mine"

    def forward(self, x):
        return self.head(self.body(x).tanh())

    def other_way(self, x):
        return self.head(self.body(x).tanh())


def regress(job):
    model = Net()
    model.body.requires_grad_(job.cfg.way != "unfreeze")
    model = job.wrap(model)
    assert isinstance(model, Net) and model.label == "mine" and dist.get_world_size() == job.world_size
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    job.track(opt=opt)
    for (x,) in job.batches(TensorDataset(X), batch_size=12, steps=10):
        model.body.requires_grad_(job.cfg.way != "unfreeze" or job.step > 3)
        if job.rank == 0:
            with torch.no_grad():
                model(x), copy.deepcopy(model)(x)
        out = model.other_way(x) if job.cfg.way == "method" else model(x)
        opt.zero_grad()
        (out - x[:, :1]).square().mean().backward()
        opt.step()
    return job.gather(dict(model.state_dict()))


@pytest.mark.parametrize("way", ["forward", "method", "unfreeze"])
def test_two_ranks_end_equal_and_match_one_process(way):
    (one,), (first, second) = (ek.launch({"way": way}, regress, nproc=n).wait() for n in (1, 2))
    assert_same(first, second)
    torch.testing.assert_close(first, one, rtol=1e-5, atol=1e-6)


def test_log_is_the_mean_over_the_ranks_that_logged():
    def train(job):
        for _ in job.batches(range(12), batch_size=3):
            job.log({"a/b": job.rank}, step=job.step)
            if job.rank == 2 and job.step % 2:
                job.log(alone=7)

    (run := ek.launch({}, train, nproc=3)).wait()
    table = run.metrics()
    assert list(table["a/b"]) == [1] * 4 and list(table["step"]) == list(table.index) == [1, 2, 3, 4]
    assert table["alone"].dropna().to_dict() == {1: 7, 3: 7}


@pytest.mark.parametrize(("nproc", "size"), [(1, 23), (3, 23), (4, 3)])
def test_evaluation_counts_every_sample_once(nproc, size):
    import torchmetrics  # here, since every rank imports this module and torchmetrics takes seconds

    x, y = X[:size], (X[:size, 0] > 0).long() ^ (torch.arange(size) % 2)

    def train(job):
        model = job.wrap(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2)))
        model(X[job.rank :: 4])  # the ranks' statistics now differ
        auroc = torchmetrics.AUROC("binary")

        def score(batch):
            out = model(batch[0])
            auroc.update(out[:, 1].sigmoid(), batch[1])
            each = nn.functional.cross_entropy(out, batch[1], reduction="none")
            positive = ek.Mean(each[batch[1] == 1].mean(), batch[1].sum())
            return {"each": each, "mean": each.mean(), "positive": positive, "auroc": auroc, "out": ek.Collect(out)}

        data = TensorDataset(x, y)
        padded = DataLoader(data, batch_size=5, sampler=DistributedSampler(data))
        results = [job.evaluate(score, data, batch_size=8), job.evaluate(score, padded)]
        assert model.training
        return job.gather(results), model.eval()(x).detach()

    everyone, out = ek.launch({}, train, nproc=nproc).wait()
    each = nn.functional.cross_entropy(out, y, reduction="none")
    auroc = torchmetrics.functional.auroc(out[:, 1].sigmoid(), y, "binary")
    expected = {"each": each.mean(), "mean": each.mean(), "positive": each[y == 1].mean(), "auroc": auroc}
    for results in (results for both in everyone for results in both):
        torch.testing.assert_close(results.pop("out"), out)
        assert results == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-5)


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("mistake", ["evaluate early", "evaluate", "evaluate after", "break", "inner break"])
def test_one_rank_alone_is_diagnosed(mistake, culprit):
    def train(job):
        model = job.wrap(nn.Linear(4, 1))

        def alone(what):
            return what == mistake and job.rank == culprit and (job.step == 2 or "after" in what)

        def evaluate_if(what):
            if alone(what):
                job.evaluate(lambda x: {"y": model(x)}, X, batch_size=4)

        for _ in job.epochs(3):
            for x in job.batches(X, batch_size=4):
                evaluate_if("evaluate early")
                model(x).sum().backward()
                evaluate_if("evaluate")
                if alone("break") or alone("inner break"):
                    break
            if alone("break"):
                break
        evaluate_if("evaluate after")

    named = "`job.evaluate`" if "evaluate" in mistake else "`break`"
    with pytest.raises(ek.RunFailed, match=f"out of step: .*rank {culprit} [^,]*(, by )?{named}"):
        ek.launch({}, train, nproc=2).wait(60)


@pytest.mark.parametrize("then", ["next epoch", "evaluate"])
def test_break_is_named_however_slowly_it_is_noticed(then):
    def train(job):
        result = job._ctx.coordinator.result

        def as_on_a_busy_machine(joined):
            if threading.current_thread() is not threading.main_thread():
                time.sleep(1)
            return result(joined)

        job._ctx.coordinator.result = as_on_a_busy_machine
        for _ in job.epochs(3):
            for _ in job.batches(X, batch_size=4):
                if job.rank == 0:
                    break
            if then == "evaluate":
                job.evaluate(lambda x: {"x": x}, X, batch_size=4)

    with pytest.raises(ek.RunFailed, match="rank 0 left the epoch's pass in step 1, by `break`"):
        ek.launch({}, train, nproc=2).wait(60)


@pytest.mark.parametrize("ending", ["break", "error", "error later"])
def test_break_completes_a_run_and_an_error_does_not(ending):
    def train(job):
        job.track(counts=(counts := {"n": 0}))
        for _ in job.batches(range(8), batch_size=2, steps=100):
            counts["n"] += 1
            if job.step == 6:
                assert ending != "error"
                break
        counts["n"] = -1
        assert ending != "error later"

    run = ek.launch({}, train, nproc=2)
    if ending == "break":
        run.wait()
        assert (run.step, run.last.step, run.last.load()) == (6, 6, {"counts": {"n": 6}})
    else:
        with pytest.raises(ek.RunFailed, match="AssertionError"):
            run.wait()
        assert run.checkpoints == []


@pytest.mark.parametrize("who", ["all", "one"])
def test_finish_and_save_on_request(who):
    def train(job):
        model = job.wrap(nn.Linear(4, 1))
        for x in job.batches(X, batch_size=4, steps=10**9):
            model(x).sum().backward()
            if who == "all" or job.rank == 1:
                {3: job.save, 50: job.finish}.get(job.step, int)()
        return job.gather(job.step)

    run = ek.launch({}, train, nproc=2)
    steps = run.wait()
    assert steps == [run.last.step] * 2 and steps[0] >= 50
    assert who == "one" or [c.step for c in run.checkpoints] == [3, 50]


def test_second_loop_says_what_to_write():
    def train(job):
        for _ in range(2):
            for _ in job.batches(range(4), batch_size=2):
                pass

    with pytest.raises(ek.RunFailed, match=re.escape("job.epochs(n)")):
        ek.launch({}, train).wait()


class OwnShards:
    def __init__(self, job):
        self.batches = [[i, i + 1] for i in range(job.rank * 2, 22, 4)]

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


@pytest.mark.parametrize("kind", ["plain", "distributed", "batch sampler", "own shards", "weighted"])
def test_a_loader_is_sharded_exactly_once(kind):
    def train(job):
        data = list(range(24))
        loader = {
            "plain": lambda: DataLoader(data, batch_size=4, shuffle=True),
            "distributed": lambda: DataLoader(data, batch_size=2, sampler=DistributedSampler(data)),
            "batch sampler": lambda: DataLoader(data, batch_sampler=[data[i : i + 4] for i in range(0, 24, 4)]),
            "own shards": lambda: DataLoader(data, batch_sampler=OwnShards(job)),
            "weighted": lambda: DataLoader(data, batch_size=4, sampler=WeightedRandomSampler([1] * 24, 24, False)),
        }[kind]()
        return job.gather([batch.tolist() for batch in job.batches(loader, epochs=2)])

    first, second = ek.launch({}, train, nproc=2).wait()
    steps = [a + b for a, b in zip(first, second, strict=True)]
    half = len(steps) // 2
    for epoch in (steps[:half], steps[half:]):
        assert sorted(i for step in epoch for i in step) == list(range(20 if kind == "own shards" else 24))
    assert (steps[:half] != steps[half:]) == (kind in ("plain", "distributed", "weighted"))


def test_log_opens_with_the_plan():
    (run := ek.launch(jobs.config(), jobs.flat, nproc=2)).wait()
    first, second = run.logs(0).splitlines()[:2]
    assert re.fullmatch(r"\d{4}-\d\d-\d\d [\d:.]+ \S+ rank0 INFO Starting at step 1: 2 ranks on cpu.*", first)
    assert "global batch 12 (6 per rank); 20 steps" in second


@pytest.mark.parametrize("size", [24, 23])
def test_a_subset_per_rank_is_not_sharded_again(size):
    def train(job):
        mine = torch.utils.data.Subset(range(size), range(job.rank, size, 2))
        trained = job.gather([batch.tolist() for batch in job.batches(mine, batch_size=2)])
        return trained, job.evaluate(lambda x: {"all": ek.Collect(x)}, DataLoader(mine, 4))["all"].tolist()

    trained, evaluated = ek.launch({}, train, nproc=2).wait()
    assert sorted(i for rank in trained for batch in rank for i in batch) == list(range(size - size % 2))
    assert sorted(evaluated) == list(range(size))


def test_stream_of_custom_batches_is_not_sharded_again():
    class Batch:
        def __init__(self, number):
            self.number = number

    def train(job):
        return job.gather([batch.number for batch in job.batches(map(Batch, range(job.rank, 6, 2)))])

    assert ek.launch({}, train, nproc=2).wait() == [[0, 2, 4], [1, 3, 5]]


def test_evaluation_goes_through_the_models_own_train_method():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    def train(job):
        model = job.wrap(nn.Sequential(Merging(4, 1), nn.Dropout().eval()))
        during = job.evaluate(lambda x: {"merged": model[0].merged}, X, batch_size=8)
        return during["merged"], model[0].merged, model[1].training

    assert ek.launch({}, train).wait() == (1, False, False)


@pytest.mark.parametrize("pad", [None, -1])
def test_collect_takes_ragged_tensors(pad):
    rows = [torch.full((length,), length) for length in (1, 2, 3, 3, 5)]

    def train(job):
        collate = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_value=-1)
        return job.evaluate(lambda x: {"all": ek.Collect(x, pad=pad)}, rows, batch_size=4, collate_fn=collate)["all"]

    found = ek.launch({}, train, nproc=2).wait()
    assert [row[row >= 0].tolist() for row in found] == [row.tolist() for row in rows]
    assert [len(row) for row in found] == ([2, 2, 3, 3, 5] if pad is None else [5] * 5)
