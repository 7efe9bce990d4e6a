"""Two hosts under the launchers that clusters have, and the long campaigns of faults."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import example, output, python_with, require
from .hosts import Hosts, make_hosts

EXAMPLES = [("2d_setup", ""), ("3d_slicing", ""), ("hsdp", "--steps 40"), ("ddp", "--steps 40")]


def compare(launcher: str, start: Callable[[list[str]], str]) -> None:
    for command in (example(*it) for it in EXAMPLES):
        launched, alone = (
            sorted(line for line in text.splitlines() if "memory" not in line)
            for text in (start(command), output(*command))
        )
        require(launched == alone != [], f"{command[0]} prints the same on 2 hosts under {launcher}")


def two_hosts(_sample: bool) -> None:
    with make_hosts(2) as hosts:
        compare("devicemesh run", lambda command: hosts.launch(4, *command))


def two_hosts_torchrun(_sample: bool) -> None:
    program = shutil.which("torchrun") or f"{python_with('torch', 'numpy')}/torchrun"
    torchrun = [program, "--no-python", "--nnodes=2", "--nproc_per_node=4"]
    static, c10d = (
        ["--master_addr=a", "--node_rank=NODE"],
        ["--rdzv_backend=c10d", "--rdzv_endpoint=a", "--rdzv_id=1"],
    )
    with make_hosts(2) as hosts, tempfile.TemporaryDirectory() as folder:
        compare("torchrun, static", lambda command: hosts.run(*torchrun, *static, *command))
        compare("torchrun, c10d", lambda command: hosts.run(*torchrun, *c10d, *command))
        # Rank 5 is killed once, when rank 0 has printed its first step. torchrun would turn `$$` into `$`.
        once = f"""
            if [ $RANK = 5 ] && mkdir {folder}/killed 2>/dev/null; then
                victim=$BASHPID
                (until grep -qs "step 1 " {folder}/log; do sleep 0.02; done; kill -KILL $victim) &
            fi
            exec "$@" > >(tee -a {folder}/log)
        """
        command = example("hsdp", "--steps 200")
        again = hosts.run(*torchrun, *c10d, "--max_restarts=3", "bash", "-c", once, "bash", *command)
        same = again.splitlines()[-1] == output(*command).splitlines()[-1]
        require(same and again.count("step 1 ") > 1, "torchrun restarts a job that lost a rank")


def old_torchrun(_sample: bool) -> None:
    """The store of this version has no ping."""
    programs = python_with("torch==2.4.1", environment="python-torch-2.4")
    torchrun = [f"{programs}/torchrun", "--no-python", "--nnodes=2", "--nproc_per_node=4"]
    with make_hosts(2) as hosts:
        for name, flags in (
            ("static", ["--master_addr=a", "--node_rank=NODE"]),
            ("c10d", ["--rdzv_backend=c10d", "--rdzv_endpoint=a", "--rdzv_id=1"]),
        ):
            command = example("hsdp", "--steps 5")
            launched, alone = hosts.run(*torchrun, *flags, *command), output(*command)
            same = re.findall("step .*", launched) == re.findall("step .*", alone) != []
            require(same, f"hsdp prints the same on 2 hosts under torchrun 2.4.1, {name}")


def mpirun(hosts: Hosts, command: list[str]) -> str:
    flags = ["--host", "a:4,b:4", "--bind-to", "none", "-x", "MASTER_ADDR=a"]
    with hosts.open_mpi() as open_mpi:
        return output(*hosts.on(0), *open_mpi, "mpirun", *flags, *command)


def two_hosts_mpirun(_sample: bool) -> None:
    with make_hosts(2) as hosts:
        compare("mpirun", lambda command: mpirun(hosts, ["env", "DEVICEMESH_TRANSPORT=builtin", *command]))


def two_hosts_over_mpi(_sample: bool) -> None:
    # Apart, because it takes the place of the example without the feature.
    build = ["cargo", "build", "--release", "--quiet", "--example", "hsdp"]
    with make_hosts(2) as hosts, tempfile.TemporaryDirectory() as folder:
        output(*build, "--features", "mpi")
        program, *flags = example("hsdp", "--steps 20")
        with_mpi = shutil.copy(program, folder)
        output(*build)
        texts = (
            mpirun(hosts, ["env", "DEVICEMESH_TRANSPORT=mpi", with_mpi, *flags]),
            output(program, *flags),
        )
    theirs, ours = ([float(number) for number in re.findall(r"(?:loss|norm) (\S+)", text)] for text in texts)
    gap = max(abs(a - b) for a, b in zip(theirs, ours, strict=True))
    require(gap < 1e-5, f"over MPI, losses and norms are within {gap:.1e} of those on one host")


def two_hosts_srun(_sample: bool) -> None:
    with make_hosts(2) as hosts, hosts.slurm() as slurm:
        srun = [*hosts.on(0), *slurm, "srun", "--quiet", "--nodes=2", "--ntasks-per-node=4"]
        compare("srun", lambda command: output(*srun, *command))


def typed_into(shell: list[str], line: str) -> str:
    """What a terminal shows when `line` is typed into a shell."""
    screen, terminal = os.openpty()
    with (
        subprocess.Popen(shell, stdin=terminal, stdout=terminal, stderr=terminal),
        open(screen, "r+b", 0) as user,
    ):
        os.close(terminal)
        user.write(f"{line}; exit\n".encode())
        shown = b""
        # A terminal that nobody holds any more ends with an error.
        with suppress(OSError):
            while more := user.read(4096):
                shown += more
    return shown.decode()


def unusual_srun(_sample: bool) -> None:
    with make_hosts(2) as hosts, hosts.slurm() as slurm, tempfile.TemporaryDirectory() as folder:
        srun, square = [*hosts.on(0), *slurm, "srun", "--quiet"], example("2d_setup", "--mesh 2x2")

        def ranks(text: str) -> list[str]:
            return sorted(re.findall(r"rank \d: .*]", text))

        expected = ranks(output(*square))
        Path(folder, "hosts").write_text("b\na\na\nb\n")
        dealt = [*hosts.on(0), "env", f"SLURM_HOSTFILE={folder}/hosts", *slurm, "srun", "--quiet"]
        dealt += ["--ntasks=4", "--distribution=arbitrary"]
        places = output(*dealt, "sh", "-c", "echo $SLURM_PROCID $SLURMD_NODENAME $SLURM_STEP_NODELIST")
        require("0 b a,b" in places, "srun puts rank 0 on the second host of its list")
        require(ranks(output(*dealt, *square)) == expected != [], "and the ranks make one job")

        shell, line = [*srun, "--ntasks=4", "--pty", "bash", "--norc"], " ".join(square)
        require(
            ranks(typed_into(shell, line)) == expected, "a program in `srun -n4 --pty bash` starts its ranks"
        )
        nested = ranks(typed_into(shell, f"srun --overlap --ntasks=4 {line}"))
        require(nested == expected, "and under an srun from that shell it joins the step")

        alone = output(*srun, "--ntasks=1", "env", "WORLD_SIZE=1", *example("2d_setup", "--mesh 1x1"))
        require(len(ranks(alone)) == 1, "one task with WORLD_SIZE=1 runs")


def faults(_sample: bool) -> None:
    test = ["cargo", "test", "--quiet", "--test", "integration", "cluster::faults::", "--", "--nocapture"]
    report = output(*test, DEVICEMESH_TEST_SCALE="20", DEVICEMESH_TEST_NAMESPACES="required")
    trials, deadline, deaths, others = re.findall(
        r"trials (\d+) deadline (\S+) deaths (\S+) others (\S+)", report
    )[0]
    require(
        int(trials) >= 100 and float(deaths) < 2,
        f"in {trials} trials, all learn of a death within {deaths} s",
    )
    # The roll call follows the deadline, and so does the wait for a coordinator that is silent.
    require(
        float(others) < float(deadline) + 3,
        f"and of other faults within {others} s, at a timeout of {deadline} s",
    )


def fuzzing(_sample: bool) -> None:
    report = output(
        "cargo", "test", "--quiet", "--lib", "--", "damaged", "whatever_parses", DEVICEMESH_TEST_SCALE="100"
    )
    require("ok. 4 passed" in report, "each parser bears 500,000 damaged messages")


def slow_link(_sample: bool) -> None:
    report = output("benches/slow-link")
    require(float(report.split()[-1].rstrip("%")) >= 70, f"on a slow link:\n{report}")


SAMPLED: list[Callable[[bool], None]] = [two_hosts_mpirun]
REST = [
    two_hosts,
    two_hosts_torchrun,
    old_torchrun,
    two_hosts_over_mpi,
    two_hosts_srun,
    unusual_srun,
    faults,
    fuzzing,
    slow_link,
]
