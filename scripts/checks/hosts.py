"""The namespaces of `scripts/hosts`, and running things on them."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from . import BINARY, output, require

SLURM_CONF = """
ClusterName=test
SlurmctldHost=a(10.0.0.1)
AuthInfo=socket={0}/munge
SlurmUser=root
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
NodeName=a NodeAddr=10.0.0.1 CPUs=4
NodeName=b NodeAddr=10.0.0.2 CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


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
    def open_mpi(self) -> Iterator[list[str]]:
        """Gives what goes before `mpirun` on the first host, for it to reach the second."""
        with TemporaryDirectory() as folder:
            agent = Path(folder, "to-b")
            agent.write_text(f'#!/bin/sh\nshift\nexec {" ".join(self.on(1))} sh -c "$*"\n')
            agent.chmod(0o755)
            as_root = ["OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"]
            yield ["env", *as_root, f"OMPI_MCA_plm_rsh_agent={agent}", "OMPI_MCA_mpi_yield_when_idle=1"]

    @contextmanager
    def slurm(self) -> Iterator[list[str]]:
        """Runs Slurm on two hosts, and gives what goes before `srun`."""
        require(
            bool(shutil.which("slurmd")) and os.geteuid() == 0, "this is root, and has Debian's slurm-wlm"
        )
        with TemporaryDirectory() as folder:
            Path(folder, "slurm.conf").write_text(SLURM_CONF.format(folder))
            Path(folder, "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
            output("mungekey", "--keyfile", f"{folder}/key")
            files = " ".join(f"--{name}-file {folder}/{name}" for name in ("key", "pid", "seed"))
            env = ["env", f"SLURM_CONF={folder}/slurm.conf"]
            services = [
                (0, f"munged -Ff --socket {folder}/munge {files}"),
                (0, "slurmctld -D"),
                (0, "slurmd -D"),
                (1, "slurmd -D"),
            ]
            with open(Path(folder, "log"), "w") as log:
                daemons = [
                    subprocess.Popen([*self.on(host), *env, *words.split()], stderr=log)
                    for host, words in services
                ]
            try:
                yield [*env, "timeout", "120"]
            except subprocess.CalledProcessError:
                print(Path(folder, "log").read_text())
                raise
            finally:
                for daemon in reversed(daemons):
                    daemon.terminate()
                    daemon.wait()


@contextmanager
def make_hosts(count: int) -> Iterator[Hosts]:
    command = ["scripts/hosts", str(count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as keeper:
        assert keeper.stdout is not None
        _switch, *pids = keeper.stdout.readline().split()
        yield Hosts(pids)
