"""The process in which clients' schemas are tried. It reads and writes one line of JSON a task.

It runs as a script and imports nothing of treespec, so that it starts quickly and stays small.
"""

import json
import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, LLTokenizer

SECONDS, MEMORY = 3, 2**30  # of CPU time for one task, and of address space
# This is less than the server's threads have, so a schema that passes here cannot overflow theirs.
STACK = 2**21
FIRST_BYTES = 8  # how far a grammar is followed
# The JSON's spacing is fixed. With flexible whitespace the grammar would force no tokens, and a
# model could write spaces for ever. What `lenient` leaves out is reported as warnings.
OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
OPTIONS |= {"lenient": True}


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': OPTIONS})}"


def problems(schemas: list[dict[str, Any]]) -> list[tuple[str, list[str]]]:
    """Returns each schema's error, which is empty if it compiles, and its warnings."""
    tokenizer, found = LLTokenizer("byte"), []

    def compiled(schema: dict[str, Any]) -> LLMatcher:
        grammar = LLMatcher.grammar_from_lark(f"start: {json_rule(schema)}")
        return LLMatcher(tokenizer, grammar, log_level=0)

    for schema in schemas:
        matcher = compiled(schema)
        warnings = matcher.get_grammar_warnings()
        # A pattern is compiled only once the text reaches it, so each is also followed alone.
        alone = (compiled({"type": "string", "pattern": each}) for each in {*_patterns(schema)})
        errors = (_error_in_use(each) for each in alone if not each.is_error())
        found.append((_error_in_use(matcher) or next(filter(None, errors), ""), warnings))
    return found


def fits(schema: dict[str, Any], value: Any) -> bool:
    from jsonschema import Draft202012Validator as Validator
    from referencing import Registry

    # With a registry of its own, the validator fetches no `$ref`.
    validator = Validator(schema, registry=Registry(), format_checker=Validator.FORMAT_CHECKER)
    return bool(validator.is_valid(value))


def _error_in_use(matcher: LLMatcher) -> str:
    for _ in range(FIRST_BYTES):
        allowed = matcher.compute_logit_bias()
        if matcher.is_stopped():
            break
        matcher.consume_token(len(allowed) - len(allowed.lstrip(b"\0")))
    return matcher.get_error().partition("\n")[0]


def _patterns(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(value.get("pattern"), str):
            yield value["pattern"]
        value = [*value.values()]
    for each in value if isinstance(value, list) else ():
        yield from _patterns(each)


def _serve() -> None:
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # Its signal ends the process.
        name, *arguments = json.loads(line)
        task: Any = {"problems": problems, "fits": fits}[name]
        print(json.dumps(task(*arguments)), flush=True)


if __name__ == "__main__":
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    threading.stack_size(STACK)
    threading.Thread(target=_serve).start()
