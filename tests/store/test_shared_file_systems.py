"""What NFS and Lustre do, and a local disk never does. Each fault is put into the system call that shows it."""

import errno
import fcntl
import io
import itertools
import os
import signal
import threading
from pathlib import Path

import jobs
import pytest
from helpers import assert_same_run, reach, status_of, until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import expkit as ek
from expkit.store.fs import fallback_lock_path

NO_FLOCK = """
import errno, fcntl, os

real = fcntl.flock


def flock(file, operation):
    if "/runs/" in os.readlink(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}"):
        raise OSError(errno.ENOSYS, "Function not implemented")
    return real(file, operation)
"""


def make_stale(monkeypatch, root, when):
    """Opening or listing a path under `root` fails whenever `when(how often that path was tried before)` holds."""
    tries = {}

    def stale(function):
        def call(path, *args, **kwargs):
            if str(path).startswith(str(root)) and when(next(tries.setdefault(str(path), itertools.count()))):
                raise OSError(errno.ESTALE, "Stale file handle", str(path))
            return function(path, *args, **kwargs)

        return call

    for module, name in ((io, "open"), (os, "listdir"), (os, "open")):
        monkeypatch.setattr(module, name, stale(getattr(module, name)))
    return tries


def test_stale_handles_are_outlasted(monkeypatch):
    reach(run := ek.launch({}, jobs.endless), 2)
    with monkeypatch.context() as patch:
        tries = make_stale(patch, run.dir, lambda count: count % 7 == 1)
        saved = run.save()
        run.pause()
        run.stop()
        for _ in range(7):
            assert run.last.step >= saved.step and "model" in run.last.load() and "Stopping" in run.logs()
            assert list(run.metrics().index) == list(range(1, run.step + 1))
        with pytest.raises(ek.RunStopped):
            run.wait()
    assert {"status.json", "journal.jsonl", "commands", "rank0.log"} <= {Path(path).name for path in tries}


def test_handle_that_stays_stale_is_explained(monkeypatch):
    (run := ek.launch({}, lambda job: 1)).wait()
    with monkeypatch.context() as patch:
        make_stale(patch, run.dir, lambda count: True)
        with pytest.raises(ek.RunError, match=r"stale handle for .*status\.json.*still mounted"):
            run.wait()
    assert run.wait() == 1


def test_reply_is_not_missed_for_a_cached_lookup(monkeypatch):
    """A name that was once missing stays so here, as it does on NFS for up to a minute."""
    reach(run := ek.launch({}, jobs.endless), 2)
    missing, real = set(), io.open

    def remembering(path, *args, **kwargs):
        if str(path).endswith(".reply") and (path in missing or not os.path.exists(path)):
            missing.add(path)
            raise FileNotFoundError(path)
        return real(path, *args, **kwargs)

    monkeypatch.setattr(io, "open", remembering)
    assert run.save(timeout=30).step >= 2


def test_rows_that_arrive_late_still_reach_tensorboard_as_the_mean():
    def train(job):
        writer = job._ctx.metrics.writer
        if job.rank == 1:
            writer.path = Path("in transit").resolve().with_suffix(".bin")
        for _ in job.batches(range(6), batch_size=2):
            job.log(value=1.0 + 2 * job.rank)
        while not Path("go").exists():
            threading.Event().wait(0.01)

    run = ek.launch({}, train, nproc=2)
    until(lambda: run.step == 3 and Path("in transit.bin").exists() and len(run.metrics()) == 3)
    mark = run.dir / "tensorboard/exported.json"
    seen = status_of(run).time
    until(lambda: status_of(run).time > seen + 1.5 and mark.exists())  # it has had a turn to export
    assert status_of(run).flushed == 0
    for suffix in ("names", "bin"):
        Path(f"in transit.{suffix}").rename(run.dir / f"metrics/attempt0-rank1.{suffix}")
    until(lambda: status_of(run).flushed == 3)
    Path("go").touch()
    run.wait()
    events = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("value")] == [2.0] * 3


def test_mount_without_flock(project, monkeypatch):
    (whole := ek.launch(jobs.config(), jobs.flat)).wait()
    (project / "site").mkdir()
    (project / "site/sitecustomize.py").write_text(f"{NO_FLOCK}\nfcntl.flock = flock\n")
    monkeypatch.setenv("PYTHONPATH", str(project / "site"))
    exec(NO_FLOCK, patched := {})
    monkeypatch.setattr(fcntl, "flock", patched["flock"])

    jobs.plant(7, "hold")
    run = ek.launch(jobs.config(), jobs.flat)
    try:
        until(Path("holding").exists)
        reach(run, 6)
        with pytest.raises(ek.RunError, match="already running"):
            run.resume()
        os.kill(status_of(run).pid, signal.SIGKILL)
        until(lambda: run.status == "lost")
        Path("faults/7").unlink()
        run.resume().wait()
        assert_same_run(run, whole)
    finally:
        fallback_lock_path(run.dir / "run.lock").unlink()


def test_no_flock_anywhere_is_explained(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(ek.RunError, match=r"no file locks.*EXPKIT_RUNS"):
        ek.launch({}, lambda job: 1, dir="run")
    fallback_lock_path(Path("run/run.lock")).unlink()
