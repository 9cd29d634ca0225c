"""Decoding one input plainly and through trees, and comparing all that comes out."""

from functools import partial

import torch
import transformers as hf

from tests.hf import tiny
from tests.hf.replay import Kernel
from tests.hf.tiny import BATCH, PROMPT, Oracle, Recorder
from treespec import Tree
from treespec.hf import Stats, generate
from treespec.targets._models import device_of
from treespec.targets._transformers import CACHE

INPUTS = {"single": {"input_ids": PROMPT}, "batch": BATCH}


class Counting(hf.LogitsProcessor):
    """A processor that keeps state and mixes a batch's rows, so its result is right only if it gets
    exactly the calls that plain decoding makes.
    """

    def __init__(self):
        self.calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        scores[:, (self.calls + int(input_ids[:, -1].sum())) % tiny.VOCABULARY] += 2
        return scores


class StopOnSum(hf.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return input_ids[:, -3:].sum(1) % 11 == 0


OPTIONS = {
    "greedy": dict,
    "end tokens": lambda: {"eos_token_id": [13, 17], "min_new_tokens": 3},
    "penalties": lambda: {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "eos_token_id": 17},
    "word rules": lambda: {
        "bad_words_ids": [[4], [5, 9]],
        "forced_eos_token_id": 2,
        "suppress_tokens": [7],
    },
    "own processor": lambda: {"logits_processor": [Counting()], "eos_token_id": 17},
    "own criterion": lambda: {"stopping_criteria": [StopOnSum()], "eos_token_id": 17},
    "own criterion, no end token": lambda: {"stopping_criteria": [StopOnSum()]},
    "allowed tokens": lambda: {"prefix_allowed_tokens_fn": lambda row, text: range(row + 1, 20, 2)},
    "stop strings": lambda: {
        "stop_strings": ["n", "fi"],
        "tokenizer": tiny.tokenizer(),
        "eos_token_id": 17,
    },
    "scores": lambda: {
        "output_scores": True,
        "output_logits": True,
        "eos_token_id": 17,
        "repetition_penalty": 1.2,
    },
    "chunked prefill": lambda: {"prefill_chunk_size": 4},
}


def contents(cache):
    """Each layer's type, and all that it holds."""
    if isinstance(cache, hf.EncoderDecoderCache):
        return contents(cache.self_attention_cache) + contents(cache.cross_attention_cache)
    names = [
        "keys",
        "values",
        "conv_states",
        "recurrent_states",
        "cumulative_length_linear",
        "record_past",
    ]
    found = []
    for layer in getattr(cache, "layers", ()):
        held = {name: getattr(layer, name, None) for name in names}
        held["length"] = None if held["keys"] is None else int(layer.get_seq_length())
        found.append((type(layer), held))
    return found


def assert_same_cache(found, expected, atol=1e-3):
    for own, plain in zip(contents(found), contents(expected), strict=True):
        assert own[0] is plain[0]
        torch.testing.assert_close(own[1], plain[1], atol=atol, rtol=0)


def clear_padding(output, mask):
    """Clears the cache's padding slots: no row reads them, and attention functions differ there."""
    mask = torch.nn.functional.pad(
        mask, (0, output.sequences.shape[1] - 1 - mask.shape[1]), value=1
    )
    for layer in getattr(output.get(CACHE), "layers", ()):
        if isinstance(layer, hf.DynamicLayer) and layer.get_seq_length() == mask.shape[1]:
            for name in ("keys", "values"):
                states = getattr(layer, name)
                if states.ndim == 4 and len(states) == len(mask):
                    setattr(layer, name, states * mask[:, None, -states.shape[2] :, None])


def assert_same_output(found, expected, atol=1e-3):
    assert torch.equal(found.sequences, expected.sequences)
    assert (type(found), found.keys()) == (type(expected), expected.keys())
    for name in ("scores", "logits"):
        torch.testing.assert_close(found.get(name), expected.get(name), atol=atol, rtol=0)
    assert_same_cache(found.get(CACHE), expected.get(CACHE), atol)


def compare(model, inputs, options=dict, new_tokens=30, make=None, atol=1e-3, drafts=True, **own):
    """Decodes plainly and through trees, and returns the statistics and the drafter.

    Equal outputs prove little if nothing was drafted. So a drafted token must be accepted, unless
    the test passes `drafts=False`.
    """
    outputs, streams, stats, drafter = [], [], Stats(), None
    inputs = {name: each.to(device_of(model)) for name, each in inputs.items()}
    for decode in (model.generate, partial(generate, model)):
        torch.manual_seed(1)
        streams.append(Recorder())
        given = {
            "max_new_tokens": new_tokens,
            "return_dict_in_generate": True,
            **inputs,
            **options(),
        }
        if outputs:
            texts = outputs[0].sequences[:, len(streams[0].calls[0][0]) :]
            drafter = make(texts) if make else None
            given |= {"drafter": drafter, "stats": stats, **own}
        outputs.append(decode(streamer=streams[-1], **given))
        if model.config._attn_implementation == "eager" and "attention_mask" in inputs:
            clear_padding(outputs[-1], inputs["attention_mask"])
    assert_same_output(outputs[1], outputs[0], atol)
    assert streams[0].calls == streams[1].calls
    assert stats.drafted or not drafts or stats.passes <= 2  # Two tokens leave nothing to draft.
    return stats, drafter


def hedging(texts):
    return Oracle(texts, spine=False, hedge=True, depths=(4, 1, 7))


class BatchOracle:
    """A BatchDrafter that hides each known token behind a wrong sibling.

    It also measures how far the hidden states that it is given are from the model's own.
    """

    layers = (0, -1)

    def __init__(self, model, texts, depth=3):
        self.model, self.depth = model, depth
        self.texts = torch.nn.functional.pad(texts, (0, depth + 1))

    def prefill(self, tokens, output, state):
        self.emitted, self.error = torch.ones_like(state.root), torch.zeros_like(state.root).float()
        self.check(tokens, output, slice(-1, None), torch.ones_like(tokens, dtype=torch.bool))

    def propose(self, state, *, out):
        rows = torch.arange(out.width, device=state.root.device)
        depths = ((rows + 1) // 2).clamp(max=self.depth)
        tokens = self.texts.gather(1, self.emitted[:, None] - 1 + depths)
        tokens = (tokens + rows % 2) % tiny.VOCABULARY
        parents = torch.where(rows <= 2 * self.depth, (2 * depths - 2).clamp(min=0), rows)
        Kernel(Tree.assign)(out, tokens, parents.expand_as(tokens))
        return torch.full_like(tokens, -0.1, dtype=torch.float32)

    def commit(self, tree, accepted, output, state):
        rows = torch.arange(tree.width, device=state.root.device)
        real = (rows < tree.sizes[:, None]) & (state.remaining > 0)[:, None]
        self.check(tree.tokens, output, slice(None), real)
        self.emitted += accepted.counts

    def check(self, tokens, output, scored, real):
        first, last = output.hidden_states
        embedded = first - self.model.get_input_embeddings()(tokens)
        projected = output.logits - self.model.lm_head(last[:, scored])
        for gaps, counted in (embedded, real), (projected, real[:, scored]):
            self.error += gaps.abs().amax(-1).masked_fill(~counted, 0).amax(-1)
