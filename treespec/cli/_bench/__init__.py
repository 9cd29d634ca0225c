"""Time plain decoding, transformers' own speculation and trees on your model and prompts."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from treespec import __version__
from treespec.cli import _models
from treespec.cli._bench import _report
from treespec.cli._bench._prompts import BUILT_IN, Prompt, every_nth, read_prompts
from treespec.cli._files import check_writable, write_files
from treespec.cli._plots import image_of, new_figure


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=_models.MODEL_HELP)
    drafts = parser.add_mutually_exclusive_group().add_argument
    drafts("--drafter", help=_models.DRAFTER_HELP)
    drafts("--draft-model", help=_models.DRAFT_MODEL_HELP)
    forms = "Spec-Bench's JSONL, chat messages, or a prompt a line (default: 13 of our own)"
    add("--prompts", metavar="FILE", default=str(BUILT_IN), help=forms)
    add("--every", type=int, default=1, metavar="N", help="take every N-th prompt of a category")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="(default: %(default)s)")
    add("--raw", action="store_true", help=_models.RAW_HELP)
    _models.add_device_arguments(parser)
    add("--save", type=Path, metavar="FILE", help="write every run's figures, as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the speed-ups, as .png, .svg or .pdf")


def run(options: Namespace) -> int:
    for name in ("every", "max_new_tokens"):
        if (value := getattr(options, name)) < 1:
            raise ValueError(f"--{name.replace('_', '-')} must be 1 or more, got {value}")
    prompts = every_nth(read_prompts(options.prompts), options.every)
    outputs = [path for path in (options.save, options.plot) if path]
    check_writable(outputs, inputs=[options.prompts])
    figure = options.plot and new_figure(options.plot, 6.4, 3)
    model, tokenizer, drafting = _models.load(options)
    from treespec.cli._bench._measure import accepted_depths, measure, stock, trees

    for prompt in prompts:
        check_fits(prompt, model, tokenizer, options)
    theirs = their_speculation(drafting, options.drafter == "mtp")
    sides = {_report.PLAIN: stock(model), _report.OURS: trees(model, **drafting)}
    sides |= {name: stock(model, **own) for name, own in theirs.items()}
    batches = [[prompt] for prompt in prompts]
    runs = measure(sides, batches, tokenizer, options.max_new_tokens, options.raw, theirs)
    setup = describe(model, options)
    print(f"{setup['model']}, {setup['dtype']}, on {setup['device']}\n\n{_report.table(runs)}")
    if options.drafter:
        inputs = (_models.encode(tokenizer, [each.chat], options.raw) for each in prompts)
        depths = accepted_depths(model, options.drafter, inputs, options.max_new_tokens)
        setup["acceptance"] = _report.acceptance(*depths)
        print(f"\n{_report.acceptance_table(setup['acceptance'])}")

    files = {}
    if options.save:
        saved = setup | {"runs": [asdict(each) for each in runs]}
        files[options.save] = f"{json.dumps(saved, indent=1)}\n".encode()
    if options.plot:
        files[options.plot] = image_of(_report.draw(figure, runs), options.plot)
    write_files(files)
    differing = {each.prompt: None for each in runs if each.side == _report.OURS and not each.equal}
    if differing and setup["dtype"] != "float32":
        print(f"\nSome texts differ, as they may: {_models.ROUNDING_NOTE}.")
    elif differing:
        print(f"\nThe text is NOT equal for {', '.join(differing)}.")
        return 1
    return 0


def check_fits(prompt: Prompt, model: Any, tokenizer: Any, options: Namespace) -> None:
    """Before any is timed, with room for the answers to its earlier turns."""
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


def their_speculation(drafting: dict[str, Any], mtp: bool) -> dict[str, dict[str, Any]]:
    """The options for each of transformers' own methods that has what we draft with."""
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
        "versions": {"treespec": __version__, **versions},
    }
