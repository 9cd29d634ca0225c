"""A training run, which shares its time budget between writing chats, fitting and saving."""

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
from treespec.heads._drafter import load_drafter
from treespec.targets._models import device_of
from treespec.targets._records import record_of
from treespec.targets._wrappers import unwrapped
from treespec.targets.exactness._refusals import check_model
from treespec.training import _measuring
from treespec.training._chats import Chat, Chats
from treespec.training._fitting import Fitter, loss_on
from treespec.training._folder import Folder, opened
from treespec.training._questions import GivenChat, read_prompts
from treespec.training._student import Student
from treespec.training._table import primed_drafter
from treespec.training._writing import Writer

DEFAULT_MINUTES = 10
# When a head is trained, chats are written only in the first WRITING_PART of the budget. Within
# that part, writing gets up to WRITING_SHARE of the time and fitting gets the rest.
WRITING_PART, WRITING_SHARE = 0.75, 0.82
# Each measurement gets this share of the budget, up to this many seconds.
MEASURING_SHARE, MAX_MEASURING_SECONDS = 0.01, 20


class Trained(NamedTuple):
    """Both figures are from greedy decoding."""

    tokens_per_pass: float
    """Tokens generated per forward pass on held-out chats, with trees of 15 nodes."""
    speedup: float
    """The speed-up over the default drafter on this machine, from the first token on."""


