"""Compiles JSON schemas and required tool calls into llguidance grammars."""

import json
from itertools import groupby
from typing import Any

from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from treespec.serving._checks import RequestError
from treespec.serving._formats import Format
from treespec.serving._parsing import PROMPT_TAIL
from treespec.serving._requests import Query
from treespec.serving._schemas import Schema, Tool, arguments_schema
from treespec.serving._trial_worker import json_rule
from treespec.serving._trials import Trials, unenforceable

ANY_TEXT = r"/(.|\n)*/"


class GrammarCompiler:
    def __init__(
        self, tokenizer: Any, vocabulary: int, end_tokens: list[int], form: Format
    ) -> None:
        self.trials, self._format = Trials(), form
        self._fallback, self._tokenizer = tokenizer, None
        self._unsupported_reason = "it has no EOS token"
        try:
            if end_tokens:
                size = max(vocabulary, len(tokenizer))
                self._tokenizer = from_tokenizer(tokenizer, size, end_tokens)
        except ValueError as error:
            self._unsupported_reason = f"llguidance cannot read its tokenizer: {error}"

    def token_bytes(self, token: int) -> bytes:
        """Returns the token's bytes, which may be only a part of a UTF-8 character."""
        if self._tokenizer is None:
            return bytes(self._fallback.decode([token]), "utf-8")
        return self._tokenizer.decode_bytes([token])

    def for_answer(self, query: Query, prompt: list[int]) -> LLMatcher | None:
        """Returns a matcher for the query's required call or JSON schema, if it has one.

        It also refuses strict tools that could not be enforced. It may block for seconds.
        """
        field = query.grammar_field
        if self._tokenizer is None:
            raise RequestError(
                field or "tools",
                f"cannot be enforced for this model, as {self._unsupported_reason}",
            )
        wanted = [*map(arguments_schema, query.required_tools)]
        wanted = wanted or ([query.schema] if query.schema else [])
        fine = self.trials.enforceable([*wanted, *query.strict_tools.values()])
        if field is None:
            return None
        rules = [*map(_rule, wanted, fine)]
        bodies = [*map(_call, query.required_tools, rules)] or rules
        answers = [f"{self._literal(self._format.answer_start)} ({' | '.join(bodies)})"]
        if query.tools and not query.required_tools:
            answers += self._native_calls(query.tools, field)
        reasoning, definitions = self._reasoning(query, prompt)
        return self._matcher(f"start: {reasoning} ({' | '.join(answers)})\n{definitions}", field)

    def _native_calls(self, tools: list[Tool], field: str) -> list[str]:
        """Returns rules for calls in the model's own format. Only their start is enforced."""
        form = self._format
        if not form.call_starts:
            problem = 'would rule out the calls of this model, so set tool_choice to "none"'
            raise RequestError(field, problem)
        rules = [f"{self._literal(each)} <[*]>*" for each in form.call_starts]
        names = {"enum": [each["function"]["name"] for each in tools]}
        parts = {"name": names, "parameters": {"type": "object"}}
        bare = {"properties": parts, "required": [*parts], "additionalProperties": False}
        return rules + [json_rule({"type": "object"} | bare)] * form.has_bare_calls

    def _reasoning(self, query: Query, prompt: list[int]) -> tuple[str, str]:
        """Returns the rule for what may come before the answer, and any rules that it refers to."""
        if (tags := self._format.reasoning) is None:
            return "", ""
        tail = b"".join(map(self.token_bytes, prompt[-PROMPT_TAIL:])).decode(errors="replace")
        close = self._literal(tags.close)
        # Free text holds no special token. A tag that is text must be made to end it.
        thought = f"thought{'' if close.startswith('<[') else '[lazy]'}: {ANY_TEXT} {close}"
        if tail.rstrip().endswith(tags.open.rstrip()):
            return r"thought /\n{0,2}/", thought
        is_off = query.template_variables.get("enable_thinking") is False
        if is_off or tail.rstrip().endswith(tags.close) or not self._format.reasons:
            return "", ""
        return rf"({self._literal(tags.open)} thought /\n{{0,2}}/)?", thought

    def _literal(self, text: str) -> str:
        """Returns the rule for a text, in which special tokens must be named by their ids."""
        assert self._tokenizer is not None
        tokenizer, parts = self._tokenizer, list[str]()
        tokens = tokenizer.tokenize_str(text, parse_special=True)
        for is_special, run in groupby(tokens, tokenizer.is_special_token):
            if is_special:
                parts += [f"<[{each}]>" for each in run]
            else:
                parts.append(json.dumps(tokenizer.decode_str([*run])))
        return " ".join(parts)

    def _matcher(self, lark: str, field: str) -> LLMatcher:
        assert self._tokenizer is not None
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)
        # The first mask is the slowest to compute, so do it here and not on the engine's thread.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise unenforceable(field, matcher.get_error().partition("\n")[0])
        return matcher


def _rule(schema: Schema, compiles: bool) -> str:
    """A schema that is not strict, and does not compile, still gives the JSON its outer type."""
    return json_rule(schema.value if compiles else {"type": schema.value.get("type", "object")})


def _call(tool: Tool, arguments: str) -> str:
    start = f'{{"name": {json.dumps(tool["function"]["name"])}, "arguments": '
    return f'{json.dumps(start)} {arguments} "}}"'
