"""Python's own `safetensors`, as the other side. It runs in an environment that has it.

peer.py write FILE        saves tensors of awkward shapes, in f32 and f16
peer.py same FILE FOLDER  shows that an export has a file's values, and prints their number
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import deserialize
from safetensors.numpy import save_file


def tensors(file: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    for name, tensor in deserialize(file.read_bytes()):  # type: ignore[no-untyped-call, unused-ignore]
        values = np.frombuffer(tensor["data"], {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[tensor["dtype"]])
        if tensor["dtype"] == "BF16":
            values = (values.astype("<u4") << 16).view("<f4")
        yield name, values.astype(np.float32).reshape(tensor["shape"])


def main() -> None:
    file = Path(sys.argv[2])
    if sys.argv[1] == "write":
        draw = np.random.default_rng(0).standard_normal
        shapes = {"scalar": (), "empty": (0, 3), "odd": (5, 7), "naïve": (1,), "large": (700, 601)}
        types = [np.float32, np.float16]
        save_file({f"{n}.{t.__name__}": np.array(draw(s), t) for n, s in shapes.items() for t in types}, file)
        return
    folder, expected = Path(sys.argv[3]), dict(tensors(file))
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    found = {name: values for part in set(index.values()) for name, values in tensors(folder / part)}
    assert found.keys() == expected.keys() == index.keys()
    assert all(np.array_equal(found[name], values) for name, values in expected.items())
    print(sum(values.size for values in found.values()))


if __name__ == "__main__":
    main()