def train(
    model: Any,
    tokenizer: Any,
    folder: str | os.PathLike[str],
    *,
    prompts: Iterable[Any] | None = None,
    minutes: float = DEFAULT_MINUTES,
    head: bool | None = None,
    start_from: str | os.PathLike[str] | None = None,
) -> Trained:
    """Trains a drafter for the model within `minutes`, and saves it for ``drafter=folder``.

    The model writes its own chats, or answers `prompts`, each of which is a text or a list of
    messages. The folder gets a primed lookup table and, with `head`, an EAGLE-3 head. By default a
    model on a CPU gets no new head, which would cost more there than it gains. The head starts from
    random weights, or from the head that `start_from` names. If the folder is from an earlier run,
    its drafter is trained further. Returns the last measurements.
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
        raise ValueError("a drafter is trained on chats, so the model must be decoder-only")
    if start_from is not None and head is not None and not head:
        raise ValueError("a head to start from was given, but no head is being trained")
    asked = None if prompts is None else read_prompts(prompts)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        opened(folder, unwrapped(model)) as drafter_folder,
    ):
        initial_head = drafter_folder.path if drafter_folder.has_head else start_from
        if head is None:
            head = initial_head is not None or device_of(unwrapped(model)).type != "cpu"
        student = (
            Student(unwrapped(model), initial_head and os.path.expanduser(initial_head))
            if head
            else None
        )
        run = _Training(model, tokenizer, drafter_folder, asked, student, start, 60 * minutes)
        try:
            return run.run_rounds()
        except KeyboardInterrupt:
            run.say("Saving the drafter. Press Ctrl-C again to keep the last saved one instead.")
            run.stop_writing()
            run.save()
            raise
        finally:
            run.bar.close()
            # The model's cached head may be the one that this run has replaced in the folder.
            record_of(unwrapped(model)).cached_head = None


class _Training:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        folder: Folder,
        prompts: list[GivenChat] | None,
        student: Student | None,
        start: float,
        seconds: float,
    ) -> None:
        self.model, self.tokenizer, self.folder, self.start = model, tokenizer, folder, start
        self.seconds, layers = seconds, student.head.state_layers if student else ()
        if student is not None:
            folder.use_layers(layers)
        self.chats, self.held_out = Chats(folder.chats), Chats(folder.held_out)
        self.writer: Writer | None = Writer(
            model, tokenizer, prompts, layers, self.chats, self.held_out
        )
        self.unseen = self.writer.unseen
        self.fitter = Fitter(student, self.chats) if student else None
        self.measuring_seconds = min(MAX_MEASURING_SECONDS, MEASURING_SHARE * seconds)
        self.last_save_seconds = self.writing_seconds = 0.0
        self.earlier_minutes = folder.progress.history[-1][0] if folder.progress.history else 0.0
        self.has_new_chats = True
        shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.bar = tqdm(total=seconds, bar_format=shape, disable=None, smoothing=0)

    def run_rounds(self) -> Trained:
        """Trains in rounds, and saves and measures the drafter after each round.

        A longer budget has longer rounds, but they last at most a quarter of an hour.
        """
        rounds = max(1, round((self.seconds / 60) ** 0.5), math.ceil(self.seconds / 900))
        for left in range(rounds, 0, -1):
            self._work(self._elapsed() + (self._end() - self._elapsed()) / left, is_last=left == 1)
            began = self._elapsed()
            drafter = self.save()
            self.last_save_seconds = self._elapsed() - began
            if drafter is not None:
                prompts = [each.tokens[: each.prompt_length].tolist() for each in self._held_out()]
                seconds = self.measuring_seconds
                rate = _measuring.tokens_per_pass(self.model, drafter, prompts, seconds)
                self._report(rate)
        prompts = self.unseen or prompts
        return Trained(rate, _measuring.speedup(self.model, drafter, prompts, 2 * seconds))

    def _elapsed(self) -> float:
        return monotonic() - self.start

    def _end(self) -> float:
        """Returns the elapsed seconds at which to stop, to leave time to save and measure."""
        return (
            self.seconds
            - 3 * self.measuring_seconds
            - max(1.3 * self.last_save_seconds, self.measuring_seconds)
        )

    def _work(self, until: float, is_last: bool) -> None:
        """Writes chats and fits the head until `until` seconds have elapsed.

        However short the budget is, the last round goes on until there is something to save.
        """
        while (now := self._elapsed()) < until or (
            is_last and self.writer and not self.writer.has_answers
        ):
            progress = now / self._end() if self._end() > 0 else 1
            if self.fitter and progress >= WRITING_PART and self.writer and self.writer.has_answers:
                self.stop_writing()
            if self.writer is not None and self._should_write(now, progress):
                self.writer.step()
                self.writing_seconds, self.has_new_chats = (
                    self.writing_seconds + self._elapsed() - now,
                    True,
                )
            elif self.fitter is not None:
                self.fitter.step(progress)
            self.bar.n = min(now, self.seconds)
            self.bar.set_postfix_str(
                f"{len(self.chats)} chats, {self.fitter.steps if self.fitter else 0} steps"
            )
        if is_last:
            self.stop_writing()
            if self.fitter is not None and not self.fitter.steps:
                self.fitter.step(0)

    def _should_write(self, now: float, progress: float) -> bool:
        if self.fitter is None or not self.chats.state_bytes or progress >= WRITING_PART:
            return True
        # Writing pauses if the fitter falls behind, or hidden states would be deleted unused.
        return self.writing_seconds < WRITING_SHARE * now and self.fitter.keeps_up

    def stop_writing(self) -> None:
        if (writer := self.writer) is not None:
            self.writer, self.has_new_chats = None, True
            writer.close()

    def save(self) -> Any:
        """Saves the table and the head, and returns the folder's drafter, or None without chats."""
        if not (self.chats and self.held_out):
            return None
        progress, tokens = self.folder.progress, sum(self.chats.answer_tokens.values())
        # If an earlier run's chats were deleted, keep the table that was built from them until the
        # new chats have about as many tokens.
        is_enough = tokens >= 0.9 * progress.table_tokens or not self.folder.table.exists()
        if self.has_new_chats and is_enough:
            table = primed_drafter(
                map(self.chats.read, self.chats.answer_tokens), [*self._held_out()]
            )
            table.save(self.folder.table, self.tokenizer)
            self.has_new_chats, progress.table_tokens = False, tokens
            self.folder.save_progress()
        if (fitter := self.fitter) is not None and self._should_save_head(fitter):
            self.folder.save_head(*fitter.student.checkpoint(fitter.vocabulary()))
        return load_drafter(self.folder.path, self.model)

    def _should_save_head(self, fitter: Fitter) -> bool:
        """Whether the head beats the saved one, on as many held-out chats as there is time for."""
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

    def _report(self, rate: float) -> None:
        minutes = self.earlier_minutes + self._elapsed() / 60
        self.folder.progress.history.append((round(minutes, 2), round(rate, 3)))
        self.folder.save_progress()
        tokens = sum(self.chats.answer_tokens.values())
        about = f"{minutes:.1f} minutes, {tokens:,} tokens of chats"
        self.say(f"{about}: {rate:.2f} tokens a pass on held-out chats")

    def say(self, line: str) -> None:
        tqdm.write(line, sys.stderr)
