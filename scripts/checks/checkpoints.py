"""Long checks of checkpoints and of bf16."""

import hashlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from . import BINARY, MODEL, bench_step, example, losses, output, python_with, ranks_of, require, weights_file


def train(folder: str | Path, flags: str, name: str = "hsdp") -> list[str]:
    return [*example(name, flags), "--checkpoint", str(folder)]


def contents_of_any_run(checkpoint: Path) -> dict[str, bytes]:
    """Its files, without the run's identity, in which any two runs differ."""
    files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    manifest = json.loads(files["manifest.json"])["checkpoint"]
    del manifest["run"]["id"]
    return files | {"manifest.json": json.dumps(manifest).encode()}


def digest(series: Path, step: int) -> str:
    """Of the checkpoint of a step, whichever run has made it."""
    files = contents_of_any_run(max(path for path in series.glob(f"step-{step:08}*") if not path.suffix))
    return hashlib.sha256(b"".join(name.encode() + files[name] for name in sorted(files))).hexdigest()


def complete_steps(series: Path) -> list[int]:
    """Checks every checkpoint by `docs/checkpoint-format.md` alone."""
    steps = []
    for folder in (path for path in series.glob("step-*") if not path.suffix):
        text = (folder / "manifest.json").read_text()
        manifest = json.loads(text)["checkpoint"]
        assert zlib.crc32(text[text.index("{", 1) : text.rindex("}")].encode()) == json.loads(text)["crc32"]
        assert zlib.crc32((folder / "model.safetensors.index.json").read_bytes()) == manifest["index_crc32"]
        for files in manifest["weights"], *manifest["optimizers"][0]["slots"].values():
            for name, checksums in files.items():
                data = (folder / name).read_bytes()
                start = 8 + int.from_bytes(data[:8], "little")
                assert zlib.crc32(data[8:start]) == checksums["header"]
                for tensor, crc in checksums["tensors"].items():
                    first, end = json.loads(data[8:start])[tensor]["data_offsets"]
                    assert zlib.crc32(data[start + first : start + end]) == crc
        steps.append(manifest["step"])
    return sorted(steps)


def resuming(sample: bool) -> None:
    quarter = 10 if sample else 100
    with TemporaryDirectory() as straight, TemporaryDirectory() as same, TemporaryDirectory() as moved:
        expected = losses(*train(straight, f"--steps {4 * quarter}"))[-1]
        for at, (name, mesh) in enumerate(
            [("hsdp", "2x4"), ("hsdp", "1x3"), ("hsdp", "4x2"), ("ddp", "2x4")], 1
        ):
            output(*train(same, f"--steps {at * quarter}"))
            found = losses(*train(moved, f"--steps {at * quarter} --mesh {mesh}", name))[-1]
        files = [contents_of_any_run(max(Path(run).iterdir())) for run in (straight, same)]
        require(
            files[0] == files[1], "a run that stopped three times ends with the same bytes, but for its id"
        )
        require(
            abs(found - expected) < 1e-3, f"over four meshes it ends at {found}, and on one at {expected}"
        )


def bf16(sample: bool) -> None:
    exact, rounded = (
        losses(*example("hsdp", f"--steps {40 if sample else 400} {flag}")) for flag in ("", "--bf16")
    )
    worst = max(abs(a / b - 1) for a, b in zip(rounded, exact, strict=True))
    require(0 < worst < 0.02, f"bf16 ends at {rounded[-1]} and f32 at {exact[-1]}, at most {worst:.2%} apart")


def killed_saves(sample: bool) -> None:
    """All saves but a run's last are made in the background."""
    chance, trials, interrupted, saved = random.Random(2), 0, 0, 0
    flags = "--mesh 2x2 --batch 8 --save-every 1"
    with TemporaryDirectory() as folder, TemporaryDirectory() as undisturbed:
        series = Path(folder)
        # A kill counts only if it is seen to have cut a save short.
        while interrupted < (5 if sample else 100):
            command = train(series, f"{flags} --steps 1000000")
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
                try:
                    assert job.stdout is not None
                    first = next(line for line in job.stdout if line.startswith("saved"))
                    ranks = list(ranks_of(job.pid).values())
                    time.sleep(chance.uniform(0, 0.05))
                    # The first rank, which would tidy up; or all at once, as when a host is lost.
                    for pid in ranks if trials % 2 else [ranks_of(job.pid)[0]]:
                        os.kill(pid, signal.SIGKILL)
                    said = first + job.stdout.read()
                finally:
                    job.kill()
            reported = [int(step) for step in re.findall(r"step-(\d+)", said)]
            assert reported[0] == saved + 1, f"step {saved} was not resumed: {said}"
            steps = complete_steps(series)
            assert steps[-1] >= reported[-1] and len(steps) >= min(3, steps[-1]), f"{steps} after {said}"
            saved, trials = steps[-1], trials + 1
            interrupted += any(path.suffix for path in series.iterdir())
        # Each run has resumed the one before, so a wrong bit in any of them would show here.
        output(*train(undisturbed, f"--mesh 2x2 --batch 8 --steps {saved}"))
        assert digest(series, saved) == digest(Path(undisturbed), saved)
        output(*train(series, f"--mesh 2 --batch 8 --steps {saved + 1}"))
        left = [path.name for path in series.iterdir()]
        finding = (
            f"{trials} kills, {interrupted} inside a save, lost nothing, changed no bit, and left {left}"
        )
        require(len(left) == 3, finding)


