"""The crate as users get it."""

import json
import os
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from . import code_blocks, output, require


def as_a_user(_sample: bool) -> None:
    """The git source is the last commit."""
    root = Path.cwd()
    recipe = code_blocks(Path("docs/hsdp.md"), "rust")[0]
    output("cargo", "package", "--quiet", "--locked", "--allow-dirty", "--no-verify")
    (package,) = json.loads(output("cargo", "metadata", "--no-deps", "--format-version=1"))["packages"]
    version = package["version"]
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(f"target/package/devicemesh-{version}.crate") as archive:
            archive.extractall(folder, filter="data")
        unpacked = f"{folder}/devicemesh-{version}"
        os.chdir(folder)
        for name, source in ("archive", ["--path", unpacked]), ("git", ["--git", root.as_uri()]):

            def cargo(*words: str) -> str:
                return output("cargo", "--quiet", *words, CARGO_TARGET_DIR=f"{folder}/target")

            cargo("install", "--debug", "--locked", "--root", f"{name}-root", *source)
            cargo("new", name)
            manifest = f"--manifest-path={name}/Cargo.toml"
            cargo("add", manifest, "devicemesh", *source)
            Path(name, "src/main.rs").write_text(recipe)
            cargo("build", manifest)
            printed = output(
                f"{name}-root/bin/devicemesh", "run", "--nproc-per-node=8", f"target/debug/{name}"
            )
            require(float(printed.split()[-1]) < 0.01, f"from the {name}, on 8 ranks, {printed.strip()}")
        os.chdir(root)


def lean_library(_sample: bool) -> None:
    def crates(*flags: str) -> set[str]:
        tree = output("cargo", "tree", "--edges=normal", "--prefix=none", *flags)
        return {line.split()[0] for line in tree.splitlines()}

    extras, bare = (
        {"clap", "clap_complete", "parse-size", "cudarc"},
        crates("--no-default-features"),
    )
    require(
        extras <= crates() and not extras & bare, f"with no features, it has {len(bare)} crates and no CLI"
    )
    for_training = {"minijinja", "parquet", "tokenizers", "ureq"}
    lean = not for_training & crates() and "ureq" not in crates("--features=candle")
    require(
        lean and for_training <= crates("--features=train"),
        "only `train` brings a tokenizer and an HTTP client",
    )


SAMPLED: list[Callable[[bool], None]] = [lean_library]
REST = [as_a_user]
