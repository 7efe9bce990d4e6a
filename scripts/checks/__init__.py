"""What the long checks share."""

import fcntl
import json
import os
import re
import subprocess
import sys
from pathlib import Path

# CI runs its sample on the programs that it has built for the tests.
PROFILE = os.environ.get("DEVICEMESH_TEST_PROFILE", "release")
FEATURES = os.environ.get("DEVICEMESH_TEST_FEATURES", "train")
PROGRAMS = f"target/{'debug' if PROFILE == 'dev' else PROFILE}"
BINARY = f"{PROGRAMS}/devicemesh"
EXAMPLES = f"{PROGRAMS}/examples"
MIB = 1 << 20
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def output(*command: str, **variables: str) -> str:
    environment = os.environ | variables
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout


def require(holds: bool, finding: str) -> None:
    print(f"  {'ok' if holds else 'FAILED'}: {finding}", flush=True)
    if not holds:
        sys.exit(1)


def code_blocks(page: Path, language: str) -> list[str]:
    return re.findall(rf"^```{language}\b.*?\n(.*?)^```", page.read_text(), re.M | re.S)


def example(name: str, flags: str = "") -> list[str]:
    return [f"{EXAMPLES}/{name}", "--device", "cpu", *flags.split()]


def losses(*command: str) -> list[float]:
    return [float(line.split()[3]) for line in output(*command).splitlines() if line.startswith("step ")]


def bench_step(flags: str) -> dict[str, float]:
    report: dict[str, float] = json.loads(output(BINARY, "bench", "step", "--json", *flags.split()))
    return report


def above_idle(report: dict[str, float]) -> float:
    return report["peak_mib"] - report["idle_mib"]


def ranks_of(launcher: int) -> dict[int, int]:
    """The process id of each rank."""
    tasks = Path(f"/proc/{launcher}/task").iterdir()
    pids = [int(pid) for task in tasks for pid in (task / "children").read_text().split()]
    variables = {pid: Path(f"/proc/{pid}/environ").read_bytes().split(b"\0") for pid in pids}
    return {int(entry[5:]): pid for pid in pids for entry in variables[pid] if entry.startswith(b"RANK=")}


def python_with(*packages: str, environment: str = "python") -> Path:
    """The programs of a virtual environment that has these packages."""
    programs = Path(f"target/{environment}/bin")
    with open(f"target/{environment}.lock", "w") as lock:
        # Another check may be installing.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not programs.exists():
            output(sys.executable, "-m", "venv", str(programs.parent))
        output(f"{programs}/pip", "install", "--quiet", "--disable-pip-version-check", *packages)
    return programs


def weights_file() -> str:
    """The real model's safetensors, which are downloaded beside its config if need be."""
    fetch = f"import huggingface_hub as hub, sys; print(hub.hf_hub_download('{MODEL}', sys.argv[1]))"
    python = f"{python_with('huggingface_hub')}/python"
    output(python, "-c", fetch, "config.json")
    return output(python, "-c", fetch, "model.safetensors").strip()
