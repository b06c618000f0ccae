"""Whole projects whose configs are written for Hydra or for Lightning."""

import copy
import pickle
import shutil

import hydra
import pytest
import torch
from helpers import assert_same_run, cli, reach, train_again_from
from hydra.core.global_hydra import GlobalHydra
from hydra_project import LATENT_DIFFUSION, TEMPLATE, write
from omegaconf import OmegaConf

import expkit as ek


@pytest.fixture
def template(project):
    write(project, TEMPLATE)
    return "configs/train.yaml"


def by_hydra(project, overrides):
    """Hydra's own result, with the logging that it has without the plugin."""
    logging = ["hydra/hydra_logging=default", "hydra/job_logging=default"]
    with hydra.initialize_config_dir(str(project / "configs"), version_base="1.3"):
        return hydra.compose("train", [*overrides, *logging])


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["experiment=example", "trainer.max_epochs=7", "+trainer.precision=16"],
        ["trainer=ddp", "logger=csv", "~callbacks", "+model@teacher=small", "tags=[a,b]"],
        ["model=small", "experiment=example"],
        ["trainer.devices=[0,1]", "trainer.deterministic=warn", "model.optimizer={lr:0.5}"],
        ["trainer.devices=auto", "trainer.deterministic=True"],
    ],
)
def test_values_are_hydras(project, template, overrides):
    expected = OmegaConf.to_container(by_hydra(project, overrides))
    assert OmegaConf.to_container(ek.load_config(template, overrides=overrides)) == expected
    later = ek.load_config(pickle.loads(pickle.dumps(copy.deepcopy(ek.load_config(template)))), overrides=overrides)
    assert OmegaConf.to_container(later) == expected


def test_files_with_a_byte_order_mark_compose_the_same(project, template):
    clean = ek.load_config(template, overrides=["experiment=example"])
    for path in project.glob("configs/**/*.yaml"):
        path.write_text(path.read_text().lstrip(), encoding="utf-8-sig")
    assert ek.load_config(template, overrides=["experiment=example"]) == clean


def test_an_edit_survives_a_choice_and_the_users_hydra_is_left_alone(project, template):
    with hydra.initialize_config_dir(str(project / "configs/model"), version_base=None):
        cfg = ek.load_config(template)
        assert hydra.compose("small").net.in_features == 4
    assert not GlobalHydra.instance().is_initialized()
    cfg.data.batch_size = 64
    chosen = ek.load_config(cfg, overrides=["experiment=example", "hparams_search=optuna"])
    assert (chosen.data.batch_size, chosen.seed, chosen.tags[1]) == (64, 12, "deep")
    assert chosen.paths.work_dir == str(project)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model=huge", "Could not find 'model/huge'"),
        ("modle=deep", "Did you mean `model`"),
        ("hydra.run.dir=out", "--dir"),
        ("+name=${hydra:job.num}", "no value under expkit"),
    ],
)
def test_mistakes_are_named(project, template, override, cause):
    with pytest.raises(ek.ConfigError, match=cause):
        ek.launch(template, overrides=[override])
    assert not (project / "runs").exists()


def with_lightning(job):
    model, data = (hydra.utils.instantiate(job.cfg[name]) for name in ("model", "data"))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    hydra.utils.instantiate(job.cfg.trainer, num_sanity_val_steps=0, **quiet).fit(model, datamodule=data)
    return model.state_dict()


def test_template_trains_unchanged_as_under_lightning_and_resumes_and_forks(project, template):
    words = ["experiment=example", "trainer=ddp", "run.checkpoint.every=1", "run.checkpoint.keep=null"]
    cli("train", template, *words, "--dir", "runs/first")
    run = ek.open_run("first")
    assert run.config.run.nproc == 2 and run.config.run.seed == 12 and run.config.tags == ["example", "deep"]
    assert run.config.paths.output_dir == str(run.dir) and (run.dir / "seen.txt").exists()
    assert (project / "data").is_dir() and run.best.ranked_by == "val/acc"
    assert run.metrics()["train/loss"].dropna().index.tolist() == [4, 8, 12]
    [keys, callbacks] = run.notes
    assert all(f"`{key}`" in keys for key in ("trainer.default_root_dir", "callbacks.model_checkpoint.dirpath", "test"))
    assert "`RichModelSummary`" in callbacks and "EarlyStopping" not in callbacks

    reference = ek.launch(template, with_lightning, nproc=2, overrides=words[:2])
    torch.testing.assert_close(run.last.weights(), dict(reference.wait()))
    assert "lightning" not in reference.config.run

    longer = ek.launch(template, overrides=[*words, "trainer.max_epochs=5"])
    run.resume("trainer.max_epochs=5").wait()
    longer.wait()
    train_again_from(run, 6)
    assert_same_run(run, longer)
    fork = run.fork(step=2)
    fork.wait()
    assert (fork.dir / "seen.txt").exists()
    with pytest.raises(ek.ConfigError, match="chosen at the launch"):
        run.fork("model=small")


