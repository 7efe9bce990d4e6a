"""Elastic runs: long campaigns of faults, and a deeper search of the protocol's states."""

import re

from . import FEATURES, output, require


def tests(*arguments: str, **variables: str) -> str:
    return output(
        "cargo", "test", "--quiet", f"--features={FEATURES}", *arguments, "--nocapture", **variables
    )


def lost_replicas(_sample: bool) -> None:
    variables = {"DEVICEMESH_TEST_SCALE": "16.7", "DEVICEMESH_TEST_NAMESPACES": "required"}
    report = tests("--test", "integration", "elastic::campaign::", "--", **variables)
    print(*re.findall(r"\d+ faults in .*|the longest times .*", report), sep="\n")
    faults = sum(map(int, re.findall(r"(\d+) faults in", report)))
    require(faults >= 200, f"after {faults} faults, the runs are the undisturbed ones")


def protocol(_sample: bool) -> None:
    report = tests("--release", "--lib", "quorum::protocol::", "--", DEVICEMESH_TEST_LONG="1")
    print(*re.findall(r"\d steps, .*|\w+ shows after .*", report), sep="\n")
    require(
        "ok. 2 passed" in report, "no order of messages and faults breaks the protocol, and planted bugs do"
    )


ALL = [lost_replicas, protocol]
