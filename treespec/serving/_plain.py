"""Answers with the model's own `generate`, for models that the engine cannot run."""

from typing import Any

import torch
from torch import Tensor

from treespec.decode._request import Request, Sampling
from treespec.serving._checks import RequestError
from treespec.serving._model_thread import Listener
from treespec.serving._requests import Query


def plain_requests(
    query: Query,
    ids: list[int],
    keywords: dict[str, Any],
    generators: list[torch.Generator],
) -> list[Request]:
    if field := query.grammar_field or (query.logprobs is not None and "logprobs"):
        raise RequestError(field, "needs treespec's engine, which cannot run this model")
    limit, ends = keywords["max_new_tokens"], {*(keywords["eos_token_id"] or ())}
    return [
        Request(prompt=ids, limit=limit, end_tokens=ends, sampling=Sampling(generator=each))
        for each in generators
    ]


def decode_plainly(
    model: Any, request: Request, keywords: dict[str, Any], listen: Listener
) -> None:
    """Decodes one request with `model.generate`, and calls `listen` as its tokens arrive.

    Decoding stops early if another thread ends the request. With beam search, the tokens are known
    and reported only at the end.
    """
    assert request.sampling.generator is not None
    torch.manual_seed(request.sampling.generator.initial_seed())
    ids = torch.tensor([request.prompt], device=model.device)
    start = 1 if model.config.is_encoder_decoder else ids.shape[1]

    def after_each_token(text: Tensor, *_: Any, **__: Any) -> Tensor:
        if len(text) == 1:
            request.tokens += text[0, start + len(request.tokens) :].tolist()
            listen(request)
        return text.new_full([len(text)], bool(request.finish_reason), dtype=torch.bool)

    text_alone = {"generation_mode": "text"} if hasattr(model, "has_talker") else {}
    try:
        found = model.generate(
            input_ids=ids, **keywords, **text_alone, stopping_criteria=[after_each_token]
        )
        request.tokens += found[0, start + len(request.tokens) :].tolist()
        request.end(request.reason_to_end() or "stop")
    except Exception as error:
        request.end("error", error)
    listen(request)
