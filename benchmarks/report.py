"""Rewrites the tables and the chart of docs/performance.md from the JSON files in benchmarks/results."""

import json
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs/performance.md"

type Row = dict[str, Any]


def number(value: float | None) -> str:
    return "" if value is None else f"{float(f'{value:.3g}'):,g}"


def table(header: str, rows: Iterable[Sequence[Any]]) -> str:
    cells = ([cell if isinstance(cell, str) else number(cell) for cell in row] for row in rows)
    lines = [header, " | ".join(["---"] * (header.count("|") + 1)), *map(" | ".join, cells)]
    return "\n".join(f"| {line} |" for line in lines)


def peers(row: Row) -> dict[str, float]:
    return {**({"XLA": row["others"]["xla"]} if "xla" in row["others"] else {}), **row["quoted"]}


def cost_ratio(row: Row, rows: Sequence[Row]) -> float | None:
    """A ragged row's time for each operation, over its neighbour's."""
    neighbour = next((other for other in rows if other["name"] == row["neighbour"]), None)
    if neighbour is None:
        return None
    mine, theirs = (r["ms"] / (sum(r["work"].values()) or r["bytes"]) for r in (row, neighbour))
    return mine / theirs


def summary(rows: Sequence[Row]) -> str:
    """The sweep's two figures: the speed over XLA of large products, and the rows on which the default loses."""
    products = [
        r for r in rows if re.match("(corr|beam|xnor|sign|trunc|table)-(?!.*(conv|grad|layer|step))", r["name"])
    ]
    gains = [xla / r["ms"] for r in products if (xla := r["others"].get("xla", 0)) > 0.2]
    losses = [
        f"`{r['name']}` ({number(r['ms'])} against {number(ms)} for `{name}`)"
        for r in rows
        for name, ms in r["others"].items()
        if name in ("xla", "mma", "cuda_simt") and r["ms"] > max(1.1 * ms, ms + 0.005)
        if not (name == "xla" and r["shape"].endswith("in bfloat16"))  # That XLA emulates no multiplier.
    ]
    return (
        f"- Over the {len(gains)} correlations, int8 beam powers and matrix products where XLA takes over 0.2 ms, "
        f"the default's\n  geometric mean is {statistics.geometric_mean(gains):.1f} times XLA's speed. "
        f"The least is {min(gains):.2f} times.\n"
        f"- Rows on which the default is more than 10% and 5 microseconds slower than XLA or another CUDA kernel:\n  "
        f"{', '.join(losses) or 'none'}."
    )


def sections(gpu: dict[str, Any], cpu: dict[str, Any], recording: dict[str, Any]) -> dict[str, str]:
    main = [row for row in gpu["rows"] if row["headline"]]
    return {
        "machine": "Measured on {date} on an {device}, with JAX {jax} and NVRTC {nvrtc}.".format(**gpu),
        "main": table(
            "Row | Shape | jaxdsp | XLA | Quoted peers | Target | Share of floor | Times real time",
            (
                [
                    *(r["name"], r["shape"], f"**{number(r['ms'])}**", r["others"].get("xla")),
                    ", ".join(f"{name} {number(ms)}" for name, ms in r["quoted"].items()),
                    *(r["required"], f"{r['share_of_floor']:.0%}", r.get("times_real_time")),
                ]
                for r in main
            ),
        ),
        "implementations": table(
            "Row | Default | Eager | `mma.sync` only | `cuda_simt` | `pallas` | First call, s | Scratch, MiB",
            (
                [
                    *(r["name"], r["ms"], *map(r["others"].get, ("eager", "mma", "cuda_simt", "pallas"))),
                    *(r["first_call_s"], round(r["scratch_bytes"] / 2**20)),
                ]
                for r in main
            ),
        ),
        "summary": summary(gpu["rows"]),
        "sweep": table(
            "Row | Shape | jaxdsp | XLA | `mma.sync` only | Eager | First call, s | Share of floor | Ragged cost",
            (
                [
                    *(r["name"], r["shape"], r["ms"], *map(r["others"].get, ("xla", "mma", "eager"))),
                    *(r["first_call_s"], f"{r['share_of_floor']:.0%}", cost_ratio(r, gpu["rows"])),
                ]
                for r in gpu["rows"]
                if not r["headline"]
            ),
        ),
        "recording": table(
            "Recording, GB | GB/s | Of `jax.device_put` | Of a pinned copy | Host peak, GB | Device peak, GB",
            (
                [
                    *(r["bytes"] / 1e9, r["gb_per_s"]),
                    *(f"{r['gb_per_s'] / recording[f'{way}_gb_per_s']:.0%}" for way in ("device_put", "pinned")),
                    *(r["peak_host_bytes"] / 1e9, r["peak_device_bytes"] / 1e9),
                ]
                for r in sorted(recording["runs"], key=lambda r: r["bytes"])
            ),
        ),
        "cpu": table(
            "Row | Share of the work | jaxdsp | Eager | NumPy",
            ([r["name"], f"1/{r['shrink']}", r["ms"], *map(r["others"].get, ("eager", "numpy"))] for r in cpu["rows"]),
        ),
    }


def draw(gpu: dict[str, Any]) -> None:
    rows = [row for row in gpu["rows"] if row["required"] and peers(row)]
    figure, axis = plt.subplots(figsize=(8, 0.27 * len(rows) + 1), layout="constrained")
    fastest = [min(peers(row).items(), key=lambda peer: peer[1]) for row in rows]
    gains = [ms / row["ms"] for row, (_, ms) in zip(rows, fastest, strict=True)]
    bars = axis.barh([row["name"] for row in rows], gains, color="#3b6ea8")
    axis.bar_label(bars, [f"{gain:.1f}  ({name})" for gain, (name, _) in zip(gains, fastest, strict=True)], padding=3)
    axis.set(
        xlabel=f"Speed over the fastest peer, on an {gpu['device']}",
        xscale="log",
        xlim=(min(1, 0.8 * min(gains)), 3 * max(gains)),
    )
    axis.xaxis.set_major_formatter("{x:g}")
    axis.set_ylim(len(rows) - 0.4, -0.6)
    axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


def main() -> None:
    gpu, cpu, recording = (json.loads((RESULTS / f"{name}.json").read_text()) for name in ("gpu", "cpu", "recording"))
    text = PAGE.read_text()
    for name, body in sections(gpu, cpu, recording).items():
        text = re.sub(f"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", body + "\n", text, count=1)
    PAGE.write_text(text)
    draw(gpu)


if __name__ == "__main__":
    main()
