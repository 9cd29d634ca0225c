"""transformers' `generate_batch`, on the engine."""

from time import perf_counter
from typing import Any

from tqdm import tqdm
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from treespec.decode._request import Request
from treespec.hf._engine import Engine
from treespec.hf._options import read_seeds
from treespec.targets.exactness._refusals import USE_GENERATE, refuse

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
    """Its arguments and result, after `enable`'s `options`. transformers ignores other keywords."""
    batching, config = continuous_batching_config, generation_config or model.generation_config
    batching = batching or getattr(config, "continuous_batching_config", None)
    if getattr(batching, "return_logprobs", False):
        refuse("return_logprobs", f"the engine gives tokens alone, {USE_GENERATE}")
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
    engine._chunk *= 8  # Nobody is streaming, so full slots matter more than short pauses.
    settings = {"generation_config": generation_config, "num_return_sequences": 1}
    if limit := max_new_tokens or config.max_new_tokens:
        settings["max_new_tokens"] = limit
    outputs: dict[Request, GenerationOutput] = {}
    for at, (name, prompt) in enumerate(names):
        request = engine.add(prompt, seed=seeds and seeds[at] % 2**64, **settings)
        times: Any = [] if record_timestamps else None
        outputs[request] = GenerationOutput(name, list(prompt), request.tokens, timestamps=times)
    with tqdm(total=len(outputs), disable=not progress_bar, unit="request") as progress:
        while engine.busy:
            for request in engine.step():
                _note(outputs[request], request)
                progress.update(bool(request.finish_reason))
    engine._close()
    return {each.request_id: each for each in outputs.values()}


def _note(output: GenerationOutput, request: Request) -> None:
    now, began = perf_counter(), output.lifespan[0]
    output.lifespan = now if began < 0 else began, now
    if output.timestamps is not None:
        output.timestamps += [now] * (len(request.tokens) - len(output.timestamps))
    if request.error is not None:
        output.status, output.error = RequestStatus.FAILED, repr(request.error)
    elif request.finish_reason:
        output.status = RequestStatus.FINISHED