def full_disk(_sample: bool) -> None:
    """A disk of its own, with room for two checkpoints and not for three, until it is made larger."""
    script = """mount -t tmpfs -o size=6m none "$0/small"
        "$@" --steps 9 --save-every 1 2>&1; echo "status $?"; ls "$0/small"
        mount -o remount,size=20m "$0/small"; "$@" --steps 9 --save-every 1 | grep ^resumed
        cp -r "$0/small" "$0/resumed" """
    with TemporaryDirectory() as folder:
        small, resumed, undisturbed = (Path(folder, name) for name in ("small", "resumed", "undisturbed"))
        small.mkdir()
        said = output("unshare", "--map-root-user", "--mount", "sh", "-c", script, folder, *train(small, ""))
        *_, error, status, first, second, resumption = said.splitlines()
        intact = [first, second] == ["step-00000001", "step-00000002"] and resumption.endswith(f'{second}"')
        named = "No space left on device" in error and status == "status 1"
        require(named and intact, f"both checkpoints outlive: {error}")
        output(*train(undisturbed, "--steps 9"))
        require(
            digest(resumed, 9) == digest(undisturbed, 9), "the run ends with the bits of an undisturbed one"
        )


def order_of_syncs(_sample: bool) -> None:
    with TemporaryDirectory() as folder:
        log, series = Path(folder, "log"), Path(folder, "run").resolve()
        calls = "trace=fsync,rename,renameat,renameat2,unlink,unlinkat"
        command = train(series, "--mesh 2x2 --steps 5 --save-every 1")
        output("strace", "-f", "-y", "-z", "-o", str(log), "-e", calls, *command)
        lines = log.read_text().splitlines()
        files = [path.name for path in (series / "step-00000004").iterdir()]

    def at(pattern: str, start: int = 0) -> int:
        return next(index for index in range(start, len(lines)) if re.search(pattern, lines[index]))

    synced = max(at(rf"fsync.*step-00000004\.being-written/{re.escape(name)}>") for name in files)
    order = [
        synced,
        at(r"fsync.*step-00000004\.being-written>", synced),
        renamed := at(r"rename.*step-00000004\.being-written"),
        at(rf"fsync.*{re.escape(str(series))}>", renamed),
        at(r'(rename|unlink).*step-00000001[/"].*(\.being-removed"|safetensors)'),
    ]
    require(
        order == sorted(set(order)), f"{len(files)} files, their folder, the rename, its parent, then removal"
    )


def damage(_sample: bool) -> None:
    def change(edit: Callable[[bytes], bytes]) -> Callable[[Path], object]:
        return lambda path: path.write_bytes(edit(path.read_bytes()))

    weights, index = "model-00002-of-00004.safetensors", "model.safetensors.index.json"
    harms: list[tuple[str, Callable[[Path], object], str]] = [
        (weights, change(lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:]), '"blocks.0.weight" is wrong'),
        (weights, change(lambda b: b[:999]), "is truncated"),
        (weights, Path.unlink, "is missing"),
        (weights, change(lambda b: (1 << 60).to_bytes(8, "little") + b[8:]), "claims a header"),
        ("manifest.json", change(lambda b: b.replace(b": 2,", b": 3,", 1)), "format version 3"),
        ("manifest.json", lambda path: os.truncate(path, 1 << 40), "the limit is"),
        (index, change(lambda b: b.replace(b'"model-', b'"../model-')), "outside its folder"),
    ]
    with TemporaryDirectory() as folder:
        sound, series, slowest = Path(folder, "sound"), Path(folder, "harmed"), 0.0
        output(*train(sound, "--steps 1"))
        for name, harm, words in harms:
            shutil.copytree(sound, series, dirs_exist_ok=True)
            harm(series / "step-00000001" / name)
            command, start = ["prlimit", f"--data={256 << 20}", *train(series, "--steps 2")], time.monotonic()
            ended = subprocess.run(command, check=False, capture_output=True, text=True, timeout=30)
            slowest = max(slowest, time.monotonic() - start)
            assert ended.returncode == 1 and ended.stderr.count("\n") == 1, ended
            assert name in ended.stderr and words in ended.stderr, ended
    print(f"  ok: {len(harms)} kinds of damage were named, in 256 MiB a rank and at most {slowest:.2f} s")


