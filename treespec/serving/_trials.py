"""Tries clients' schemas in other processes, since one may hang or crash whatever reads it."""

import json
import subprocess
import sys
import weakref
from contextlib import suppress
from typing import Any

from treespec.serving import _trial_worker
from treespec.serving._checks import RequestError
from treespec.serving._schemas import Schema

Worker = subprocess.Popen[str]


class Trials:
    """Any thread may call the methods, which block. Each such thread gets a process."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        weakref.finalize(self, _close, self._idle)

    def enforceable(self, schemas: list[Schema]) -> list[bool]:
        """Returns whether each schema compiles. A strict one must, in full, or it is refused."""
        found = self._run("problems", [each.value for each in schemas]) if schemas else []
        if found is None:
            raise RequestError(
                " or ".join(dict.fromkeys(each.field for each in schemas)),
                f"has a schema that is too complex to compile in {_trial_worker.SECONDS} seconds",
            )
        for schema, (error, warnings) in zip(schemas, found, strict=True):
            # In JSON Schema an unknown `format` is a remark, and constrains nothing.
            left_out = [each for each in warnings if not each.startswith("Unknown format")]
            if schema.is_strict and (error or left_out):
                raise unenforceable(schema.field, error or left_out[0])
        return [not error for error, _ in found]

    def fits(self, schema: Schema, value: Any) -> bool:
        return bool(self._run("fits", schema.value, value))

    def _run(self, *task: Any) -> Any:
        """Returns the task's result, or None if the task ended its process."""
        worker = self._take_worker()
        assert worker.stdin is not None
        assert worker.stdout is not None
        with suppress(BrokenPipeError):
            print(json.dumps(task), file=worker.stdin, flush=True)
        if not (line := worker.stdout.readline()):
            _close([worker])
            return None
        self._idle.append(worker)
        return json.loads(line)

    def _take_worker(self) -> Worker:
        with suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _close([worker])
            return worker
        # In a session of its own, it outlives a Ctrl-C that lets the requests in flight finish.
        command, pipe = [sys.executable, "-P", _trial_worker.__file__], subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)


def unenforceable(field: str, problem: str) -> RequestError:
    return RequestError(field, f"has a schema that cannot be enforced: {problem}")


def _close(workers: list[Worker]) -> None:
    for each in workers:
        each.communicate()
