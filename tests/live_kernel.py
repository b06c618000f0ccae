"""A real IPython kernel."""

import contextlib
import re

from helpers import plain_environment
from jupyter_client.manager import start_new_kernel


class Kernel:
    def __init__(self, cwd, **variables):
        environment = plain_environment(IPYTHONDIR=str(cwd / ".ipython"), **variables)
        self.manager, self.client = start_new_kernel(cwd=str(cwd), env=environment, startup_timeout=120)
        self.pid, self.outputs = self.manager.provisioner.pid, []

    def run(self, code):
        """What the cell printed. Its other outputs are in `outputs`."""
        self.outputs = []
        reply = self.client.execute_interactive(code, output_hook=self.outputs.append, timeout=180)["content"]
        assert reply["status"] == "ok", re.sub(r"\x1b\[[\d;]*m", "", "\n".join(reply["traceback"]))
        return "".join(output["content"]["text"] for output in self.outputs if output["msg_type"] == "stream")

    def close(self):
        self.client.stop_channels()
        with contextlib.suppress(RuntimeError):
            self.manager.shutdown_kernel(now=True)
