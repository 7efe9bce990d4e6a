"""Runs the commands of the README and the manual as they are written, and compares their output."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory

from . import BINARY, EXAMPLES, code_blocks, output, python_with, require
from .hosts import make_hosts

NUMBER = r"(\d+(?:[.,]\d+)*)"
# Lines with times, memory and process ids, of which only the words can be compared.
VARYING = re.compile(r"memory per rank|tokens/s|iB/s| ms|pid|processes")


@dataclass
class Command:
    line: str
    shown: list[str]

    def shell(self, folder: Path) -> list[str]:
        return ["bash", "-o", "pipefail", "-c", f"cd {shlex.quote(str(folder))}; exec 2>&1; {self.line}"]

    def run(self, folder: Path) -> str:
        ended = subprocess.run(self.shell(folder), check=False, stdout=subprocess.PIPE, text=True)
        if ended.returncode != 0:
            require(False, f"{self.line} ends with status {ended.returncode}:\n{ended.stdout[-5000:]}")
        return ended.stdout


def commands(page: Path) -> Iterator[Command]:
    for block in code_blocks(page, "sh"):
        yield from (Command(line, []) for line in block.splitlines())
    for block in code_blocks(page, "console"):
        for line, *shown in (part.splitlines() for part in re.split(r"^\$ ", block, flags=re.M)[1:]):
            yield Command(line, [text for text in shown if text.strip() not in ("", "...")])


def same(shown: str, printed: str) -> bool:
    pairs = list(zip_longest(*(re.split(NUMBER, " ".join(it.split())) for it in (shown, printed))))
    if VARYING.search(shown):
        return all(a and b and re.sub(".iB", "", a) == re.sub(".iB", "", b) or a == b for a, b in pairs[::2])
    # The last digits of a matrix product depend on the processor.
    return all(a == b for a, b in pairs[::2]) and all(
        a == b or ("." in a and isclose(float(a), float(b), rel_tol=1e-3)) for a, b in pairs[1::2]
    )


def build(source: str, program: Path) -> None:
    program.with_suffix(".rs").write_text(source)
    output("cargo", "build", "--quiet", "--lib")
    library = ["--extern", "devicemesh=target/debug/libdevicemesh.rlib", "-L", "target/debug/deps"]
    output("rustc", "--edition=2024", *library, "-o", str(program), f"{program}.rs")


# A page's setting gives what its reader is taken to have, and the way to run a command there.
Run = Callable[[Command], str]


@contextmanager
def here(folder: Path) -> Iterator[Run]:
    yield lambda command: command.run(folder)


@contextmanager
def with_a_program(folder: Path) -> Iterator[Run]:
    (folder / "train").symlink_to(Path(EXAMPLES, "hsdp").resolve())
    yield lambda command: command.run(folder)


@contextmanager
def on_stand_ins(folder: Path) -> Iterator[Run]:
    yield lambda command: output("scripts/stand-in-checks", "env", "STAND_IN_GPUS=8", *command.shell(folder))


@contextmanager
def beside_a_stalled_job(folder: Path) -> Iterator[Run]:
    recipe, place = code_blocks(Path("docs/hsdp.md"), "rust")[0], "error = loss.value()?;"
    stall = 'if mesh.rank() == 3 { println!("stalled"); loop { std::thread::park() } }'
    build(recipe.replace(place, place + stall), folder / "train")
    with subprocess.Popen([folder / "train"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        try:
            assert job.stdout is not None and job.stdout.readline()
            # The others run on until they need it.
            time.sleep(2)
            yield lambda command: output(*command.shell(folder)).replace(os.uname().nodename, "a")
        finally:
            job.terminate()


@contextmanager
def on_two_hosts(folder: Path) -> Iterator[Run]:
    build(code_blocks(Path("docs/cluster.md"), "rust")[0], folder / "train")
    with ExitStack() as stack:
        hosts = stack.enter_context(make_hosts(2))
        first = [*stack.enter_context(hosts.slurm()), *stack.enter_context(hosts.open_mpi())]

        def run(command: Command) -> str:
            if command.line.startswith(("mpirun", "srun")):
                printed = output(*hosts.on(0), *first, *command.shell(folder))
            else:
                printed = hosts.run(*(it.replace("rank 0", "rank NODE") for it in command.shell(folder)))
            # This fails unless the job ended, and makes the next one start anew.
            output("rm", "-r", *(f"{folder}/run/step-{step:08}" for step in (50, 100)))
            return printed

        yield run


@contextmanager
def with_a_checkpoint_of_pytorch(folder: Path) -> Iterator[Run]:
    output("tar", "-xzf", "tests/reference/dcp/llama.tar.gz", "-C", str(folder))
    for name, recorded in ("model/tokenizer.json", "tied/tokenizer.json"), ("text.txt", "text.txt"):
        (folder / name).symlink_to(Path("tests/reference/llama", recorded).resolve())
    yield lambda command: command.run(folder)


@contextmanager
def with_its_config(folder: Path) -> Iterator[Run]:
    (folder / "pretrain.toml").write_text(code_blocks(Path("docs/pretrain.md"), "toml")[0])
    yield lambda command: command.run(folder)


SETTINGS = {
    "pretrain": with_its_config,
    "import": with_a_checkpoint_of_pytorch,
    "launching": with_a_program,
    "gpu": on_stand_ins,
    "stalls": beside_a_stalled_job,
    "cluster": on_two_hosts,
}


def manual(_sample: bool) -> None:
    """`MANUAL_PAGES` is a pattern for the pages to run."""
    programs = [Path(BINARY).parent.resolve(), python_with("torch", "numpy").resolve()]
    os.environ["PATH"] = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
    pages = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
    for page in (page for page in pages if re.search(os.environ.get("MANUAL_PAGES", ""), page.name)):
        # Cargo finds the crate from there, and what the commands write is removed.
        with TemporaryDirectory(dir="target") as name:
            folder = Path(name).resolve()
            for part in "LICENSE", "docs", "scripts", "target":
                (folder / part).symlink_to(Path(part).resolve())
            with SETTINGS.get(page.stem, here)(folder) as run:
                for command in commands(page):
                    printed = run(command)
                    lines = iter(printed.splitlines())
                    missing = [it for it in command.shown if not any(same(it, line) for line in lines)]
                    found = f"\ndoes not print {missing[0]!r}, but:\n{printed}" if missing else ""
                    require(not missing, f"{page}: {command.line}{found}")
