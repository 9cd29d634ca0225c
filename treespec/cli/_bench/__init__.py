"""Time plain decoding, transformers' own speculation and trees on your model and prompts."""

import json
import math
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from treespec import __version__
from treespec.cli import _models
from treespec.cli._bench import _report
from treespec.cli._bench._prompts import BUILT_IN, Prompt, every_nth, in_batches, read_prompts
from treespec.cli._files import check_writable, printable
from treespec.cli._plots import image_of, new_figure
from treespec.core._files import write_whole


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=_models.MODEL_HELP)
    drafts = parser.add_mutually_exclusive_group().add_argument
    drafts("--drafter", help=_models.DRAFTER_HELP)
    drafts("--draft-model", help=_models.DRAFT_MODEL_HELP)
    forms = "JSON such as Spec-Bench's or ShareGPT's, or one prompt per line (default: 13 built in)"
    add("--prompts", metavar="FILE", default=str(BUILT_IN), help=forms)
    add("--every", type=int, default=1, metavar="N", help="take every N-th prompt of a category")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="(default: %(default)s)")
    add("--temperature", type=float, default=0.0, help="0 is greedy (default: %(default)s)")
    add("--concurrency", type=int, default=1, metavar="N", help="decode N requests as one batch")
    add("--raw", action="store_true", help=_models.RAW_HELP)
    _models.add_device_arguments(parser)
    add("--save", type=Path, metavar="FILE", help="write every run's figures, as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the speed-ups, as .png, .svg or .pdf")


def run(options: Namespace) -> int:
    for name in ("every", "max_new_tokens", "concurrency"):
        if (value := getattr(options, name)) < 1:
            raise ValueError(f"--{name.replace('_', '-')} must be 1 or more, got {value}")
    if not 0 <= options.temperature < math.inf:
        raise ValueError(f"--temperature must be 0 or more, got {options.temperature}")
    prompts = every_nth(read_prompts(options.prompts), options.every)
    outputs = [path for path in (options.save, options.plot) if path]
    check_writable(outputs, inputs=[options.prompts])
    figure = options.plot and new_figure(options.plot, 6.4, 3)
    model, tokenizer, drafting = _models.load(options)
    for prompt in prompts:
        check_fits(prompt, model, tokenizer, options)
    setup, runs = describe(model, options), list[_report.Run]()
    setup["complete"] = False

    def save() -> None:
        saved = setup | {"runs": [asdict(each) for each in runs]}
        write_whole(options.save, f"{json.dumps(saved, indent=1)}\n".encode())

    def show() -> None:
        print(printable(f"{setup['model']}, {setup['dtype']}, on {setup['device']}"))
        print(f"\n{_report.table(runs)}")
        if "acceptance" in setup:
            print(f"\n{_report.acceptance_table(setup['acceptance'])}")
        if not setup["complete"]:
            print("\nIt stopped early. These are the runs that it finished.")

    def plot() -> None:
        write_whole(options.plot, image_of(_report.draw(figure, runs), options.plot))

    try:
        compare(model, tokenizer, drafting, prompts, options, runs)
        has_chains = options.drafter not in (None, "self", "lookup")
        if has_chains and any(run.stats.get("method", "plain") != "plain" for run in runs):
            setup["acceptance"] = acceptance(model, tokenizer, prompts, options)
        setup["complete"] = True
    finally:
        # ExitStack runs the callbacks in reverse order (save, show, plot), and runs each one even
        # if an earlier one has failed.
        with ExitStack() as results:
            for wanted, result in (options.plot, plot), (True, show), (options.save, save):
                if wanted and runs:
                    results.callback(result)
    differing = {each.prompt: None for each in runs if each.side == _report.OURS and not each.equal}
    if differing and options.temperature and options.concurrency > 1:
        print("\nSome texts differ, which is expected: each side samples a batch in its own order.")
    elif differing and setup["dtype"] != "float32":
        print(f"\nSome texts differ, which can happen: {_models.ROUNDING_NOTE}.")
    elif differing:
        print(f"\nThe text is NOT equal for {', '.join(differing)}.")
        return 1
    return 0


def compare(
    model: Any,
    tokenizer: Any,
    drafting: dict[str, Any],
    prompts: list[Prompt],
    options: Namespace,
    runs: list[_report.Run],
) -> None:
    from treespec.cli._bench._measure import measure, transformers_side, treespec_side

    ends = np.ravel(model.generation_config.eos_token_id).tolist()
    theirs = transformers_methods(drafting, options.drafter == "mtp")
    if options.concurrency > 1:  # transformers' speculation supports only a batch of one.
        theirs = {}
        tokenizer.pad_token_id = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
    sides = {
        _report.PLAIN: transformers_side(model),
        _report.OURS: treespec_side(model, **drafting),
    }
    if drafting:
        sides["default drafter"] = treespec_side(model)
    sides |= {name: transformers_side(model, **extra) for name, extra in theirs.items()}
    given = in_batches(prompts, options.concurrency), tokenizer, options.max_new_tokens, options.raw
    measure(sides, *given, theirs, temperature=options.temperature, ends=ends, runs=runs)


def acceptance(
    model: Any, tokenizer: Any, prompts: list[Prompt], options: Namespace
) -> list[dict[str, int]]:
    from treespec.cli._bench._measure import accepted_depths

    inputs = (_models.encode(tokenizer, [each.chat], options.raw) for each in prompts)
    depths = accepted_depths(model, options.drafter, inputs, options.max_new_tokens)
    return _report.acceptance(*depths)


def check_fits(prompt: Prompt, model: Any, tokenizer: Any, options: Namespace) -> None:
    """Refuses a prompt that the model cannot take, before any prompt is timed.

    The length includes room for the answer to each of the prompt's turns.
    """
    from jinja2 import TemplateError

    chat = list(prompt.chat)
    for turn in prompt.later_turns:
        chat += [{"role": "assistant", "content": ""}, {"role": "user", "content": turn}]
    try:
        length = _models.encode(tokenizer, [chat], options.raw)["input_ids"].shape[1]
    except TemplateError as error:
        raise ValueError(f"the model's chat template refuses prompt {prompt.id}: {error}") from None
    length += len(prompt.later_turns) * options.max_new_tokens
    _models.check_length(model, length, options.max_new_tokens, f"prompt {prompt.id}")


def transformers_methods(drafting: dict[str, Any], mtp: bool) -> dict[str, dict[str, Any]]:
    """Returns the `generate` options for each of transformers' own methods to compare with.

    Prompt lookup is always among them. The others are added when treespec drafts with the same
    draft model or MTP layer.
    """
    from treespec.cli._bench._measure import LOOKUP

    theirs: dict[str, dict[str, Any]] = {"prompt lookup": LOOKUP}
    if "assistant_model" in drafting:
        theirs["assisted"] = drafting
    if mtp:
        theirs["use_mtp"] = {"use_mtp": True}
    return theirs


def describe(model: Any, options: Namespace) -> dict[str, Any]:
    import torch
    import transformers

    device = str(model.device)
    if model.device.type == "cuda":
        device = torch.cuda.get_device_name(model.device)
    elif model.device.type == "cpu":
        device = f"{torch.get_num_threads()} CPU threads"
    versions = {each.__name__: each.__version__ for each in (torch, transformers)}
    return {
        "model": options.model,
        "drafter": options.drafter or options.draft_model,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": device,
        "max_new_tokens": options.max_new_tokens,
        "temperature": options.temperature,
        "concurrency": options.concurrency,
        "versions": {"treespec": __version__, **versions},
    }
