"""The entry points: treespec's `generate`, and `tree_decoding` for ``custom_generate=``."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from treespec.core._shape import TreeShape
from treespec.core._topology import Topology
from treespec.decode._grammar import Matcher
from treespec.decode._protocols import BatchDrafter
from treespec.decode._request import Request
from treespec.decode._stats import Stats
from treespec.drafters._protocol import Drafter
from treespec.generation._call import Call, columns, padded
from treespec.generation._keywords import setting, stop_string_criteria
from treespec.generation._known_text import read_known_text
from treespec.generation._options import read_options, read_seeds
from treespec.generation._rules import Rules, prompts_of
from treespec.targets import _transformers
from treespec.targets._plain import PlainSteps
from treespec.targets._wrappers import more_compilations, unwrapped
from treespec.targets.exactness._refusals import check_cache_name, check_call, check_model, refuse

OTHER_LOOP = "transformers does not combine it with another decoding loop"


def generate(
    model: Any,
    input_ids: Any = None,
    generation_config: Any = None,
    *,
    drafter: Drafter | BatchDrafter | str | PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Returns what ``model.generate`` would for these arguments, from fewer forward passes.

    It also takes the keyword arguments of `tree_decoding`. It raises a ValueError for a model or an
    option that it cannot decode exactly.
    """
    with ExitStack() as cleanup:
        if options.get("streamer") is not None:
            options["streamer"] = EndsOnce(options["streamer"])
            cleanup.callback(options["streamer"].end)
        if generation_config is not None:
            options["generation_config"] = generation_config
        options = keywords_for_trees(model, options | {"drafter": drafter})
        if input_ids is None:
            return model.generate(**options)
        if isinstance(input_ids, torch.Tensor) and input_ids.is_floating_point():  # sound or images
            return model.generate(input_ids, **options)
        return model.generate(input_ids=input_ids, **options)


