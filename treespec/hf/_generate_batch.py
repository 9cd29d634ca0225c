"""transformers' `generate_batch`, on the engine."""

import warnings
from contextlib import closing
from time import perf_counter
from typing import Any

from tqdm import tqdm
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from treespec.decode._request import Request
from treespec.engine._engine import Engine
from treespec.engine._jobs import settings_in
from treespec.generation._options import read_seeds
from treespec.targets._models import position_limit
from treespec.targets.exactness._refusals import USE_GENERATE, Refusal, refuse

MAX_BATCH = 32


def generate_batch(
    model: Any,
    options: dict[str, Any],
    inputs: list[list[int]],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    persistent_manager: bool = False,
    warmup: bool = True,
    max_new_tokens: int | None = None,
    **ignored: Any,
) -> dict[str, GenerationOutput]:
    """Implements transformers' `generate_batch`, with the same arguments and result.

    `options` are those given to `enable`. Other keywords are ignored, as transformers ignores them.
    """
    batching, config = continuous_batching_config, generation_config or model.generation_config
    batching = batching or getattr(config, "continuous_batching_config", None)
    if getattr(batching, "return_logprobs", False):
        reason = "the engine keeps log-probabilities only from before the logits processors"
        refuse("return_logprobs", f"{reason}, {USE_GENERATE}")
    copies, options = config.num_return_sequences or 1, dict(options)
    names = [
        (f"req_{at}{suffix}", prompt)
        for at, prompt in enumerate(inputs)
        for suffix in [*(f"__child#{child}" for child in range(copies - 1)), ""]
    ]
    seed = options.pop("seed", None)
    seeds = read_seeds(getattr(batching, "seed", None) if seed is None else seed, len(names))
    most = getattr(batching, "max_requests_per_batch", None) or MAX_BATCH
    engine = Engine(model, max_batch=max(1, min(most, len(names))), **options)
    engine.weights_may_change = False
    engine.chunk *= 8  # Nothing is streamed, so full slots matter more than short pauses.
    settings = _settings(model, config, max_new_tokens)
    cache_key = getattr(batching, "allow_block_sharing", True) or None
    outputs = {
        name: GenerationOutput(name, list(prompt), timestamps=[] if record_timestamps else None)
        for name, prompt in names
    }
    running: dict[Request, GenerationOutput] = {}
    for at, output in enumerate(outputs.values()):
        if settings["max_new_tokens"] == 0:
            output.status = RequestStatus.FINISHED
            continue
        try:
            own_seed = seeds and seeds[at] % 2**64
            request = engine.add(output.prompt_ids, cache_key=cache_key, seed=own_seed, **settings)
        except Refusal:
            raise
        except ValueError as error:  # The other prompts still get their answers.
            _fail(output, error)
        else:
            running[request], output.generated_tokens = output, request.tokens
    progress = tqdm(total=len(running), disable=not progress_bar, unit="request")
    with progress, closing(engine):
        while engine.busy:
            for request in engine.step():
                _update_output(running[request], request)
                progress.update(bool(request.finish_reason))
    return outputs


def _settings(model: Any, config: Any, max_new_tokens: int | None) -> dict[str, Any]:
    """Returns the keywords that give a request the defaults of transformers' `generate_batch`.

    Unlike `generate`, that method ignores the model's own `generation_config` if it is given
    another, has no default top-k, and runs until an EOS token if no limit is set.
    """
    unset = (name for name in settings_in(model.generation_config) if not name.endswith("token_id"))
    settings = dict.fromkeys([*unset, "top_k"]) | settings_in(config)
    ends = config.eos_token_id
    limit = config.max_new_tokens if max_new_tokens is None else max_new_tokens
    return settings | {
        "eos_token_id": getattr(model.config, "eos_token_id", None) if ends is None else ends,
        "max_new_tokens": limit,
        "max_length": position_limit(model) if limit is None else None,
        "num_beams": 1,
        "num_return_sequences": 1,
        **dict.fromkeys(("return_dict_in_generate", "output_scores", "output_logits"), False),
    }


def _fail(output: GenerationOutput, error: BaseException) -> None:
    output.status, output.error = RequestStatus.FAILED, repr(error)
    warnings.warn(f"request {output.request_id} failed: {error}", RuntimeWarning, stacklevel=2)


def _update_output(output: GenerationOutput, request: Request) -> None:
    now, began = perf_counter(), output.lifespan[0]
    output.lifespan = now if began < 0 else began, now
    if output.timestamps is not None:
        output.timestamps += [now] * (len(request.tokens) - len(output.timestamps))
    if request.error is not None:
        _fail(output, request.error)
    elif request.finish_reason:
        output.status = RequestStatus.FINISHED
