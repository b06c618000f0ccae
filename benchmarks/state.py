"""What a checkpoint of 200 MB costs the loop, and how a resume's time grows with the step."""

import contextlib
import functools
import os
import resource
import time
from pathlib import Path
from typing import Any

import contenders
import torch
from common import interleaved, report, timed, until

import expkit as ek


def big_model() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(2236, 2236) for _ in range(10)))


def peer_saves(model: torch.nn.Module) -> dict[str, Any]:
    import lightning
    from accelerate import Accelerator

    (accelerator := Accelerator(cpu=True)).prepare(model)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, **contenders.QUIET)
    trainer.strategy.connect(contenders.lightning_module(model, lambda: None))
    return {"accelerate": lambda: accelerator.save_state("state"), "trainer": lambda: trainer.save_checkpoint("t.ckpt")}


def saving(job: Any) -> dict[str, Any]:
    """The big model is only saved. The small one trains, so that all the time which the loop loses shows."""
    big, (model, data) = big_model(), contenders.make("tensors")
    opt = torch.optim.AdamW(model.parameters())
    job.track(big=big, model=model, opt=opt)
    batches = iter(job.batches(data, batch_size=32, steps=10**9))

    def step() -> None:
        x, y = next(batches)
        opt.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        opt.step()

    def cost(save: Any) -> tuple[float, float]:
        """The longest step, and the time lost over all steps until the file is written."""
        os.sync()
        usual = timed(lambda: [step() for _ in range(300)]) / 300
        times = [timed(lambda: (save(), step()))]
        while job._loop.saver.busy:
            times.append(timed(step))
        return max(times) - usual, sum(times) - usual * len(times)

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the buffers are made after the first step
    cost(lambda: None)
    first = cost(job.save)
    cost(job.save)
    extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000
    saves = {"expkit": job.save, "torch.save": lambda: torch.save(big.state_dict(), "plain.pt")}
    saves |= peer_saves(big) if job.cfg.peers else {}
    costs = interleaved({name: functools.partial(cost, save) for name, save in saves.items()}, job.cfg.rounds)
    job.finish()
    for _ in batches:
        continue
    return {"costs": costs, "first": first[0], "extra": extra}


def resuming(job: Any) -> None:
    def tick() -> None:
        if job.step > job.cfg.at:
            Path(job.cfg.stamp).write_text(str(time.time()))
            raise RuntimeError("That is all that is timed.")
        if job.step == job.cfg.at:
            job.save()

    contenders.own(job, "tensors", tick)


def resume_time(run: ek.Run) -> float:
    with contextlib.suppress(ek.RunFailed):
        run.wait()
    (stamp := Path(run.config.stamp)).unlink()
    time.sleep(0.3)
    began = time.time()
    run.resume()
    time.sleep(1)
    return float(until(lambda: stamp.exists() and stamp.read_text())) - began


def measure(rounds: int, peers: bool) -> None:
    settings = {"threads": 1, "devices": "cpu"}
    cfg = {"rounds": rounds, "peers": peers, "run": settings | {"checkpoint": {"keep": 1}}}
    found = ek.launch(cfg, saving).wait()
    for title, which in (("the longest stall", 0), ("all time lost", 1)):
        report(
            f"Checkpoint: {title}", {n: [c[which] for c in costs] for n, costs in found["costs"].items()}, "torch.save"
        )
    print(f"\nThe first save stalls {1000 * found['first']:.0f} ms. Saving adds {found['extra']:.0f} MB at the peak.")

    runs = {at: ek.launch({"at": at, "stamp": f"stamp{at}", "run": settings}, resuming) for at in (100, 100_000)}
    for run in runs.values():
        with contextlib.suppress(ek.RunFailed):
            run.wait()
    turns = {f"step {at:,}": functools.partial(resume_time, run) for at, run in runs.items()}
    report("Resume", interleaved(turns, rounds), "step 100")
