"""What a new user gets wrong ends in a message that names the way out."""

import importlib
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.utils.data import Subset, TensorDataset, random_split

import expkit as ek
from expkit.cli.main import main
from expkit.control.launch import prepare_config
from expkit.control.lifecycle.launch_warnings import minimized_accuracy
from expkit.store.journal import Journal
from expkit.store.run_folder import RunFolder
from expkit.views.pages.code_changes import changed_definitions, current_function


def linear_loop(job):
    model = job.wrap(torch.nn.Linear(2, 1))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    job.track(model=model, opt=opt)
    for step in job.steps(4):
        loss = model(torch.ones(2)).square().sum()
        job.backward(loss)
        job.update(opt)
        yield step, loss


@pytest.mark.parametrize(
    ("outputs", "labels"), [(1, torch.ones(8, 1)), (3, torch.ones(8, 3)), (1, torch.zeros(8).long())]
)
def test_default_task_refuses_what_is_no_classification(outputs, labels):
    data = TensorDataset(torch.ones(8, 2), labels)
    with pytest.raises(ValueError, match=r"The default task classifies.*subclass `ek.Task`"):
        ek.Task().train_step(torch.nn.Linear(2, outputs), data[:])


def test_target_of_a_setting_needs_no_plus(configs):
    assert ek.load_config("digits.yaml", overrides=["train.task._target_=my.Task"]).train.task._target_ == "my.Task"
    with pytest.raises(ek.ConfigError, match="no such key"):
        ek.load_config("digits.yaml", overrides=["train.tsak._target_=my.Task"])


def test_flat_lightning_cli_config_is_told_its_form():
    with pytest.raises(ek.ConfigError, match=r"trainer.max_epochs.*class_path"):
        ek.launch({"trainer": {"max_epochs": 2}, "model": {"hidden": 16}}, lambda job: ek.fit(job))


@pytest.mark.parametrize(("names", "count"), [(["val_loss"], 1), (["val_loss", "val/loss"], 0)])
def test_validation_loss_under_another_name_gets_a_note(names, count):
    def train(job):
        for _, loss in linear_loop(job):
            job.log(dict.fromkeys(names, loss))

    run = ek.launch({}, train)
    run.wait()
    assert ["`run.checkpoint.monitor=val_loss`" in note for note in run.notes] == [True] * count


def saves_its_own_files(job):
    for step, _ in linear_loop(job):
        torch.save(step, "best.pt")
        assert torch.load("best.pt") == step
        shutil.copy("best.pt", "model_best.pth.tar")
        torch.save(step, "last.tmp")
        os.replace("last.tmp", "last.ckpt")
        Path("step.pkl").unlink(missing_ok=True)
        Path("step.pkl").write_bytes(pickle.dumps(step))
        safetensors.torch.save_file({"step": torch.tensor(step)}, filename="model.safetensors")
        torch.save(step, f"epoch{step}.pt")
        Path("latest.pt").unlink(missing_ok=True)
        Path("latest.pt").symlink_to("best.pt")
        assert pickle.loads(pickle.dumps(torch.load))("latest.pt") == step
        for old in sorted(Path().glob("epoch*.pt"), key=os.path.getmtime)[:-1]:
            old.unlink()


def test_replay_and_check_leave_the_loops_own_checkpoints_alone():
    run = ek.launch({}, saves_its_own_files)
    run.wait()
    saved = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    assert len(saved) == 8
    torch.save("old", "dump.pt")
    with run.at(2) as step:
        step.call(lambda job: torch.save(job.step, "dump.pt"))
    assert torch.load("dump.pt") == 2
    assert ek.check({}, saves_its_own_files, steps=3)
    assert {name: Path(name).read_bytes() for name in saved} == saved and not Path("last.tmp").exists()


def test_why_follows_a_random_split_to_the_whole_dataset():
    def train(job):
        x = torch.ones(40, 2)
        x[23] = float("nan")
        data, _ = random_split(Subset(TensorDataset(x), range(10, 40)), [30, 0])
        model = job.wrap(torch.nn.Linear(2, 1))
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        job.track(opt=opt)
        for (batch,) in job.batches(data, batch_size=5):
            loss = model(batch).sum()
            job.backward(loss)
            job.update(opt)
            job.log(loss=loss)

    run = ek.launch({}, train)
    run.wait()
    why = run.why()
    assert [sample["base_index"] for sample in why.shown] == [23] and "under it, that is 23" in why.sentence


