"""Ten times the work takes about ten times as much, and no work takes nothing."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from . import BINARY, MIB, above_idle, bench_step, example, output, ranks_of, require

# Linear, with room for what falls out of the caches.
MOST = 15


def large_buffers(_sample: bool) -> None:
    words = f"bench all-reduce --json -b {128 * MIB} -e {1280 * MIB} -f 10 -n 10".split()
    small, large = (json.loads(line)["time_us"] for line in output(BINARY, *words).splitlines())
    require(large / small < MOST, f"1.25 GiB takes {large / small:.1f} times as long as 128 MiB")


def large_models(_sample: bool) -> None:
    def growth(strategy: str, layers: int, width: int) -> tuple[float, float]:
        flags = f"--strategy {strategy} --width {width} --steps 7 --layers"
        small, large = (bench_step(f"{flags} {count}") for count in (layers, 10 * layers))
        return large["step_ms"] / small["step_ms"], above_idle(large) / above_idle(small)

    for layers, width in (8, 2048), (500, 16):
        # On some machines, gigabytes of memory are slower even with no communication.
        alone, _ = growth("local --mesh 2x1", layers, width)
        for strategy in "hsdp", "ddp":
            slower, larger = growth(strategy, layers, width)
            finding = f"{slower:.1f} times the time ({alone:.1f} alone) and {larger:.1f} times the memory"
            linear = slower < MOST * max(1, alone / 10) and larger < 11
            require(linear, f"under {strategy}, {10 * layers} layers take {finding} of {layers}")


def steady_steps(_sample: bool) -> None:
    """A buffer is made by populating pages of a file, and freed by punching a hole in it."""

    def calls(strategy: str, steps: int) -> int:
        words = f"bench step --mesh 2x2 --width 256 --strategy {strategy} --steps {steps}".split()
        command = ["strace", "--follow-forks", "--trace=madvise,fallocate", BINARY, *words]
        trace = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        return trace.count("MADV_POPULATE_WRITE") + trace.count("PUNCH_HOLE")

    for strategy in "hsdp", "ddp":
        few, many = calls(strategy, 5), calls(strategy, 50)
        require(few == many > 0, f"under {strategy}, 5 steps make {few} such calls, and 50 make {many}")


def coordinator(_sample: bool) -> None:
    """Sixteen times the ranks, where n log n allows 22.4 times the time. The best of 3 turns counts."""

    def times(replicas: int) -> dict[str, float]:
        command = [BINARY, "bench", "coordinator", "--json", f"--replicas={replicas}", "--repeats=7"]
        return {row["phase"]: row["ms"] for row in map(json.loads, output(*command).splitlines())}

    turns = [(times(128), times(2048)) for _ in range(3)]
    for phase in "meeting", "meeting of hosts", "step":
        small, large = (min(turn[side][phase] for turn in turns) for side in (0, 1))
        finding = f"a {phase} costs {small:.1f} ms with 1,024 ranks, and {large:.0f} ms with 16,384"
        require(large / small < 16 * 14 / 10, finding)


def cpu_seconds(pid: int) -> float:
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def waiting(_sample: bool) -> None:
    for transport in "builtin", "tcp":
        variables = os.environ | {"DEVICEMESH_TRANSPORT": transport}
        command = example("hsdp", "--steps 1000000")
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as job:
            try:
                assert job.stdout is not None
                job.stdout.readline()
                pids = [job.pid, *ranks_of(job.pid).values()]
                os.kill(pids[-1], signal.SIGSTOP)
                time.sleep(1)
                before = [cpu_seconds(pid) for pid in pids]
                time.sleep(3)
                share = max(cpu_seconds(pid) - used for pid, used in zip(pids, before, strict=True)) / 3
            finally:
                job.kill()
        require(0 < share < 0.01, f"with {transport}, a waiting process uses at most {share:.2%} of a core")


SAMPLED: list[Callable[[bool], None]] = [steady_steps, waiting]
REST = [coordinator, large_buffers, large_models]
