"""`run.on_spike`, and skipping batches by hand."""

import faulty
import jobs
import pytest
import torch
from faulty import poisoned_config
from helpers import assert_same, assert_same_run, cli, curves, train_again_from

import expkit as ek


def finished(cfg, fn=None, **options):
    run = ek.launch(cfg, fn, **options)
    run.wait()
    return run


def test_note_marks_the_step_once_and_keeps_the_checkpoint_before_it():
    run = finished(poisoned_config("run.checkpoint.every=7", "run.checkpoint.keep=1"), nproc=2)
    assert [(spike.step, spike.action, spike.name) for spike in run.spikes] == [(101, "note", "train/loss")]
    assert "spiked at step 101" in run.notes[0] and len(run.notes) == 1
    assert run.spikes[0].rank in (0, 1) and f"(rank {run.spikes[0].rank}'s values)" in run.notes[0]
    assert 98 in [checkpoint.step for checkpoint in run.checkpoints] and len(run.checkpoints) <= 3
    assert_same_run(run, finished(poisoned_config("run.on_spike=ignore"), nproc=2))


def test_spike_is_seen_in_a_step_that_is_not_logged_and_right_after_a_resume():
    run = finished(poisoned_config("train.log_every=40", "run.checkpoint.keep=null"))
    assert list(run.metrics()["train/loss"].dropna().index) == [40, 80, 120, 160]
    assert [spike.step for spike in run.spikes] == [101]
    fork = run.fork(step=100)
    fork.wait()
    assert [spike.step for spike in fork.spikes] == [101]
    train_again_from(run, 100)
    assert [spike.step for spike in run.spikes] == [101]


@pytest.mark.thorough(every=2)
@pytest.mark.parametrize(
    ("fn", "overrides"),
    [
        (None, []),
        (None, ["run.strategy=fsdp", "run.checkpoint.every=null", "train.val_every=160"]),
        (faulty.own_loop, []),
    ],
)
def test_rollback_skips_the_batch_and_reproduces(fn, overrides):
    run = finished(poisoned_config("run.on_spike=rollback", *overrides), fn, nproc=2)
    (spike,) = run.spikes
    assert (run.step, spike.step, spike.back_to, spike.skipped) == (160, 101, 95, 11)
    assert "went back to step 95" in run.notes[0] and len(run.notes) == 1
    loss = run.metrics()[spike.name]
    assert list(loss.index) == list(range(1, 161)) and loss[50:].max() < 1
    assert run.abandoned_metrics()[0][spike.name][101] > 1000
    assert [run.indices(step)[0][0] for step in (95, 96)] == [94 * 16, (95 + 11) * 16]
    result = run.reproduce()
    assert result.identical, result


def test_rollback_is_what_a_fork_does_by_hand_and_goes_into_a_script(project):
    run = finished(poisoned_config("run.on_spike=rollback"))
    parent = finished(poisoned_config())
    cli("fork", parent.dir, "--step", 95, "--skip", 11, "--dir", "by-hand")
    assert_same_run(ek.open_run("by-hand"), run)
    with run.at(97) as step:
        assert step.exact and step.indices == run.indices(97)
    script = run.export_script("exported")
    assert_same_run(finished(script.with_name("config.yaml"), overrides=["run.entry=null"]), run)


@pytest.mark.parametrize("factor", [1000, ".nan"])
def test_rollbacks_are_bounded_and_then_it_stops(factor):
    cfg = poisoned_config("run.on_spike=rollback", "run.rollback.limit=2", "+bad_steps=[60]", f"+factor={factor}")
    run = ek.launch(cfg, faulty.own_loop)
    with pytest.raises(ek.RunStopped):
        run.wait()
    assert [spike.action for spike in run.spikes] == ["rollback", "rollback", "stop"]
    assert "run.rollback.limit" in run.notes[-1] and 60 <= run.last.step < 80


def test_stop_saves_on_all_ranks_and_a_resume_goes_past_it():
    run = ek.launch(poisoned_config("run.on_spike=stop", "train.steps=240", "train.clip_norm=1"), nproc=2)
    with pytest.raises(ek.RunStopped):
        run.wait()
    assert 101 <= run.step == run.last.step < 240 and 100 in [checkpoint.step for checkpoint in run.checkpoints]
    run.resume().wait()
    assert [(spike.step, spike.action) for spike in run.spikes] == [(101, "stop")] and run.step == 240


def scripted(job):
    """The spike is in the data's 101st batch. The validation improves at steps 80 and 100, and never after."""
    for (index,) in job.batches(range(200), batch_size=1, shuffle=False, steps=130):
        job.log(loss=(500 if index == 100 else 1) + torch.rand(()))
        if job.step % 10 == 0:
            job.log({"val/loss": {79: 0.2, 99: 0.1}.get(int(index), 0.5)})


