"""Each private name of submitit that `control.backends.submitit_internals` uses, and what breaks without it."""

import re
from pathlib import Path

import expkit
from expkit.control.backends import submitit_internals


def test_options_are_the_parameters_of_make_sbatch_string():
    names = submitit_internals.option_names()
    broke = "`_make_sbatch_string(command, folder, *options)` has changed, so `slurm=` refuses or passes wrong options"
    assert names[0] == "job_name" and not {"command", "folder"} & set(names), broke
    assert {"time", "nodes", "ntasks_per_node", "srun_args", "signal_delay_s", "wckey"} <= set(names), broke


def test_script_is_shown_without_slurm(tmp_path):
    executor = submitit_internals.new_executor(tmp_path, "/my/python", lambda script: [])
    executor.update_parameters(partition="gpu")
    script = submitit_internals.batch_script(executor)
    broke = "`_make_submission_file_text` or `_submitit_command_str` has changed, so `submit --dry-run` is wrong"
    assert "#SBATCH --partition=gpu" in script and "/my/python" in script, broke


def test_script_is_submitted_by_our_command(tmp_path):
    executor = submitit_internals.new_executor(tmp_path, None, lambda script: ["echo", "Submitted batch job 4711"])
    broke = "`_make_submission_command` is no longer called, so a job would inherit the variables of the kernel's job"
    job = executor.submit(print)
    job.watcher.clear()  # so that nothing asks SLURM about it
    assert job.job_id == "4711", broke


def test_no_other_module_uses_them():
    private = re.compile(
        r"_make_sbatch_string|_make_submission_|_submitit_command_str|^\s*(from|import) submitit", re.M
    )
    users = [path.name for path in Path(expkit.__file__).parent.rglob("*.py") if private.search(path.read_text())]
    assert users == ["submitit_internals.py"]
