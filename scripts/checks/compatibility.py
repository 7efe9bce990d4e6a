"""What was released keeps working: its API, its features, its examples and its checkpoints.

The release's examples are built as a user's programs, in scratch packages that depend on one library or
the other. All share `target`, and so their dependencies.
"""

import json
import math
import shutil
import subprocess
import tomllib
import zlib
from array import array
from enum import Enum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from . import output, require

RELEASE = "c242327"
SEMVER_CHECKS = "0.51.0"
SCRATCH = Path("target/compatibility")
SOURCE = SCRATCH / "source"
STORY = Path("examples/language/story.txt")
CONTEXT = 12

CANDLE_EXAMPLES = {"convnet": "convnet.rs", "finetune": "finetune/main.rs"}
# What the release's examples use besides the library.
DEPENDENCIES = """
clap = { version = "4", features = ["derive"] }
ndarray = "0.17"
parse-size = { version = "1", features = ["std"] }
rand = { version = "0.10", default-features = false, features = ["alloc"] }
safetensors = "0.8"
serde = { version = "1", features = ["derive"] }
serde_json = "1"
tracing = { version = "0.1", default-features = false, features = ["std"] }
tracing-subscriber = { version = "0.3", default-features = false, features = ["fmt", "registry", "std"] }
"""
FINETUNE_DEPENDENCIES = """
hf-hub = { version = "1", features = ["blocking"] }
tokenizers = { version = "0.23", default-features = false, features = ["fancy-regex"] }
"""
# The release sums its products in another order, so steps from the same state differ by roundings of `f32`.
ROUNDING = 1e-5

# What a run printed, and the files of its last checkpoint.
Run = tuple[str, dict[str, bytes]]


class Library(Enum):
    RELEASED = SOURCE
    CURRENT = Path(".")

    def program(self, example: str) -> str:
        """The name of a released example that is built against this library."""
        return f"{example}-on-{self.name.lower()}"

    def features(self) -> set[str]:
        manifest = tomllib.loads((self.value / "Cargo.toml").read_text())
        return {name for name in manifest["features"] if not name.startswith("_")}


def unpack_release() -> None:
    found = subprocess.run(["git", "cat-file", "-e", f"{RELEASE}^{{commit}}"], check=False).returncode == 0
    require(found, f"git has the release, {RELEASE}{'' if found else '; try `git fetch --unshallow`'}")
    SOURCE.mkdir(parents=True, exist_ok=True)
    output("git", "archive", f"--output={SCRATCH}/source.tar", RELEASE)
    output("tar", "--extract", f"--file={SCRATCH}/source.tar", f"--directory={SOURCE}")


def package(library: Library, candle: bool) -> list[str]:
    """Makes a package of the examples that need candle, or of the rest, and returns Cargo's flags for it."""
    sources = {path.stem: path.name for path in sorted(SOURCE.glob("examples/*.rs"))} | CANDLE_EXAMPLES
    programs = "".join(
        f'[[bin]]\nname = "{library.program(name)}"\npath = "../source/examples/{path}"\n'
        for name, path in sources.items()
        if (name in CANDLE_EXAMPLES) == candle
    )
    folder = SCRATCH / library.program("candle" if candle else "plain")
    folder.mkdir(exist_ok=True)
    place = json.dumps(str(library.value.resolve()))
    (folder / "Cargo.toml").write_text(f"""
[workspace]
[package]
name = "{folder.name}"
edition = "2024"
{programs}
[profile.dev]
debug = false
[dependencies]
devicemesh = {{ path = {place}, features = {["candle"] if candle else []} }}
{DEPENDENCIES}{FINETUNE_DEPENDENCIES if candle else ""}""")
    # As a user who upgrades has it.
    shutil.copy(SOURCE / "Cargo.lock", folder)
    return ["--quiet", f"--manifest-path={folder}/Cargo.toml", "--target-dir=target"]


def semver_checks() -> str:
    if program := shutil.which("cargo-semver-checks"):
        return program
    # Optimising it takes far longer than it saves.
    quick = ["--debug", "--config=profile.dev.debug=false", '--config=profile.dev.package."*".opt-level=0']
    root = f"--root={SCRATCH}/tools"
    output("cargo", "install", "--quiet", "--locked", *quick, root, f"cargo-semver-checks@{SEMVER_CHECKS}")
    return f"{SCRATCH}/tools/bin/cargo-semver-checks"


