"""`devicemesh import`, on checkpoints that PyTorch writes now."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from array import array
from pathlib import Path
from tempfile import TemporaryDirectory

from . import BINARY, FEATURES, MIB, output, python_with, require
from .decoder import steps, train

# torchtitan, with only what its model and its optimizer import.
TITAN = (
    "torchtitan==0.3.0 spmd_types==0.2.3 torchdata torch_checkpointing tyro docstring_parser typeguard einops"
)
TITAN_PATH = "target/torchtitan"


def pytorch(ranks: int, script: str, *arguments: str | Path) -> None:
    torchrun = f"{python_with('torch', 'transformers')}/torchrun", "--standalone", f"--nproc-per-node={ranks}"
    output(
        *torchrun, f"scripts/peers/{script}", *map(str, arguments), OMP_NUM_THREADS="1", PYTHONPATH=TITAN_PATH
    )


def weights_of(checkpoint: Path) -> dict[str, list[float]]:
    weights = {}
    for file in checkpoint.glob("*.safetensors"):
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, tensor in json.loads(data[8:start]).items():
            if name != "__metadata__":
                weights[name] = list(array("f", data[start:][slice(*tensor["data_offsets"])]))
    return weights


def distance(folder: Path, mesh: str, *flags: str) -> tuple[float, float]:
    """Of steps 4 to 6 from PyTorch's: in the losses and gradient norms, and in the weights after them."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    output(BINARY, "import", f"{folder}/dcp", f"{folder}/run", *flags)
    data = "--text tests/reference/llama/text.txt --seq-len 17 --batch 4 --no-shuffle"
    run = f"--model {folder}/model --checkpoint {folder}/run --steps 6 --mesh {mesh}"
    ours, theirs = (
        steps(train(f"{data} {run}")),
        json.loads((folder / "steps.json").read_text()),
    )
    in_steps = [abs(a - b) for x, y in zip(ours, theirs, strict=True) for a, b in zip(x, y[1:], strict=True)]
    found, expected = (
        weights_of(folder / "run/step-00000006"),
        json.loads((folder / "weights.json").read_text()),
    )
    assert found.keys() == expected.keys()
    in_weights = [abs(a - b) for name in found for a, b in zip(found[name], expected[name], strict=True)]
    return max(in_steps), max(in_weights)


def require_goes_on(folder: Path, what: str, *flags: str) -> None:
    off = distance(folder, "1x3", *flags)
    require(max(off) < 1e-4, f"{what}, steps 4 to 6 are within {off[0]:.1e}, and their weights {off[1]:.1e}")
    off = distance(folder, "1x1", *flags, "--weights-only", "--step=3")
    require(min(off) > 1e-3, f"without the optimizer they are {off[0]:.1e} and {off[1]:.1e} away")


def checksums(source: Path, *flags: str) -> tuple[object, object]:
    with TemporaryDirectory(dir="target") as folder:
        output(BINARY, "import", str(source), folder, *flags)
        manifest = json.loads(Path(folder, "step-00000003/manifest.json").read_text())["checkpoint"]
    return manifest["weights"], manifest["optimizers"]


def imported_steps(_sample: bool) -> None:
    for what, ranks, parts in ("after FSDP2 on 2 ranks", 2, 1), ("after FSDP2 with TP on 2x2", 4, 2):
        with TemporaryDirectory(dir="target") as name:
            folder = Path(name)
            pytorch(ranks, "dcp.py", "llama", folder, str(parts), "small")
            require_goes_on(folder, what)
            same = checksums(folder / "dcp") == checksums(folder / "shards", "--lr=0.005")
            require(same, "the safetensors layout gives the same checksums")


def imported_torchtitan(_sample: bool) -> None:
    if not Path(TITAN_PATH).exists():
        output(
            f"{python_with('torch')}/pip",
            "install",
            "--quiet",
            "--no-deps",
            "--target",
            TITAN_PATH,
            *TITAN.split(),
        )
    with TemporaryDirectory(dir="target") as name:
        pytorch(2, "titan.py", "llama", name)
        require_goes_on(Path(name), "after torchtitan's Llama on 2 ranks", "--heads=6")


def large_import(_sample: bool) -> None:
    with TemporaryDirectory(dir="target") as name:
        source, target = Path(name, "dcp"), Path(name, "run")
        pytorch(2, "dcp.py", "large", source)
        command = [BINARY, "import", str(source), str(target)]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as job:
            assert job.stderr is not None and job.stderr.readline()
            job.kill()
        left = [path.name for path in target.iterdir()]
        killed = job.returncode == -signal.SIGKILL and left == ["step-00000000.being-written"]
        require(killed, f"a kill leaves only {left}")

        start = time.monotonic()
        _, status, usage = os.wait4(os.posix_spawn(BINARY, command, os.environ), 0)
        seconds, peak = time.monotonic() - start, usage.ru_maxrss * 1024 / MIB
        left = [path.name for path in target.iterdir()]
        require(status == 0 and left == ["step-00000000"], f"the next import leaves only {left}")
        require(
            peak < 2 * 16, f"768 MiB in tensors of 16 MiB take {seconds:.1f} s, in {peak:.1f} MiB of memory"
        )

        script = 'mount -t tmpfs -o size=6m none "$0"; "$@" "$0/run" 2>&1; ls -A "$0"'
        said = output("unshare", "--map-root-user", "--mount", "sh", "-c", script, str(target), *command[:-1])
        refused = re.fullmatch(r"error: the import takes 805306368 bytes, and .* free\n", said)
        require(refused is not None, f"a small disk stays empty: {said.strip()}")


def import_fuzzing(_sample: bool) -> None:
    for tests, count in ("--lib import::fuzz::mutated", 4), ("--test integration a_changed_byte", 1):
        flags = f"--features={FEATURES}", *tests.split()
        report = output("cargo", "test", "--quiet", *flags, DEVICEMESH_TEST_SCALE="50")
        require(f"ok. {count} passed" in report, f"{tests} passes 50 times its usual cases")


ALL = [imported_steps, imported_torchtitan, large_import, import_fuzzing]
