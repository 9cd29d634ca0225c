"""Draws one real step's tree, mask and accepted path: ``python -m bench.picture docs/step.svg``."""

import sys
from pathlib import Path

import numpy as np

import treespec
import treespec.hf
from bench.models import SMALL_MODEL, encode, load, prompts
from treespec.cli._plots import image_of, new_figure
from treespec.drafters import Merged

ACCEPTED, REJECTED, NODES = "#1b7f5c", "#a9b1b8", 9


class Recording:
    """The default drafter, which notes each step."""

    def start(self, prompt):
        self.request, self.text, self.steps = Merged().start(prompt), list(prompt), []
        return self

    def propose(self, nodes):
        return self.request.propose(nodes)

    def update(self, tree, accepted, logits):
        self.steps.append((self.text[-9:-1], tree, accepted))
        self.text += accepted.tolist()
        self.request.update(tree, accepted, logits)


def heights(parents):
    """Gives each leaf a line of its own, and each parent the line of its first child."""
    found, leaves = np.zeros(len(parents)), iter(range(len(parents)))

    def place(row):
        children = [child for child in range(1, len(parents)) if parents[child] == row]
        found[row] = min(map(place, children)) if children else next(leaves)
        return found[row]

    place(0)
    return found


def draw(figure, word, before, tree, accepted):
    left, right = figure.subplots(1, 2, width_ratios=[2.3, 1])
    path, lines = accepted.rows[: accepted.counts].tolist(), heights(tree.parents)
    colours = [ACCEPTED if row in path else REJECTED for row in range(tree.width)]
    words = [word([token]).strip() or repr(word([token])) for token in tree.tokens]
    for row, (parent, colour) in enumerate(zip(tree.parents, colours, strict=True)):
        ends = [parent, row]
        left.plot(tree.depths[ends], lines[ends], color=colour, zorder=1)
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": colour, "linewidth": 1.5}
        left.text(tree.depths[row], lines[row], words[row], ha="center", va="center", bbox=box)
    left.set(xlim=(-0.5, tree.depths.max() + 0.5), ylim=(lines.max() + 0.5, -0.5))
    left.set_axis_off()
    text, new = " ".join(word([*before, tree.tokens[0]]).split()), word(accepted.tolist()).strip()
    left.set_title(f'After "…{text}", one pass gives "{new}"', fontsize=10, loc="left")

    rows, columns = np.nonzero(treespec.attention_mask(tree))
    right.scatter(columns, rows, s=110, marker="s", c=np.take(colours, rows))
    right.set(xticks=[], ylim=(tree.width - 0.5, -0.5), aspect="equal")
    right.set_yticks(range(tree.width), words)
    right.tick_params(length=0)
    right.spines[:].set_visible(False)
    right.set_title("The rows that each row sees", fontsize=10)


def main(path):
    (model, tokenizer), recording = load(SMALL_MODEL), Recording()
    inputs = encode(tokenizer, [each for each in prompts("report") if each.id == "chat-explain"])
    treespec.hf.generate(model, **inputs, max_new_tokens=160, nodes=NODES, drafter=recording)

    def interest(step):  # a long path that leaves the drafter's first choice
        count = int(step[2].counts)
        return min(count, 4) * (step[2].rows[count - 1] >= count), step[1].width

    figure = new_figure(path, 9, 2.8)
    draw(figure, tokenizer.decode, *max(recording.steps, key=interest))
    path.write_bytes(image_of(figure, path))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
