"""Times each prompt on every side. A side is one way to decode, such as plain or treespec.

The order of the sides rotates from turn to turn, so that no side always runs first.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch
from tqdm import tqdm

from treespec import hf
from treespec.cli._bench._prompts import Prompt
from treespec.cli._bench._report import PLAIN, Run
from treespec.cli._models import encode
from treespec.core._shape import TreeShape
from treespec.heads._drafter import HeadDrafter, named_drafter

# The fastest of five settings on the built-in prompts.
LOOKUP = {"prompt_lookup_num_tokens": 11, "max_matching_ngram_size": 3}
DEEPEST = 6  # the greatest depth whose acceptance is measured
WARM_UP = "Say this twice: one, two, three, four, five, six."

# A side takes the inputs, a `Stats` to fill if it can, and `generate`'s options.
Side = Callable[..., Any]


def transformers_side(model: Any, **extra: Any) -> Side:
    return lambda inputs, _, **options: model.generate(
        **inputs.to(model.device), **extra, **options
    )


def treespec_side(model: Any, **extra: Any) -> Side:
    return lambda inputs, stats, **options: hf.generate(
        model, **inputs.to(model.device), stats=stats, **extra, **options
    )


class TokenTimes:
    """A streamer that records the time and size of each `put`. The first `put` is the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.sizes: list[int] = []

    def put(self, tokens: Any) -> None:
        self.times.append(perf_counter())
        self.sizes.append(tokens.numel())

    def end(self) -> None:
        pass


def measure(
    sides: dict[str, Side],
    batches: list[list[Prompt]],
    tokenizer: Any,
    new_tokens: int,
    raw: bool = False,
    optional: Collection[str] = (),
    *,
    temperature: float = 0.0,
    ends: Collection[int] = (),
    runs: list[Run] | None = None,
) -> list[Run]:
    """Returns a `Run` for each side, batch and turn.

    On every side, a later turn continues from plain decoding's answer. An `optional` side that
    fails is left out, with all its runs. If the measuring stops early, `runs` has the turns that
    every side finished. `ends` are the model's EOS tokens, by default the tokenizer's.
    """
    runs, settings = [] if runs is None else runs, _settings(new_tokens, temperature)
    ends = ends or [tokenizer.eos_token_id]
    names, turns = list(sides), sum(1 + len(batch[0].later_turns) for batch in batches)

    @contextmanager
    def trying(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Models fail in many ways.
            if name not in optional:
                raise
            tqdm.write(f"transformers' {name} is left out: {error}", sys.stderr)
            names.remove(name)
            runs[:] = [run for run in runs if run.side != name]

    for name, side in sides.items():
        with trying(name):
            chats = [[{"role": "user", "content": WARM_UP}]] * len(batches[0])
            side(encode(tokenizer, chats), None, **_settings(24, temperature))
    with tqdm(total=turns * len(names), desc="measuring", unit="run") as progress:
        for batch in batches:
            chats = [list(prompt.chat) for prompt in batch]
            for turn in range(1 + len(batch[0].later_turns)):
                first, results, seed = len(runs) // len(names) % len(names), {}, len(runs)
                for name in names[first:] + names[:first]:
                    inputs = encode(tokenizer, chats, raw)
                    with trying(name):
                        torch.manual_seed(seed)  # Every side samples from the same seed.
                        results[name] = _timed(sides[name], inputs, settings, ends)
                    progress.update()
                answers = results[PLAIN][0]
                about = "+".join(each.id for each in batch), batch[0].category, turn + 1
                runs += [Run(n, *about, results[n][0] == answers, **results[n][1]) for n in names]
                for chat, prompt, answer in zip(chats, batch, answers, strict=True):
                    text = tokenizer.decode(answer, skip_special_tokens=True)
                    for message in prompt.later_turns[turn : turn + 1]:
                        chat.append({"role": "assistant", "content": text})
                        chat.append({"role": "user", "content": message})
    return runs


def accepted_depths(
    model: Any, drafter: str, inputs: Iterable[Any], new_tokens: int
) -> tuple[int, list[int]]:
    """Decodes with chains from the drafter, which for a head means without lookup.

    Returns the chains' depth, and the number of drafted tokens that each step accepted.
    """
    loaded = named_drafter(drafter, model)
    depth = min(DEEPEST, loaded._head.depth or DEEPEST) if type(loaded) is HeadDrafter else DEEPEST
    side, accepted = treespec_side(model, drafter=drafter, shape=TreeShape([1] * depth)), []
    for prompt in inputs:
        side(
            prompt,
            stats := hf.Stats(),
            streamer=(steps := StepEnds(stats)),
            **_settings(new_tokens),
        )
        # Skip the last step, which the length limit or an EOS token may have cut short.
        accepted += [end - start - 1 for start, end in pairwise([*steps.tokens.values()][1:-1])]
    return depth, accepted


class StepEnds:
    """A streamer that notes how many tokens there were after each pass."""

    def __init__(self, stats: hf.Stats) -> None:
        self.stats, self.tokens = stats, dict[int, int]()

    def put(self, tokens: Any) -> None:
        self.tokens[self.stats.passes] = self.stats.tokens

    def end(self) -> None:
        pass


def _timed(
    side: Side, inputs: Any, settings: dict[str, Any], ends: Collection[int]
) -> tuple[list[list[int]], dict[str, Any]]:
    stats, streamer, start = hf.Stats(), TokenTimes(), perf_counter()
    output = side(inputs, stats, streamer=streamer, **settings)
    answers = output[:, inputs["input_ids"].shape[1] :].tolist()
    end = perf_counter()
    for answer in answers:  # Anything after an EOS token is the batch's padding.
        del answer[next((at + 1 for at, each in enumerate(answer) if each in ends), len(answer)) :]
    tokens = sum(map(len, answers))
    # Count the passes, summed over the requests. A pass gives each running request exactly one
    # token that was not drafted. transformers fills no `Stats`: in a batch it does not draft, so
    # each token is a pass, and for a single request it streams once a pass.
    passes = stats.tokens - stats.drafted or (tokens if answers[1:] else len(streamer.times) - 1)
    return answers, {
        "tokens": tokens,
        "passes": passes,
        "seconds": end - start,
        "decode_tokens": tokens - streamer.sizes[1],
        "decode_seconds": end - streamer.times[1],
        "stats": asdict(stats) if stats.passes else {},
    }


def _settings(new_tokens: int, temperature: float = 0.0) -> dict[str, Any]:
    """Returns `generate`'s options, which override those in the model's `generation_config`."""
    unset = dict.fromkeys(("temperature", "top_k", "top_p", "max_length"))
    fixed = {"do_sample": temperature > 0, "num_beams": 1, "return_dict_in_generate": False}
    sampled = {"temperature": temperature, "top_k": 0} if temperature else {}
    return {"max_new_tokens": new_tokens, **fixed, **unset, **sampled}
