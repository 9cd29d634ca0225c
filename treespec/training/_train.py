"""A run of training: sharing a budget of minutes between writing chats, fitting and saving."""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from numbers import Real
from time import monotonic
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from treespec.drafters._storage import check_tokenizer
from treespec.hf._heads import load_drafter
from treespec.targets._records import record_of
from treespec.targets._wrappers import unwrapped
from treespec.targets.exactness._refusals import check_model
from treespec.training import _measuring
from treespec.training._chats import Chat, Chats
from treespec.training._fitting import Fitter, loss_on
from treespec.training._folder import Folder, opened
from treespec.training._questions import Prompt, read_prompts
from treespec.training._student import Student
from treespec.training._table import primed
from treespec.training._writing import Writer

DEFAULT_MINUTES = 10
# With a head, chats are written only in the first part of the budget, and take most of that part.
WRITING_PART, WRITING_SHARE = 0.75, 0.82
MEASURING_SHARE, MOST_MEASURING_SECONDS = 0.01, 20  # for each measurement


class Trained(NamedTuple):
    """Both figures are from greedy decoding of held-out chats."""

    tokens_per_pass: float
    """With trees of 15 nodes."""
    speedup: float
    """Over ``nodes=0``, from the first token on."""


def train(
    model: Any,
    tokenizer: Any,
    folder: str | os.PathLike[str],
    *,
    prompts: Iterable[Any] | None = None,
    minutes: float = DEFAULT_MINUTES,
    head: bool = True,
    start_from: str | os.PathLike[str] | None = None,
) -> Trained:
    """Makes a drafter for the model within that many minutes, for ``drafter=folder``.

    The model writes its own chats, or answers `prompts`, each a text or a list of messages. The
    folder gets a primed lookup table and, with `head`, an EAGLE-3 head. That is new, or else begins
    as the head `start_from`. A folder from an earlier run is trained further.
    """
    start = monotonic()
    check_model(unwrapped(model))
    check_tokenizer(tokenizer)
    if (
        isinstance(minutes, bool)
        or not isinstance(minutes, Real)
        or not 0 < float(minutes) < math.inf
    ):
        raise ValueError(f"minutes must be a number above 0, got {minutes!r}")
    if model.config.is_encoder_decoder:
        raise ValueError("a drafter is trained on chats, so the model must be a decoder alone")
    if start_from is not None and not head:
        raise ValueError("a head to start from is of no use if no head is trained")
    asked = None if prompts is None else read_prompts(prompts)
    with torch.inference_mode(False), torch.no_grad(), opened(folder, unwrapped(model)) as own:
        first = own.path if own.has_head else start_from
        student = Student(unwrapped(model), first and os.path.expanduser(first)) if head else None
        run = _Run(model, tokenizer, own, asked, student, start, 60 * minutes)
        try:
            return run.to_the_end()
        except KeyboardInterrupt:
            run.say("Saving what there is. Ctrl-C again leaves the last drafter that was saved.")
            run.stop_writing()
            run.save()
            raise
        finally:
            run.bar.close()
            record_of(unwrapped(model)).named_head = None  # It may be this folder's earlier head.