ROLLBACK = {"run": {"on_spike": "rollback", "checkpoint": {"every": 10, "keep": 1}}}


def test_rollback_keeps_the_best_of_what_it_leaves():
    run = finished(ROLLBACK, scripted)
    assert (run.best.step, run.best.metrics["val/loss"], len(run.spikes)) == (80, 0.2, 1)
    assert "Starting at step 1:" not in run.logs().split("Starting at step 1:", 1)[1]


def test_spike_that_the_supervisor_never_judged_is_rolled_back_after_a_resume():
    run = ek.launch(ROLLBACK, scripted, overrides=["run.on_spike=stop", "run.checkpoint.keep=null"])
    with pytest.raises(ek.RunStopped):
        run.wait()
    journal = run.dir / "journal.jsonl"  # as if the supervisor had been killed between the checkpoint and its verdict
    journal.write_text("".join(line for line in journal.read_text().splitlines(True) if '"spike"' not in line))
    (run.dir / "journal.crc").unlink()
    assert run.last.step >= 101 and not run.spikes
    run.resume("run.on_spike=rollback").wait()
    assert [(spike.step, spike.action) for spike in run.spikes] == [(101, "rollback")]
    assert run.metrics()["loss"].max() < 3


def test_lasting_divergence_is_one_spike_however_seldom_it_is_logged():
    def seldom(job):
        for step in job.steps(1000):
            if step % 25 == 0:
                job.log(weighted_loss=(50 if step >= 600 else 1) + torch.rand(()))

    run = finished({"run": {"checkpoint": {"every": 100, "keep": 1}}}, seldom)
    assert [spike.step for spike in run.spikes] == [600] and run.checkpoints[0].step == 500


def test_hard_batch_of_a_converged_model_is_no_spike():
    def converged(job):
        for step in job.steps(100):
            job.log(grad_norm={1: 0.4, 60: 0.2}.get(step, 0.002) * (1 + torch.rand(()) / 10))

    assert finished({}, converged).spikes == []


def test_gradient_norm_alone_can_spike():
    def steep(job):
        for step in job.steps(80):
            job.log(loss=1 + torch.rand(()), grad_norm=(500 if step == 60 else 1) + torch.rand(()))

    assert [(spike.step, spike.name) for spike in finished({}, steep).spikes] == [(60, "grad_norm")]


def test_edit_of_a_loss_weight_is_no_spike():
    def weighted(job):
        job.on_change("loss_weight")
        for _ in job.steps(80):
            job.log(loss=job.cfg.loss_weight * (1 + torch.rand(())))

    assert (
        finished({"loss_weight": 1, "run": {"edits": [{"step": 50, "set": ["loss_weight=50"]}]}}, weighted).spikes == []
    )


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(20))


def reading(job):
    data = Counting() if job.cfg.stream else list(range(20))
    for _ in job.epochs(4):
        for batch in job.batches(data, batch_size=4, shuffle=None if job.cfg.stream else False):
            job.log(first=batch[0], epoch=job.epoch)


@pytest.mark.parametrize("stream", [False, True])
def test_skip_runs_over_the_ends_of_epochs_and_through_a_resume(stream):
    parent = finished({"stream": stream, "run": {"checkpoint": {"every": "1 epoch", "keep": None}}}, reading)
    fork = parent.fork(step=3, skip=9)
    fork.wait()
    assert fork.step == 11
    assert curves(fork)[3:].values.tolist() == curves(parent)[12:].values.tolist()
    whole = curves(fork)
    train_again_from(fork, 3)
    assert curves(fork).equals(whole)
    unskipped = fork.fork(step=3)
    unskipped.wait()
    assert curves(unskipped).equals(curves(parent))


class Broken(jobs.Augmented):
    def __getitem__(self, index):
        assert index != 30, "a corrupt file"
        return super().__getitem__(index)


def test_skipped_samples_are_not_loaded():
    def loop(job):
        for _ in job.batches(Broken(), batch_size=12, shuffle=False, epochs=1):
            job.log(draw=torch.rand(()))

    run = ek.launch({}, loop)
    with pytest.raises(ek.RunFailed, match="corrupt"):
        run.wait()
    fork = run.fork(step=2, skip=1)
    fork.wait()
    assert fork.step == 4
    with pytest.raises(ValueError, match="whole number"):
        run.fork(step=2, skip=-1)


def test_loop_that_draws_its_own_batches_gets_later_draws():
    def loop(job):
        for step in job.steps(8):
            job.log(draw=torch.rand(()), step=step)

    parent = finished({}, loop)
    fork = parent.fork(step=2, skip=3)
    fork.wait()
    assert_same(fork.metrics()["draw"].loc[3:5].tolist(), parent.metrics()["draw"].loc[6:8].tolist())
    assert fork.metrics()["step"].tolist() == list(range(1, 9))
