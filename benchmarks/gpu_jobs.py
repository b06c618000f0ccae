"""What the ranks of `make gpu-check` run. Each comparison takes turns inside one rank, on one GPU."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gpu_models import make_data, make_model

import expkit as ek


def timed(job: ek.Job, work: Callable[[], object]) -> float:
    """From an idle GPU until it is idle again."""
    backend = torch.get_device_module(job.device)
    backend.synchronize()
    began = time.perf_counter()
    work()
    backend.synchronize()
    return time.perf_counter() - began


def compile_options(cfg: Any) -> dict[str, Any] | bool:
    return dict(cfg.train.compile) if cfg.train.compile else False


def hand_loop(job: ek.Job) -> Iterator[None]:
    """Tuned, and with nothing of the kit: fused AdamW, pinned batches that are copied a step ahead, no logging."""
    cfg, device, backend = job.cfg, job.device, torch.get_device_module(job.device)
    model: Any = make_model(cfg.workload, cfg.tiny).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.optim.lr, fused=True)
    model = torch.compile(model, **cfg.train.compile) if cfg.train.compile else model
    loader = torch.utils.data.DataLoader(
        make_data(cfg.workload, cfg.tiny),
        batch_size=cfg.data.batch_size,
        shuffle=True,
        num_workers=cfg.data.num_workers,
        pin_memory=device.type == "cuda",
    )
    copying, batch = backend.Stream(), None
    for loaded in loader:
        backend.current_stream().wait_stream(copying)
        copying.wait_stream(backend.current_stream())
        with backend.stream(copying):
            following = [tensor.to(device, non_blocking=True) for tensor in loaded]
        if batch:
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(*batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield
        batch = following


def own_loop(job: ek.Job) -> Iterator[None]:
    """As the manual has it, with the loss and the gradients' norm logged at every step."""
    cfg = job.cfg
    model = job.wrap(make_model(cfg.workload, cfg.tiny), compile=compile_options(cfg))
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.optim.lr, fused=True)
    job.track(model=model, optimizer=optimizer)
    data = make_data(cfg.workload, cfg.tiny)
    for batch in job.batches(
        data, batch_size=cfg.data.batch_size, steps=cfg.train.steps, num_workers=cfg.data.num_workers
    ):
        with job.autocast():
            loss = model(*batch)
        job.backward(loss)
        job.log(loss=loss, grad_norm=job.update(optimizer, non_blocking=True))
        yield


class Loss(ek.Task):
    def train_step(self, model: Any, batch: Any) -> Any:
        return model(*batch)


def fit(job: ek.Job, *callbacks: ek.Callback) -> None:
    model, data = make_model(job.cfg.workload, job.cfg.tiny), make_data(job.cfg.workload, job.cfg.tiny)
    ek.fit(job, task=Loss(), model=model, train_data=data, callbacks=callbacks)


def steps_of(loop: Iterator[None], count: int) -> Callable[[], None]:
    def run() -> None:
        for _ in range(count):
            next(loop)

    return run


class Turns(ek.Callback):
    """After each turn of the kit's loop, gives the hand loop one. The first two turns of each only warm up."""

    def __init__(self, job: ek.Job) -> None:
        self.hand = hand_loop(job)
        self.seconds: dict[str, list[float]] = {"ours": [], "hand": []}
        self.began = 0.0

    def on_step(self, job: ek.Job, *_: Any) -> None:
        turn = job.cfg.turn
        if job.step % turn:
            return
        torch.get_device_module(job.device).synchronize()
        ours = time.perf_counter() - self.began
        hand = timed(job, steps_of(self.hand, turn))
        if job.step > 2 * turn:
            self.seconds["ours"].append(ours / turn)
            self.seconds["hand"].append(hand / turn)
        self.began = time.perf_counter()


def step_time(job: ek.Job) -> dict[str, list[float]]:
    """Seconds per step, by round."""
    turns = Turns(job)
    if job.cfg.loop == "fit":
        fit(job, turns)
    else:
        for _ in own_loop(job):
            turns.on_step(job)
    turns.hand.close()  # type: ignore[attr-defined]
    return turns.seconds


def finish(job: ek.Job, loop: Iterator[None]) -> None:
    job.finish()
    with contextlib.suppress(StopIteration):
        next(loop)


def deterministic_cost(job: ek.Job) -> dict[str, list[float]]:
    """Under `run.deterministic`, which is turned off for every other turn."""
    loop, seconds = own_loop(job), {"on": list[float](), "off": list[float]()}
    for _ in range(job.cfg.rounds + 1):
        for mode, found in seconds.items():
            torch.use_deterministic_algorithms(mode == "on")
            found.append(timed(job, steps_of(loop, job.cfg.turn)) / job.cfg.turn)
    finish(job, loop)
    return {mode: found[1:] for mode, found in seconds.items()}


def checkpoint_stall(job: ek.Job) -> dict[str, list[float]]:
    """How much longer a step takes that begins with a save, and how long `torch.save` takes for the same state."""
    loop, seconds = own_loop(job), {"ours": list[float](), "torch.save": list[float]()}
    step = steps_of(loop, 1)
    steps_of(loop, job.cfg.turn)()
    tracked, saver = job._loop.registry.objects, job._loop.saver
    for _ in range(3):
        saver.wait()
        usual = min(timed(job, step) for _ in range(3))
        job.save()
        seconds["ours"].append(timed(job, step) - usual)
        saver.wait()
        state = {name: thing.state_dict() for name, thing in tracked.items()}
        seconds["torch.save"].append(timed(job, lambda state=state: torch.save(state, job.dir / "plain.pt")))
    finish(job, loop)
    return seconds
