"""Train a drafter for a model, on chats that the model writes itself."""

import math
import shlex
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from time import monotonic

from treespec.cli._bench._prompts import read_prompts
from treespec.cli._models import (
    MODEL_HELP,
    add_device_arguments,
    device_and_dtype,
    load_model,
    load_tokenizer,
    share_cores,
)

EXIT_SECONDS = 3  # the time that Python takes to start and to exit, with torch loaded
LEAST_GAIN = 1.05  # A smaller speed-up is within the error of so short a measurement.


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=MODEL_HELP)
    add(
        "--out",
        required=True,
        metavar="FOLDER",
        help="a new folder, or an earlier run's folder to resume",
    )
    add(
        "--minutes",
        type=float,
        default=10,
        help="the time budget for the whole command (default: %(default)s)",
    )
    add(
        "--prompts",
        metavar="FILE",
        help="prompts for the model to answer, in any format that bench reads",
    )
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument(
        "--head",
        action=BooleanOptionalAction,
        help="train a head beside the lookup table (default: not on a CPU)",
    )
    kinds.add_argument("--from", dest="start", metavar="HEAD", help="start from this EAGLE-3 head")
    add_device_arguments(parser)


def run(options: Namespace) -> int:
    start = monotonic()
    if not 0 < options.minutes < math.inf:
        raise ValueError(f"--minutes must be above 0, got {options.minutes}")
    found = None if options.prompts is None else read_prompts(options.prompts)
    share_cores()
    device, dtype = device_and_dtype(options)
    from treespec import hf
    from treespec.training._folder import check_folder
    from treespec.training._measuring import NODES
    from treespec.training._questions import GivenChat

    check_folder(options.out)
    model = load_model(options.model, device, dtype)
    tokenizer = load_tokenizer(options.model, model)
    # Loading counts against the budget, but training keeps at least half of it, even after a long
    # download.
    minutes = max(options.minutes - (monotonic() - start + EXIT_SECONDS) / 60, options.minutes / 2)
    try:
        trained = hf.train(
            model,
            tokenizer,
            options.out,
            prompts=found and [GivenChat(each.chat, each.later_turns) for each in found],
            minutes=minutes,
            head=options.head,
            start_from=options.start,
        )
    except (KeyboardInterrupt, OSError):
        print(
            f"Stopped early. Run the same command again to resume from {options.out}.",
            file=sys.stderr,
        )
        raise
    asked = "open chat" if found is None else "held-out prompts"
    print(f"On held-out chats: {trained.tokens_per_pass:.2f} tokens a pass at {NODES} nodes.")
    print(f"On {asked}: {trained.speedup:.2f}x the speed of the default drafter.")
    if trained.speedup < LEAST_GAIN:
        print("That is no clear gain, so on this machine use the default, which needs no folder.")
        return 0
    print("To use it:")
    print(" ", shlex.join(["treespec", "serve", options.model, "--drafter", options.out]))
    return 0
