"""The time of a training step.

All contenders train at once, but only one is ever awake: the others are held by SIGSTOP, supervisors included. So they
take turns of a quarter second, with no start-up between, and each pays for its own background work.
A second hand loop shows what the method cannot tell apart. Two processes with the same code can differ by several
percent for as long as they live, so the turns are spread over several starts.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from common import HERE, free_port, interleaved, job_config, report, until

import expkit as ek
from expkit.store.run_folder import RunFolder
from expkit.store.status import read_status

OURS, PEERS, STARTS = ("own", "fit"), ("fabric", "accelerate", "trainer"), 5


class Contender:
    def __init__(self, name: str, workload: str, ranks: int) -> None:
        path = str(Path(f"{name}-{time.time_ns()}.counter").resolve())
        self.name, self.counter, self.run = name, np.memmap(path, np.int64, "w+", shape=ranks), None
        if name in OURS:
            self.run = ek.launch(job_config(name, workload, counter=path), nproc=ranks)
            roots = [psutil.Process(until(lambda: read_status(RunFolder(self.run.dir)).pid))]
        else:
            world = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "GROUP_RANK": 0}
            world |= {"MASTER_PORT": free_port(), "TORCHELASTIC_RUN_ID": name}
            loop = name.removesuffix(" again")
            command, roots = [sys.executable, HERE / "contenders.py", loop, workload, "count", path], []
            for rank in range(ranks):
                place = {k: str(v) for k, v in (world | {"RANK": rank, "LOCAL_RANK": rank}).items() if ranks > 1}
                with Path(f"{name}.log").open("a") as log:
                    roots.append(psutil.Popen(command, env=os.environ | place, stdout=log, stderr=subprocess.STDOUT))
        self.processes = roots

    def settle(self) -> None:
        until(lambda: self.counter[0] > 100)
        pids = until(lambda: read_status(RunFolder(self.run.dir)).rank_pids) if self.run else None
        if len(self.counter) == 1 and sys.platform == "linux":  # a virtual machine's cores differ in speed
            os.sched_setaffinity(pids[0] if pids else self.processes[0].pid, {max(os.sched_getaffinity(0))})
        self.processes = [member for root in self.processes for member in (root, *root.children(recursive=True))]
        self.signal(signal.SIGSTOP)

    def signal(self, number: int) -> None:
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def turn(self, seconds: float = 0.25) -> float:
        """Seconds per step."""
        before, began = int(self.counter[0]), time.perf_counter()
        self.signal(signal.SIGCONT)
        time.sleep(seconds)
        if self.counter[0] == before:  # the turn then counts in full, however long it gets
            print(f"{self.name} took no step in {seconds} s.", file=sys.stderr)
            until(lambda: self.counter[0] > before, 60)
        steps, took = int(self.counter[0]) - before, time.perf_counter() - began
        self.signal(signal.SIGSTOP)
        return took / steps


@contextlib.contextmanager
def training(names: list[str], workload: str, ranks: int) -> Iterator[dict[str, Contender]]:
    started: dict[str, Contender] = {}
    try:
        for name in names:
            started[name] = Contender(name, workload, ranks)
            started[name].settle()
        yield started
    finally:
        for contender in started.values():
            contender.signal(signal.SIGKILL)


def compare(names: list[str], workload: str, ranks: int, rounds: int, starts: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(starts):
        with training(names, workload, ranks) as started:
            for name, found in interleaved({name: each.turn for name, each in started.items()}, rounds).items():
                seconds[name] += found
    report(f"Step: {workload}, {ranks} rank{'s' * (ranks > 1)}", seconds, "hand")


def measure(rounds: int, peers: bool) -> None:
    for ranks in (1, 2):
        for workload in ("tensors", "dataset", "cnn"):
            compare(["hand", "hand again", *OURS], workload, ranks, 2 * rounds, STARTS)
            if peers:  # they are slow to start, and far enough off
                compare(["hand", *PEERS], workload, ranks, 3 * rounds, 1)
