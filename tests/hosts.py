"""Two hosts in Linux namespaces, joined by a virtual cable and to nothing else.

Each has its own name, address and process table. They share the files, as the nodes of a cluster do.
"""

import contextlib
import subprocess
from pathlib import Path

import psutil
import pytest
from helpers import is_alive, require_program

ADDRESSES = {"node0": "10.0.0.1", "node1": "10.0.0.2"}


class Host:
    """It lasts as long as `stack`, and takes its processes along."""

    def __init__(self, stack, *command):
        holding = [*command, "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", "echo up; exec cat"]
        holder = stack.enter_context(subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not holder.stdout.readline():
            pytest.skip("this machine does not let its users make namespaces")
        self.pid = psutil.Process(holder.pid).children(recursive=True)[-1].pid
        self.enter = ["nsenter", f"--target={self.pid}", "--all", "--preserve-credentials", f"--wd={Path.cwd()}"]

    def run(self, *commands):
        subprocess.run([*self.enter, "sh", "-ec", "; ".join(commands)], check=True)

    def plug(self, state):
        """Its end of the cable, `up` or `down`."""
        self.run(f"ip link set eth0 {state}")

    @property
    def is_idle(self):
        """Whether no orphan lives on it. They become the children of its first process."""
        return not any(is_alive(child.pid) for child in psutil.Process(self.pid).children())


@contextlib.contextmanager
def two_hosts():
    unshare, ip = require_program("unshare"), require_program("ip")
    Path("hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{at} {name}\n" for name, at in ADDRESSES.items()))
    with contextlib.ExitStack() as stack:
        first = Host(stack, unshare, "--map-root-user", "--net", "--uts")
        same_users = ["nsenter", f"--target={first.pid}", "--user", "--preserve-credentials"]
        second = Host(stack, *same_users, unshare, "--net", "--uts")
        cable = f"link add eth0 type veth peer name eth0 netns {second.pid}".split()
        subprocess.run([*same_users, "--net", ip, *cable], check=True)
        for host, (name, address) in zip((first, second), ADDRESSES.items(), strict=True):
            host.run(f"hostname {name}", "mount --bind hosts /etc/hosts", "ip link set lo up")
            host.run(f"ip address add {address}/24 dev eth0")
            host.plug("up")
        yield first, second
