"""The namespaces of `scripts/hosts`, and running things on them."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from . import BINARY


@dataclass
class Hosts:
    pids: list[str]

    def on(self, host: int) -> list[str]:
        """What goes before a command, to run it there."""
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        return [
            "nsenter",
            "--target",
            self.pids[host],
            "--net",
            "--uts",
            "--mount",
            *user,
            f"--wd={os.getcwd()}",
        ]

    def run(self, *command: str) -> str:
        """Runs a command on all at once, with each one's number for NODE, and returns what they printed."""
        commands = [
            [*self.on(host), *(word.replace("NODE", str(host)) for word in command)]
            for host in range(len(self.pids))
        ]
        running = [subprocess.Popen(words, stdout=subprocess.PIPE, text=True) for words in commands]
        try:
            printed = "".join(process.communicate(timeout=600)[0] for process in running)
        finally:
            for process in running:
                process.kill()
        for process in running:
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, process.args)
        return printed

    def slow_down(self, mbit: float) -> None:
        # With a smaller burst, tbf cuts up the kernel's large packets, and takes the cores that compute.
        self.run(*f"tc qdisc add dev eth0 root tbf rate {mbit:.0f}mbit burst 128kb latency 100ms".split())

    def launch(self, ranks: int, *program: str) -> str:
        flags = f"--nnodes {len(self.pids)} --node-rank NODE --master-addr a --nproc-per-node {ranks}"
        return self.run(BINARY, "run", *flags.split(), *program)


@contextmanager
def make_hosts(count: int) -> Iterator[Hosts]:
    command = ["scripts/hosts", str(count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as keeper:
        assert keeper.stdout is not None
        _switch, *pids = keeper.stdout.readline().split()
        yield Hosts(pids)
