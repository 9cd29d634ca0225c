"""Answer a prompt with a transformers model, through draft trees."""

import os
import sys
from argparse import ArgumentParser, Namespace
from time import perf_counter
from typing import Any

from treespec.cli import _models
from treespec.cli._files import printable, read_text, text_or_file
from treespec.cli._readers import read_tree

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTED, PLAIN = "\x1b[32m", "\x1b[0m"


def add_arguments(parser: ArgumentParser) -> None:
    source, add = parser.add_mutually_exclusive_group(), parser.add_argument
    source.add_argument("prompt", nargs="?", help="the prompt; standard input if left out or -")
    source.add_argument("--file", help="read the prompt from this file")
    add("--model", default=DEFAULT_MODEL, help=f"{_models.MODEL_HELP} (default: %(default)s)")
    drafts = parser.add_mutually_exclusive_group().add_argument
    drafts("--drafter", help=_models.DRAFTER_HELP)
    drafts("--draft-model", help=_models.DRAFT_MODEL_HELP)
    _models.add_device_arguments(parser)
    add("--raw", action="store_true", help=_models.RAW_HELP)
    add("--max-new-tokens", type=int, default=128, metavar="N", help="(default: %(default)s)")
    add(
        "--temperature",
        type=float,
        help="0 is greedy (default: 0, or 1 if --top-k, --top-p or --min-p is given)",
    )
    add("--top-k", type=int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--min-p", type=float, metavar="P")
    add("--seed", type=int, help="the random seed, to make sampling repeatable")
    add("--nodes", type=int, metavar="N", help="verify up to N nodes at every step")
    add("--shape", metavar="SHAPE_OR_FILE", help="draft this shape or these choices at every step")
    add("--name", help="which tree to use, if the --shape file holds several")
    add("--compare", action="store_true", help="also decode plainly, and compare text and speed")


class Printer:
    """A streamer that prints the text, and colours the tokens that were accepted from drafts.

    Within a step, those tokens come before the one that the model chose itself.
    """

    def __init__(self, tokenizer: Any, stats: Any) -> None:
        self.tokenizer, self.stats = tokenizer, stats
        self.coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self.tokens: list[int] = []
        self.printed = self.drafted = 0

    def put(self, tokens: Any) -> None:
        if tokens.ndim == 2:  # the prompt
            return
        self.tokens += tokens.tolist()
        was_drafted = self.drafted < self.stats.drafted
        self.drafted += was_drafted
        # Hold back an incomplete character, whose other bytes are in later tokens.
        self.show(self.text().rstrip("\ufffd"), self.coloured and was_drafted)

    def end(self) -> None:
        self.show(self.text() + "\n", False)

    def text(self) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(self.tokens, **options))

    def show(self, text: str, coloured: bool) -> None:
        new, self.printed = text[self.printed :], max(self.printed, len(text))
        new = printable(new) if sys.stdout.isatty() else new
        print(f"{DRAFTED}{new}{PLAIN}" if coloured else new, end="", flush=True)


def read_prompt(options: Namespace) -> str:
    prompt: str = options.prompt
    if prompt is None and options.file is None and sys.stdin.isatty():
        raise ValueError("give a prompt, --file, or text on standard input")
    if prompt in (None, "-"):
        prompt = read_text(options.file or "-").removesuffix("\n")
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    return prompt.encode(errors="replace").decode()


def sampling_options(options: Namespace) -> dict[str, Any]:
    """Returns `generate`'s sampling options.

    Every filter gets a value, so that none comes from the model's own defaults.
    """
    unfiltered = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    given = {name: value for name in unfiltered if (value := getattr(options, name)) is not None}
    for name, value in given.items():
        highest = 1 if name.endswith("_p") else sys.float_info.max
        if not 0 <= value <= highest or (name, value) == ("top_p", 0):
            raise ValueError(f"--{name.replace('_', '-')} is out of range: {value}")
    if not given or given.get("temperature") == 0:
        return {"do_sample": False}
    return {"do_sample": True, **unfiltered, **given}


def run(options: Namespace) -> int:
    prompt = read_prompt(options)
    if options.name and not options.shape:
        raise ValueError("--name picks a tree from the --shape file, so it needs --shape")
    shared = {"max_new_tokens": options.max_new_tokens, **sampling_options(options)}
    tree_options = {
        "nodes": options.nodes,
        "shape": options.shape and read_tree(text_or_file(options.shape), options.name),
    }
    model, tokenizer, drafting = _models.load(options)
    import torch

    from treespec import hf

    tree_options |= drafting
    chat = [{"role": "user", "content": prompt}]
    shared |= _models.encode(tokenizer, [chat], options.raw).to(model.device)
    _models.check_length(model, shared["input_ids"].shape[1], options.max_new_tokens, "the prompt")
    if options.compare:  # Warm up, or the side that runs first would pay for it.
        model.generate(**shared | {"max_new_tokens": 2})

    seed = torch.seed() if options.seed is None else options.seed % 2**64
    stats, start = hf.Stats(), perf_counter()
    torch.manual_seed(seed)
    text = hf.generate(
        model, **shared, **tree_options, stats=stats, streamer=Printer(tokenizer, stats)
    )
    seconds = perf_counter() - start
    report(f"\n{stats._summary(seconds)}")
    if not options.compare:
        return 0
    torch.manual_seed(seed)
    start = perf_counter()
    plain = model.generate(**shared)
    plain_seconds, same = perf_counter() - start, torch.equal(plain, text)
    rate = (plain.shape[1] - shared["input_ids"].shape[1]) / plain_seconds
    report(
        f"plain decoding: {rate:.1f} tokens a second; speed-up {stats.tokens / seconds / rate:.2f}x"
    )
    if not same and model.dtype != torch.float32:
        report(f"the text differs, which can happen: {_models.ROUNDING_NOTE}")
        return 0
    report("the text is equal" if same else "the text is NOT equal")
    return 0 if same else 1


def report(line: str) -> None:
    print(line, file=sys.stderr)