def test_sweep_over_a_group_that_has_no_default(project, template):
    path = project / template
    path.write_text(path.read_text().replace("model: small", "model: ???"))
    search = ek.sweep(template, grid={"model": "small,deep", "data.batch_size": [16]}, overrides=["train.steps=2"])
    runs = search.wait()
    assert [(run.config.run.choices.model, len(run.last.weights()), run.step) for run in runs] == [
        ("small", 2, 2),
        ("deep", 4, 2),
    ]


def test_editor_has_the_groups_as_dropdowns(project, template):
    editor = ek.ConfigEditor(template, overrides=["trainer=ddp", "data.batch_size=4"])

    def menu(group):
        return next(each for each in editor._pages.form.groups.children if each.description == group)

    assert [label for label, _ in menu("model").options] == ["none", "deep", "small"]
    assert (menu("trainer").value, menu("experiment").value, editor._draft.errors) == ("ddp", "", {})
    menu("experiment").value = "example"
    assert (menu("model").value, editor.value.seed, editor.value.data.batch_size) == ("deep", 12, 4)
    assert "trainer=ddp experiment=example data.batch_size=4" in editor._pages.changes.value
    menu("callbacks").value = ""
    assert "callbacks" not in editor.value
    run = ek.launch(editor, overrides=["train.steps=1"])
    run.wait()
    assert (run.config.run.choices.experiment, run.config.data.batch_size) == ("example", 4)
    menu("experiment").value = ""
    assert editor.value.seed is None
    editor.close()


def test_latent_diffusion_layout(project):
    write(project, LATENT_DIFFUSION)
    run = ek.launch("training.yaml", nproc=2)
    run.wait()
    cfg = run.config
    assert dict(cfg.train) == {"accumulate": 2, "steps": 6, "log_every": 2, "val_every": "0.5 epoch", "clip_norm": 0.5}
    assert (cfg.run.precision, cfg.run.cudnn_benchmark, [each.step for each in run.checkpoints]) == (
        "bf16",
        True,
        [3, 6],
    )
    assert run.metrics()["train/lr"].to_dict() == {2: 0.01, 4: 0.01, 6: 0.01}
    assert "global batch 4 (2 per rank), 2 batches per step" in run.logs() and list(run.dir.glob("media/**/*.gif"))
    [keys, callbacks] = run.notes
    assert keys.split("`")[1::2] == [
        "lightning.trainer.profiler",
        "lightning.callbacks.model_checkpoint.params.filename",
        "lightning.callbacks.model_checkpoint.params.save_weights_only",
        "lightning.callbacks.second_checkpoint.params.every_n_train_steps",
        "model.pretrained_checkpoint",
    ]
    assert "lightning.callbacks.absent" in callbacks

    (project / "checkpoints").mkdir()
    torch.save({"state_dict": run.last.weights()}, "checkpoints/model.ckpt")
    tuned = ek.launch("training.yaml", nproc=2, overrides=["model.scale_lr=true", "lightning.trainer.max_steps=1e6"])
    reach(tuned, 2)
    tuned.pause()
    assert "Loaded 2 tensors" in tuned.logs()
    tuned.set("model.base_learning_rate=0.1", f"lightning.trainer.max_steps={tuned.step + 2}")
    tuned.resume().wait()
    assert tuned.metrics()["train/lr"].iloc[[0, -1]].tolist() == pytest.approx([0.04, 0.4])
    assert tuned.logs().count("Starting at step") == 2  # once per rank
    assert tuned.reproduce().identical


def test_lightning_cli_layout(project):
    write(project, TEMPLATE)
    shutil.rmtree(project / "configs")
    model = {
        "net": {"class_path": "src.module.deep", "init_args": {"in_features": 4, "out_features": 2}},
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.3}},
        "scheduler": {"class_path": "torch.optim.lr_scheduler.ReduceLROnPlateau"},
        "out": "seen.txt",
    }
    split = {"class_path": "types.SimpleNamespace", "dict_kwargs": {"train": 16, "val": 8}}
    stop = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/acc", "patience": 1, "min_delta": 9.0}}
    best = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "val/acc", "mode": "max"}}
    cfg = {
        "seed_everything": 3,
        "model": {"class_path": "src.module.Classifier", "init_args": model},
        "data": {"class_path": "src.data.Blobs", "init_args": {"data_dir": "data", "batch_size": 8, "split": split}},
        "trainer": {"max_epochs": 9, "min_epochs": 3, "callbacks": [stop, best], "logger": None},
    }
    run = ek.launch(cfg, overrides=["model.init_args.optimizer.init_args.lr=0.25"])
    run.wait()
    assert (run.step, run.metrics()["train/lr"][1], run.config.run.seed) == (6, 0.25, 3)
    assert run.notes == ["Stopping early at step 6, since `val/acc` did not improve in 2 validations."]
    (row,) = ek.runs().rows()
    assert (row["metric"], row["mode"]) == ("val/acc", "max")
