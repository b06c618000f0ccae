"""What the benchmarks share: waiting, and ratios with their spread."""

import socket
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

HERE = Path(__file__).parent
Found = TypeVar("Found")


def until(look: Callable[[], Found], timeout: float = 300) -> Found:
    deadline = time.monotonic() + timeout
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError("A contender did not get going.")
        time.sleep(0.02)
    return found


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def spread(values: Sequence[float]) -> str:
    """The median, and the first and third quartile."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.3g} ({low:.3g}–{high:.3g})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Round by round, so that a slow minute of the machine cancels out."""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)])


def interleaved(contenders: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """Each round calls each once, starting one further along. A first round is thrown away."""
    names, results = list(contenders), {name: list[Any]() for name in contenders}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(contenders[name]())
    return {name: values[1:] for name, values in results.items()}


def report(title: str, seconds: dict[str, list[float]], base: str) -> None:
    print(f"\n{title}\n\n| | ms | Over {base} |\n|---|---|---|")
    for name, values in seconds.items():
        median = 1000 * statistics.median(values)
        print(
            f"| {name} | {median:.{3 if median < 100 else 5}g} | {ratios(values, seconds[base]) * (name != base)} |",
            flush=True,
        )


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def job_config(loop: str, workload: str, **more: Any) -> dict[str, Any]:
    """For `contenders.job_function`. Everything else is at its default, TensorBoard included."""
    run = {"entry": f"{HERE / 'contenders.py'}:job_function", "threads": 1, "devices": "cpu"}
    fit = {"data": {"batch_size": 32}, "optim": {"lr": 1e-4}, "train": {"steps": 10**9}} if loop == "fit" else {}
    return {"loop": loop, "workload": workload, "run": run, **fit, **more}
