"""The runs' figures by category, as a table and as a plot."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

PLAIN, OURS = "plain", "treespec"
COLOURS = "#1b7f5c", "#a9b1b8", "#5b6770", "#c9a227"


@dataclass(frozen=True)
class Run:
    """One side's answer to one turn of a prompt."""

    side: str
    prompt: str
    category: str
    turn: int
    equal: bool  # whether the answer equals plain decoding's
    tokens: int
    passes: int  # in a batch, summed over the requests that each pass served
    seconds: float
    decode_tokens: int  # the tokens after the first pass, which includes the prefill
    decode_seconds: float
    stats: dict[str, Any]  # treespec's `Stats`, or {} for another side


def total(runs: list[Run], side: str, field: str) -> float:
    return float(sum(getattr(run, field) for run in runs if run.side == side))


def speedup(runs: list[Run], side: str, prefill: bool = True) -> float:
    """Returns the side's speed-up over plain decoding.

    It compares tokens a second and not times, since a text that differs may have another length.
    """
    tokens, time = ("tokens", "seconds") if prefill else ("decode_tokens", "decode_seconds")
    ours, plain = (total(runs, each, tokens) / total(runs, each, time) for each in (side, PLAIN))
    return ours / plain


def tokens_per_pass(runs: list[Run], side: str) -> float:
    return total(runs, side, "tokens") / total(runs, side, "passes")


def groups(runs: list[Run]) -> list[tuple[str, list[Run]]]:
    """Groups the runs by category, if there are several, and adds a last group named "all"."""
    found: dict[str, list[Run]] = {}
    for run in runs:
        found.setdefault(run.category, []).append(run)
    return [*(found.items() if len(found) > 1 else ()), ("all", runs)]


def compared_sides(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(run.side for run in runs if run.side != PLAIN))


def table(runs: list[Run]) -> str:
    sides, width = (
        compared_sides(runs),
        max(len(name) for name, _ in [*groups(runs), ("category", [])]),
    )
    lines = [
        f"{'':{width}}{PLAIN:>10}" + "".join(f"   {side:^30}" for side in sides).rstrip(),
        f"{'category':{width}}  tokens/s" + "   speed-up  tokens/pass    equal" * len(sides),
    ]
    for name, group in groups(runs):
        rate = total(group, PLAIN, "tokens") / total(group, PLAIN, "seconds")
        line = f"{name:{width}}{rate:10.1f}"
        for side in sides:
            equal = f"{total(group, side, 'equal'):.0f}/{total(group, PLAIN, 'equal'):.0f}"
            line += f"{speedup(group, side):10.2f}x{tokens_per_pass(group, side):13.2f}{equal:>9}"
        lines.append(line)
    lines += ["", "Times include the prefill."]
    if all(total(runs, side, "decode_tokens") for side in (PLAIN, *sides)):
        decoding = (f"{side} {speedup(runs, side, prefill=False):.2f}x" for side in sides)
        lines[-1] += f" From the first token on: {', '.join(decoding)}."
    reasons = {run.stats["reason"] for run in runs if run.stats.get("reason")}
    return "\n".join(lines + [f"Not every step had a tree: {each}." for each in sorted(reasons)])


def acceptance(depth: int, accepted: list[int]) -> list[dict[str, int]]:
    """For each depth, the steps that reached it, and those that accepted its token."""
    reached = [sum(each >= least for each in accepted) for least in range(depth + 1)]
    return [{"reached": before, "accepted": after} for before, after in pairwise(reached)]


def acceptance_table(depths: list[dict[str, int]]) -> str:
    met = [each for each in depths if each["reached"]]
    rows = {
        "depth": range(1, 1 + len(met)),
        "accepted": [f"{each['accepted'] / each['reached']:.0%}" for each in met],
        "of steps": [each["reached"] for each in met],
    }
    lines = [f"{name:8}" + "".join(f"{cell:>7}" for cell in row) for name, row in rows.items()]
    return "\n".join(["Acceptance by depth of the drafter's own best guess:", *lines])


def draw(figure: Any, runs: list[Run]) -> Any:
    sides, named, axes = compared_sides(runs), groups(runs), figure.subplots()
    figure.set_figheight(min(40, 1 + 0.17 * len(named) * len(sides)))
    rows, height = np.arange(len(named)), 0.8 / len(sides)
    for at, (side, colour) in enumerate(zip(sides, COLOURS, strict=False)):
        ratios = [speedup(group, side) for _, group in named]
        bars = axes.barh(rows - 0.4 + (at + 0.5) * height, ratios, height, label=side, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=8, padding=2)
    axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_yticks(rows, [name for name, _ in named], parse_math=False)
    axes.set(xlabel="speed-up over plain generate", ylim=(len(named) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(sides))
    return figure