def test_resume_without_the_last_checkpoint_says_so_and_misused_calls_name_the_way_out():
    run = ek.launch({"lr": 1}, lambda job: len(list(linear_loop(job))))
    run.wait()
    with pytest.raises(TypeError, match=r"not its class. Write `Linear\(...\)`"):
        run.last.load_into(torch.nn.Linear)
    with pytest.raises(ek.ConfigError, match="an argument of its own"):
        run.fork(["lr=2"])
    shutil.rmtree(run.last.path)
    with pytest.warns(UserWarning, match="checkpoint of step 4 is gone, so the run trains again from step 1"):
        run.resume("lr=2").wait()
    assert run.last.step == 4 and len(run.notes) == 1


@pytest.mark.parametrize(
    ("settings", "count"),
    [({"monitor": "val/acc"}, 1), ({"monitor": "val_F1"}, 1), ({"monitor": "val/acc", "mode": "min"}, 0)]
    + [({"monitor": name}, 0) for name in ("val/dice_ce", "val/neg_reward", "val/acceleration", None)],
)
def test_minimized_accuracy_is_warned_of(settings, count):
    assert len(list(minimized_accuracy({"run": {"checkpoint": settings}}))) == count


LIGHTNING_CONFIG = {"model": {"class_path": "my.Model"}, "data": {"class_path": "my.Data"}, "trainer": {}}


def test_trainer_argument_needs_no_plus_and_a_misspelt_one_is_warned_of():
    cfg = ek.load_config(LIGHTNING_CONFIG, overrides=["trainer.max_steps=5", "trainer.precision=bf16-mixed"])
    assert cfg.trainer == {"max_steps": 5, "precision": "bf16-mixed"}
    trainer = {"max_epoch": 1, "limit_test_batches": 2, "strategy": "deepspeed"}
    with pytest.warns(UserWarning, match="no `max_epoch`. Did you mean `max_epochs`") as caught:
        prepare_config(LIGHTNING_CONFIG | {"trainer": trainer}, (), None, None)
    assert len(caught) == 1


def test_config_for_an_own_loop_is_pointed_to_its_entry():
    with pytest.raises(ek.ConfigError, match=r"run\.entry"):
        ek.launch({"model": {"width": 8}, "epochs": 3})


@pytest.mark.parametrize(("words", "advice"), [(["--nprocs", "2"], "Did you mean `--nproc`"), (["-m"], "expkit sweep")])
def test_wrong_option_is_not_taken_for_a_key(configs, capsys, words, advice):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "digits.yaml", *words])
    assert advice in capsys.readouterr().err


def test_edit_that_a_saved_buffer_overrules_gets_a_note():
    def train(job):
        job.track(criterion=torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(job.cfg.weight)))
        list(linear_loop(job))

    run = ek.launch({"weight": 1.0, "other": 1}, train)
    run.wait()
    forks = [run.fork(edit, step=2) for edit in ("weight=9", "other=2")]
    for fork in forks:
        fork.wait()
    assert ["`criterion.pos_weight` is built differently" in note for note in forks[0].notes] == [True]
    assert forks[1].notes == []


def test_later_cell_with_the_same_name_is_not_taken_for_a_modules_function(monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "train", raising=False)
    run = ek.launch({}, saves_its_own_files)
    run.wait()
    monkeypatch.setattr(sys.modules["__main__"], "train", lambda job: None, raising=False)
    journal = Journal(RunFolder(run.dir))
    assert changed_definitions(journal) == [] and current_function(journal) is saves_its_own_files


def test_resume_that_would_ignore_a_fixed_module_warns(project, monkeypatch):
    module = project / "fragile.py"
    module.write_text("def check(step):\n    assert step < 3\n")
    monkeypatch.delitem(sys.modules, "fragile", raising=False)

    def train(job):
        for step, _ in linear_loop(job):
            importlib.import_module("fragile").check(step)

    run = ek.launch({}, train)
    with pytest.raises(ek.RunFailed):
        run.wait()
    module.write_text("def check(step):\n    pass\n")
    with pytest.warns(UserWarning, match='fragile.py has changed: pass `code="current"`'), pytest.raises(ek.RunFailed):
        run.resume().wait()
    run.resume(code="current").wait()
    assert run.step == 4


def test_replay_of_a_collective_on_one_rank_gives_up():
    """Whether gloo aborts or waits at a mismatch depends on the sizes, so the run's abort is made by hand."""

    def train(job):
        for step, loss in linear_loop(job):
            if step == 3 and job.rank == 0:
                if job.dir.parent.name == "runs":  # and not in the replay
                    os.abort()
                torch.distributed.all_reduce(loss.detach())

    run = ek.launch({"run": {"stall_timeout": "2s"}}, train, nproc=2)
    with pytest.raises(ek.RunFailed):
        run.wait()
    with pytest.raises(ek.RunError, match=r"Rank 1 has finished step 3, and after \d+ s rank 0 has not"):
        run.why()
