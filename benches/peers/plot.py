"""plot.py FILE draws what `compare` sends as JSON: for each row its name, its target and three ratios."""

import json
import sys

from matplotlib import pyplot

names, targets, ours, plain, floors = zip(*json.load(sys.stdin), strict=True)
pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "devicemesh", "font.size": 9})
figure, axes = pyplot.subplots(figsize=(8, 1.3 + 0.28 * len(names)), layout="constrained")
axes.barh(names, [ratio - 1 for ratio in ours], left=1, height=0.6, color="#9ec5e8", label="devicemesh")
for label, ratios, marker in ("plain memory", plain, "o"), ("floor", floors, "x"), ("target", targets, "|"):
    axes.plot([ratio or None for ratio in ratios], names, marker, color="#222", fillstyle="none", label=label)
axes.axvline(1, color="#888", linewidth=0.8)
axes.set(xscale="log", xlabel="times as good as the best peer")
axes.xaxis.set_major_formatter("{x:g}x")
axes.invert_yaxis()
figure.legend(loc="outside upper center", ncols=4, frameon=False)
figure.savefig(
    sys.argv[1], metadata={"Date": None, "Creator": None} if sys.argv[1].endswith(".svg") else None
)