def keywords_for_trees(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords that make ``model.generate`` call `tree_decoding`."""
    check_model(unwrapped(model))
    for name in ("custom_generate", "assistant_tokenizer", "token_healing"):
        if setting(model, given, name):
            refuse(name, OTHER_LOOP)
    check_cache_name(setting(model, given, "cache_implementation"))
    options = given | stop_string_criteria(model, given)
    names = "drafter", "assistant_model", "stats", "grammar"
    held = _HeldOptions(*(options.pop(name, None) for name in names))
    return options | {"custom_generate": tree_decoding, "drafter": held}


class _Uncopied:
    """An object that `copy.deepcopy` returns as it is.

    For some models PEFT deep-copies a call's keywords, and the caller would never see what was
    written to a copy of its statistics or its streamer.
    """

    def __deepcopy__(self, _: object) -> Self:
        return self


@dataclass
class _HeldOptions(_Uncopied):
    """Carries options through ``model.generate`` uncopied, as the value of ``drafter=``.

    This also hides an assistant model from transformers, which may refuse one for a hybrid model.
    """

    drafter: Any
    assistant: Any
    stats: Any
    grammar: Any


class EndsOnce(_Uncopied):
    """Wraps a streamer, and ignores an `end` that repeats the previous one.

    Every place where a call can fail must end the streamer, or its reader would wait for ever. A
    `put` opens the stream again, because Whisper decodes long audio as several texts, and ends
    each.
    """

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._is_open = streamer, True

    def put(self, value: Any) -> None:
        self._is_open = True
        self._streamer.put(value)

    def end(self) -> None:
        if self._is_open:
            self._is_open = False
            self._streamer.end()


def tree_decoding(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    drafter: Drafter | BatchDrafter | str | PathLike[str] | None = None,
    nodes: int | None = None,
    shape: TreeShape | Topology | None = None,
    seed: int | Sequence[int] | None = None,
    prediction: Any = None,
    grammar: Matcher | Sequence[Matcher | None] | None = None,
    cuda_graph: bool | None = None,
    row_hooks: bool = False,
    stats: Stats | None = None,
    process_group: Any = None,
    inputs_tensor: torch.Tensor | None = None,
    **model_kwargs: Any,
) -> Any:
    """The decode loop, for ``custom_generate=`` in `model.generate` or a pipeline.

    The default drafter is a new `Merged`, or a `ModelDrafter` if ``assistant_model=`` is given. A
    name or path as `drafter` is passed to `load_drafter`. Each step picks its own width, unless
    `nodes` fixes the number of drafted tokens or `shape` fixes the whole tree.

    With `seed`, sampling runs on the device. `prediction` has tokens that the answer is expected to
    resemble, and `grammar` is an llguidance matcher that the answer must follow. Each of these
    three takes one value for the batch, or one for each request.

    `cuda_graph` is on by default on CUDA. A model with hooks gets drafts only with `row_hooks`,
    which declares that the hooks treat all rows alike. The call adds its counts and times to
    `stats`. `process_group` names the ranks that run one model together, if transformers did not
    shard the model itself. `inputs_tensor` is passed by transformers, not by the caller.
    """
    dropped = _transformers.dropped_arguments()
    with ExitStack() as cleanup:
        if dropped.get("streamer") is not None:
            cleanup.callback(dropped["streamer"].end)
        check_model(model)
        steps = PlainSteps(model, input_ids, generation_config, model_kwargs)
        seeds = read_seeds(seed, len(input_ids))
        rules = Rules(logits_processor, stopping_criteria, generation_config, seeds)
        check_call(steps, rules.max_length)
        if dropped.get("assistant_tokenizer") is not None:
            refuse("assistant_tokenizer", OTHER_LOOP)
        if dropped.get("synced_gpus") or _transformers.is_sharded_by_fsdp(model):
            refuse(
                "synced_gpus or FSDP",
                "ranks with different texts would run different numbers of passes",
            )
        assistant = dropped.get("assistant_model")
        if isinstance(drafter, _HeldOptions):
            assistant, stats, grammar = drafter.assistant, drafter.stats, drafter.grammar
            drafter = drafter.drafter
        options = read_options(
            model,
            drafter=drafter,
            assistant_model=assistant,
            nodes=nodes,
            shape=shape,
            cuda_graph=cuda_graph,
            row_hooks=row_hooks,
            stats=stats,
            process_group=process_group,
        )
        known = read_known_text(len(input_ids), prediction, grammar)
        cleanup.enter_context(more_compilations(model))
        call = Call(steps, rules.max_length, options)
        call.end_prefill(*call.read_prompts())
        prompts = prompts_of(steps, inputs_tensor)
        requests = rules.requests(input_ids, prompts, known, lockstep=call.needs_lockstep())
        _drain(call, requests, rules, dropped.get("streamer"))

    new = input_ids.new_tensor(padded(requests, rules.pad), dtype=torch.long)
    sequences, group = torch.cat([input_ids, new], 1), requests[0].group
    if not generation_config.return_dict_in_generate:
        return sequences
    kind = GenerateEncoderDecoderOutput if steps.is_encoder_decoder else GenerateDecoderOnlyOutput
    fields: Any = {"scores": group and group.scores, "logits": group and group.logits}
    fields |= {"sequences": sequences, _transformers.CACHE: steps.returned_cache()}
    return kind(**fields)


def _drain(call: Call, requests: list[Request], rules: Rules, streamer: Any) -> None:
    """Runs the requests to their ends, and streams the columns of plain decoding's output."""
    streamed = 0
    with closing(call.decode(requests, rules.pad)) as steps:
        for _ in steps:
            for request in requests:
                if request.error is not None:
                    raise request.error
            if rules.deadlines and call.options.ranks.agree(rules.is_late(call.prompts))[0]:
                end = columns(requests)  # Cut every request to the length of the slowest.
                for request in requests:
                    del request.tokens[end:]
                    request.end("length")
            while streamer is not None and streamed < columns(requests):
                column = [
                    r.tokens[streamed] if streamed < len(r.tokens) else rules.pad for r in requests
                ]
                streamer.put(torch.tensor(column, device="cpu"))
                streamed += 1