def round_trip(file: str, flags: str) -> int:
    with TemporaryDirectory() as out:
        output(*example("pretrained", flags), file, out)
        return int(
            output(
                f"{python_with('safetensors', 'numpy')}/python", "scripts/peers/peer.py", "same", file, out
            )
        )


def python_s_files(_sample: bool) -> None:
    with TemporaryDirectory() as folder:
        file = f"{folder}/python.safetensors"
        output(f"{python_with('safetensors', 'numpy')}/python", "scripts/peers/peer.py", "write", file)
        count = round_trip(file, "--mesh 2x2")
        require(count > 0, f"{count} values that Python wrote come back to it equal")


def real_model(_sample: bool) -> None:
    file = weights_file()
    counts = [round_trip(file, f"--mesh 2x2 {flag}") for flag in ("", "--bf16")]
    require(counts == [134_515_008] * 2, f"{MODEL} goes in on 2x2, and comes out equal in f32 and in bf16")


def shared_optimizer(_sample: bool) -> None:
    plain, shared = (bench_step(f"--mesh 4x2 --steps 2 {flag}") for flag in ("", "--shard-optimizer"))
    saved, state = plain["peak_mib"] - shared["peak_mib"], 8 * plain["parameters"] / 2 / (1 << 20)
    same = plain["last_loss"] == shared["last_loss"]
    require(
        same and saved > 0.95 * state * 3 / 4,
        f"4 replicas save {saved:.0f} MiB each, of state ({state:.0f}) and gradients",
    )


def bench_checkpoint(flags: str) -> dict[str, float]:
    command = [BINARY, "bench", "checkpoint", "--json", "--dir", "target", *flags.split()]
    report: dict[str, float] = json.loads(output(*command))
    return report


def checkpoint_speed(_sample: bool) -> None:
    small, large = bench_checkpoint("--mb 100"), bench_checkpoint("--mb 1000")
    for name in "save_s", "load_s":
        ratio, growth = large[name] / large["copy_s"], large[name] / small[name]
        finding = f"{name} is {large[name]:.2f} for 1 GB: {ratio:.2f} of a copy's, {growth:.1f} of 100 MB's"
        require(ratio <= 1.5 and growth < 15, finding)


def background_speed(_sample: bool) -> None:
    ours = bench_checkpoint("--mb 1000")
    with TemporaryDirectory(dir="target") as folder:
        torchrun = [f"{python_with('torch', 'numpy')}/torchrun", "--standalone", "--nproc-per-node=2"]
        peer = [*torchrun, "benches/peers/pytorch.py", "async-save", "1000", f"{folder}/saved"]
        theirs = json.loads(output(*peer, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo"))["stall_s"]
    stall, copy, slowdown = ours["stall_s"], ours["memory_copy_s"], ours["overlapped_step_s"] / ours["step_s"]
    require(
        stall <= 1.5 * copy and stall < theirs,
        f"1 GB on 1x2 holds training up for {stall:.3f} s; a copy takes {copy:.3f}, async_save {theirs:.3f}. "
        f"For {ours['write_s']:.2f} s, steps of {ours['step_s']:.2f} s take {slowdown:.2f} times as long",
    )


def background_memory(_sample: bool) -> None:
    report = bench_checkpoint("--mb 100 --rounds 100")
    first, last = report["first_mib"], report["last_mib"]
    require(last - first < 1, f"over 100 saves of 100 MB, the ranks go from {first:.1f} to {last:.1f} MiB")


def adapter_checkpoint(_sample: bool) -> None:
    base = Path(weights_file())
    with TemporaryDirectory(dir="target") as folder:
        series, other = Path(folder, "series"), Path(folder, "other.safetensors")
        flags = ["--json", "--lora", "2", "--steps", "1", "--checkpoint", str(series)]
        for mesh in "1x2", "1x3":
            report = json.loads(output(BINARY, "bench", "optimizer", str(base), "--mesh", mesh, *flags))
        adapter, size = (
            4 * report["trainable"],
            sum(it.stat().st_size for it in series.glob("step-00000004/*")),
        )
        require(
            3 < size / adapter <= 3.3,
            f"a checkpoint has {size} bytes, {size / adapter:.2f} times its adapter",
        )

        weights = bytearray(base.read_bytes())
        weights[len(weights) // 4 * 2] ^= 1
        other.write_bytes(weights)
        command = [BINARY, "bench", "optimizer", str(other), *flags]
        said = subprocess.run(command, check=False, capture_output=True, text=True).stderr
        require(
            "1 of those 272 tensors have other values" in said,
            f"a base with one other bit is refused: {said}",
        )


SAMPLED: list[Callable[[bool], None]] = [resuming, bf16, killed_saves, order_of_syncs, damage, python_s_files]
REST: list[Callable[[bool], None]] = [
    full_disk,
    real_model,
    shared_optimizer,
    checkpoint_speed,
    background_speed,
    background_memory,
    adapter_checkpoint,
]
