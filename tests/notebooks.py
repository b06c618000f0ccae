"""nbdev's test runner, in a process of its own for each notebook.

Given a folder, it shares state between notebooks and passes when it finds none. The processes fork from one that
has imported torch and the other large libraries, which would otherwise take most of the time.
"""

import multiprocessing
import os

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torch", "torch._dynamo", "nbdev.test", "IPython", "matplotlib.pyplot", "matplotlib_inline", "omegaconf", "pandas"]
)


def _test(path, root, scratch):
    from nbdev.test import nbdev_test

    with (scratch / "output").open("w") as output:
        os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
    multiprocessing.set_start_method(None, force=True)
    os.environ.update(
        EXPKIT_RUNS=str(scratch / "runs"),
        EXPKIT_WARM_START="1" * ("ek.launch" in path.read_text() and "debug=True" not in path.read_text()),
    )
    os.chdir(root)
    nbdev_test.__wrapped__(str(path), n_workers=0, do_print=True)


def run_notebook(path, root, scratch):
    """Whether it ran and passed, and what was printed."""
    process = CONTEXT.Process(target=_test, args=(path, root, scratch))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    output = (scratch / "output").read_text()
    return process.exitcode == 0 and path.name in output, output