def api(library: Library) -> Path:
    """With `cuda` and `candle`, the features that have public items. The tool would build these twice."""
    # JSON is unstable. Cargo must not see the variable, or it builds many dependencies anew.
    rustdoc = SCRATCH / "rustdoc"
    rustdoc.write_text('#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n')
    rustdoc.chmod(0o755)
    command = ["cargo", "rustdoc", *package(library, candle=True), "--package=devicemesh", "--lib", "--"]
    flags = "-Zunstable-options --output-format=json --document-private-items --document-hidden-items"
    output(*command, *flags.split(), "--cap-lints=allow", RUSTDOC=str(rustdoc.resolve()))
    return Path("target/doc/devicemesh.json").rename(SCRATCH / f"{library.name.lower()}.json")


def same_api() -> None:
    lost = sorted(Library.RELEASED.features() - Library.CURRENT.features())
    require(not lost, f"its features are all there{f', but for {lost}' if lost else ''}")
    sides = [f"--baseline-rustdoc={api(Library.RELEASED)}", f"--current-rustdoc={api(Library.CURRENT)}"]
    # By its version alone, a crate before 1.0 might be allowed to break anything.
    ended = subprocess.run([semver_checks(), "semver-checks", "--release-type=minor", *sides], check=False)
    require(ended.returncode == 0, "cargo-semver-checks finds nothing that a minor release may not do")


def same_examples() -> None:
    output("cargo", "check", *package(Library.CURRENT, candle=True))
    for library in Library:
        output("cargo", "build", *package(library, candle=False))
    print("  ok: its examples compile unchanged against today's library", flush=True)


def train(program: str, series: Path, steps: int, *flags: str) -> str:
    usual = f"--device cpu --mesh 2x2 --batch 16 --steps {steps}".split()
    return output(f"target/debug/{program}", *usual, f"--checkpoint={series}", *flags)


def figures(printed: str) -> list[float]:
    """The number, loss and gradient norm of each step."""
    return [
        float(word)
        for line in printed.splitlines()
        if line.startswith("step ")
        for word in line.split()[1::2]
    ]


def tensors(series: Path) -> dict[str, bytes]:
    """The files of weights and of optimizer state in the latest checkpoint."""
    files = max(series.iterdir()).iterdir()
    return {path.name: path.read_bytes() for path in files if path.suffix in (".safetensors", ".state")}


def distance(found: Run, expected: Run) -> float:
    """The largest relative difference of a step's figure, or of a file's values in the Euclidean norm."""
    assert found[1].keys() == expected[1].keys() != set() and figures(expected[0])
    errors = [abs(a / b - 1) for a, b in zip(figures(found[0]), figures(expected[0]), strict=True)]
    for name, data in expected[1].items():
        start = 8 + int.from_bytes(data[:8], "little")
        assert found[1][name][:start] == data[:start], f"{name} has another header"
        ours, theirs = array("f", found[1][name][start:]), array("f", data[start:])
        errors.append(math.dist(ours, theirs) / math.hypot(*theirs))
    assert not any(map(math.isnan, errors))
    return max(errors)


def replace_sampler(series: Path, sampler: dict[str, int]) -> None:
    path = max(series.iterdir()) / "manifest.json"
    manifest: dict[str, Any] = json.loads(path.read_text())
    manifest["checkpoint"]["sampler"] = sampler
    manifest["crc32"] = zlib.crc32(json.dumps(manifest["checkpoint"]).encode())
    path.write_text(json.dumps(manifest))


def same_checkpoints(example: str, folder: Path) -> None:
    released, current = Library.RELEASED.program(example), f"examples/{example}"

    def go_on(program: str, start: Path, *flags: str) -> Run:
        series = Path(shutil.copytree(start, f"{start}-{Path(program).name}"))
        return train(program, series, 21, *flags), tensors(series)

    own, text = folder / "own", f"--text={SOURCE}/LICENSE"
    train(released, own, 3, text)
    expected = go_on(released, own, text)
    for name, program in ("today's", current), ("the released", Library.CURRENT.program(example)):
        off = distance(go_on(program, own, text), expected)
        require(
            off < ROUNDING, f"on a text file, {name} {example} on today's library goes on within {off:.1e}"
        )

    default = folder / "default"
    train(released, default, 3)
    found = go_on(current, default)
    require(
        "the data starts anew" in found[0], f"on the default text, {example} says that the data starts anew"
    )
    replace_sampler(default, {"samples": STORY.stat().st_size - CONTEXT, "seed": 0, "epoch": 0, "dealt": 0})
    off = distance(found, go_on(released, default, f"--text={STORY}"))
    require(
        off < ROUNDING,
        f"and goes on within {off:.1e} of the release with those weights, that optimizer and the new text",
    )


def compatibility(_sample: bool) -> None:
    unpack_release()
    same_api()
    same_examples()
    output("cargo", "build", "--quiet", "--example=hsdp", "--example=ddp")
    for example in "hsdp", "ddp":
        with TemporaryDirectory() as folder:
            same_checkpoints(example, Path(folder))