class _Run:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        folder: Folder,
        prompts: list[Prompt] | None,
        student: Student | None,
        start: float,
        seconds: float,
    ) -> None:
        self.model, self.tokenizer, self.folder, self.start = model, tokenizer, folder, start
        self.seconds, layers = seconds, student.head.reads if student else ()
        if student is not None:
            folder.use_layers(layers)
        self.chats, self.held_out = Chats(folder.chats), Chats(folder.held_out)
        self.writer: Writer | None = Writer(
            model, tokenizer, prompts, layers, self.chats, self.held_out
        )
        self.fitter = Fitter(student, self.chats) if student else None
        self.measuring_seconds = min(MOST_MEASURING_SECONDS, MEASURING_SHARE * seconds)
        self.last_save_seconds = self.writing_seconds = 0.0
        self.earlier_minutes = folder.progress.history[-1][0] if folder.progress.history else 0.0
        self.has_new_chats = True
        shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.bar = tqdm(total=seconds, bar_format=shape, disable=None, smoothing=0)

    def to_the_end(self) -> Trained:
        """Saves are some minutes apart at first, and never more than a quarter of an hour."""
        rounds = max(1, round((self.seconds / 60) ** 0.5), math.ceil(self.seconds / 900))
        for left in range(rounds, 0, -1):
            self._work(self._elapsed() + (self._end() - self._elapsed()) / left, is_last=left == 1)
            began = self._elapsed()
            drafter = self.save()
            self.last_save_seconds = self._elapsed() - began
            if drafter is not None:
                chats = [*self._held_out()]
                rate = _measuring.tokens_per_pass(
                    self.model, drafter, chats, self.measuring_seconds
                )
                self._note(rate)
        return Trained(
            rate, _measuring.speedup(self.model, drafter, chats, 2 * self.measuring_seconds)
        )

    def _elapsed(self) -> float:
        return monotonic() - self.start

    def _end(self) -> float:
        """When the work must stop, to leave time for the last save and the measurements."""
        return (
            self.seconds
            - 3 * self.measuring_seconds
            - max(1.3 * self.last_save_seconds, self.measuring_seconds)
        )

    def _work(self, until: float, is_last: bool) -> None:
        """However short the budget is, the last round goes on until there is something to save."""
        while (now := self._elapsed()) < until or (
            is_last and self.writer and not self.writer.has_answers
        ):
            part = now / self._end() if self._end() > 0 else 1
            if self.fitter and part >= WRITING_PART and self.writer and self.writer.has_answers:
                self.stop_writing()
            if self.writer is not None and self._should_write(now, part):
                self.writer.step()
                self.writing_seconds, self.has_new_chats = (
                    self.writing_seconds + self._elapsed() - now,
                    True,
                )
            elif self.fitter is not None:
                self.fitter.step(part)
            self.bar.n = min(now, self.seconds)
            self.bar.set_postfix_str(
                f"{len(self.chats)} chats, {self.fitter.steps if self.fitter else 0} steps"
            )
        if is_last:
            self.stop_writing()
            if self.fitter is not None and not self.fitter.steps:
                self.fitter.step(0)

    def _should_write(self, now: float, part: float) -> bool:
        if self.fitter is None or not self.chats.state_bytes or part >= WRITING_PART:
            return True
        # Wait for the fitter, or states that it has not used yet would be dropped.
        return self.writing_seconds < WRITING_SHARE * now and self.fitter.keeps_up

    def stop_writing(self) -> None:
        if (writer := self.writer) is not None:
            self.writer, self.has_new_chats = None, True
            writer.close()

    def save(self) -> Any:
        """Returns the drafter that the folder then has, or None if there are no chats yet."""
        if not (self.chats and self.held_out):
            return None
        progress, tokens = self.folder.progress, sum(self.chats.answer_tokens.values())
        # If the earlier chats were deleted, their table stays until there are about as many again.
        is_enough = tokens >= 0.9 * progress.table_tokens or not self.folder.table.exists()
        if self.has_new_chats and is_enough:
            table = primed(map(self.chats.read, self.chats.answer_tokens), [*self._held_out()])
            table.save(self.folder.table, self.tokenizer)
            self.has_new_chats, progress.table_tokens = False, tokens
            self.folder.save_progress()
        if (fitter := self.fitter) is not None and self._should_save_head(fitter):
            self.folder.save_head(*fitter.student.checkpoint(fitter.vocabulary()))
        return load_drafter(self.folder.path, self.model)

    def _should_save_head(self, fitter: Fitter) -> bool:
        """Whether it beats the saved one, on as many held-out chats as there is time for."""
        if not self.folder.has_head:
            return bool(fitter.steps) or not fitter.student.is_new
        saved, tokens = Student(unwrapped(self.model), str(self.folder.path)), fitter.vocabulary()
        lead, end = 0.0, self._elapsed() + self.measuring_seconds
        for chat in self._held_out(with_states=True):
            lead += loss_on(chat, saved, tokens) - loss_on(chat, fitter.student, tokens)
            if self._elapsed() > end:
                break
        return lead > 0

    def _held_out(self, with_states: bool = False) -> Iterator[Chat]:
        numbers = self.held_out.state_bytes if with_states else self.held_out.answer_tokens
        return (self.held_out.read(each, with_states=with_states) for each in numbers)

    def _note(self, rate: float) -> None:
        minutes = self.earlier_minutes + self._elapsed() / 60
        self.folder.progress.history.append((round(minutes, 2), round(rate, 3)))
        self.folder.save_progress()
        tokens = sum(self.chats.answer_tokens.values())
        about = f"{minutes:.1f} minutes, {tokens:,} tokens of chats"
        self.say(f"{about}: {rate:.2f} tokens a pass on held-out ones")

    def say(self, line: str) -> None:
        tqdm.write(line, sys.stderr)
