"""Checking by its logits that a model takes trees or chains, since some silently ignore a mask.

The probe runs two small steps through the real target, and compares their logits with those of
plain decoding on the same tokens. It runs once for each setup, in float32 and without the user's
hooks. Foreign code is also probed at the call's real lengths.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.decode._chains import chain_parents
from treespec.decode._devices import HOST
from treespec.decode._protocols import UNBOUNDED, Output, Target
from treespec.decode._slots import Slots
from treespec.decode._workspace import Workspace
from treespec.targets import _transformers
from treespec.targets._attention import Attention
from treespec.targets._cache import cache_layers
from treespec.targets._chain import ChainTarget
from treespec.targets._fingerprint import settings_of
from treespec.targets._hooks import has_request_hooks, has_wrapped_forward, without_user_hooks
from treespec.targets._models import Obstacle, device_of, position_limit, text_config
from treespec.targets._plain import PlainSteps
from treespec.targets._records import record_of
from treespec.targets._row_inputs import read_row_inputs, takes_positions
from treespec.targets._shortcuts import Shortcuts
from treespec.targets._tree import TreeTarget
from treespec.targets._wrappers import has_own_inputs
from treespec.targets.exactness._float32 import in_float32, without_quantisation
from treespec.targets.exactness._lengths import Lengths, lengthened, lengths_to_probe
from treespec.targets.exactness._obstacles import check_chains, check_trees, unseen_windows
from treespec.targets.exactness._quantised import quantised_layers

# The model types that are known to take trees, and need no probe unless they have been modified.
KNOWN = {"gemma2", "gemma3_text", "gpt2", "llama", "mistral", "qwen2", "qwen3"}
# The files of the other modules that those may have.
ROW_WISE = (
    *(f"torch.nn.modules.{each}" for each in ("activation", "container", "dropout", "linear")),
    *("torch.nn.modules.normalization", "torch.nn.modules.sparse"),
    *("transformers.activations", "transformers.pytorch_utils"),
)
PROMPT, PADDING, LONGEST_WINDOW, FAR_SLOT = 5, 2, 1024, 2**20
NEGLIGIBLE = 1e-4  # an error this small, relative to the spread of the logits, passes
# The tree is wide and shallow, so the cache indices on `PATH` are far from its positions.
PARENTS = [0] * 12 + [11, 12]
PATH = [0, 11, 12, 13]


def probe(call: PlainSteps, attention: type[Attention] | None) -> None:
    """Raises `Obstacle` unless trees with `attention` are exact for calls like this one.

    If `attention` is None, it checks chains instead. It may run before the call's prefill.
    """
    model, verdict = call.model, call.shortcuts.verdict
    if attention and _is_known(call, attention):
        return
    setup = (
        attention,
        _transformers.attention_name(text_config(model)),
        _transformers.has_hub_kernels(model),
        # Foreign code may read any setting.
        _layer_indices(model) if verdict.is_stock else (verdict.key, settings_of(model)),
        has_wrapped_forward(model),
        frozenset(map(type, model.modules())),
        model.training,
        _uses_checkpointing(model),
        has_request_hooks(model) and len(call.text),
        has_own_inputs(model),
        call.uncached,
        call.mask is None,
        _was_made_without_config(call.cache),
    )
    if fault := _remembered(call, attention, setup, None):
        raise Obstacle(fault)
    if verdict.is_stock:
        return
    for lengths in lengths_to_probe(call):
        if not (fault := _remembered(call, attention, setup, lengths)):
            is_enough = lengths.longest >= lengths.wanted
            call.checked = range(lengths.shortest, UNBOUNDED if is_enough else lengths.longest)
            return
    raise Obstacle(f"{verdict} is not the library's own, and at this call's lengths {fault}")


def _remembered(
    call: PlainSteps, attention: type[Attention] | None, setup: Any, lengths: Lengths | None
) -> str:
    results, key = record_of(call.model).probe_results, (setup, lengths and lengths[:2])
    if key not in results:
        # The verdict keeps the foreign objects alive, so that no other takes their identity.
        results[key] = _fault(call, attention, lengths), call.shortcuts.verdict
    return str(results[key][0])


def _is_known(call: PlainSteps, attention: type[Attention]) -> bool:
    model, config, shortcuts = call.model, call.model.config, call.shortcuts
    if not shortcuts.verdict.is_stock or has_own_inputs(model) or _uses_checkpointing(model):
        return False
    if shortcuts.cpu_model is not None:  # Its description has been checked.
        return True
    is_causal = getattr(config, "is_causal", True) and not getattr(
        config, "use_bidirectional_attention", False
    )
    kinds = set(map(type, model.modules())) - set(map(type, quantised_layers(model).values()))
    return (
        is_causal
        and config.model_type in KNOWN
        # Any other module may treat rows differently by their index.
        and all(each.__module__ in (type(model).__module__, *ROW_WISE) for each in kinds)
        and sorted(set(_layer_indices(model))) == list(range(config.num_hidden_layers))
        and not has_wrapped_forward(model)
        and not (attention.packs and getattr(config, "reorder_and_upcast_attn", False))
    )


def _layer_indices(model: Any) -> tuple[Any, ...]:
    modules = (each for _, each in model.named_modules(remove_duplicate=False))
    return tuple(each.layer_idx for each in modules if "layer_idx" in vars(each))


def _uses_checkpointing(model: Any) -> bool:
    """Whether gradient checkpointing is active, under which some models drop their cache."""
    return bool(model.training) and _transformers.recomputes_activations(model)


def _was_made_without_config(cache: Any) -> bool:
    return getattr(cache, "layer_class_to_replicate", None) is not None


class _Errors(NamedTuple):
    found: float  # the distance of the logits from plain decoding's
    rounding: float = 0  # the distance between two plain ways to compute them


def _fault(
    call: PlainSteps, attention: type[Attention] | None, lengths: Lengths | None = None
) -> str:
    """Runs the probe. Returns what went wrong, or "" if the logits agree."""
    what, call = "tree" if attention else "chain", copy.copy(call)
    call.model = model = without_quantisation(without_user_hooks(call.model))
    call.shortcuts = Shortcuts(model)
    try:
        # Random matrices may amplify rounding where the model's own do not.
        for narrows in True, False:
            with _rotary_state_kept(model), torch.no_grad(), in_float32(model, narrows=narrows):
                errors = _compare(call, attention, lengths)
            if errors.rounding < NEGLIGIBLE:
                break
    except torch.OutOfMemoryError:
        if lengths is None:
            raise
        return "it cannot be checked for want of memory"
    except Obstacle as obstacle:
        return str(obstacle)
    except Exception as failure:  # Models fail in many ways.
        return f"it fails on a {what} ({type(failure).__name__}: {failure!s:.200})"
    # The allowance is capped. A model that exceeds the cap is either not causal, or amplifies
    # rounding so much that its text would not be reproducible.
    if not errors.found < max(NEGLIGIBLE, 4 * min(errors.rounding, NEGLIGIBLE)):
        return f"its logits for a {what} differ from plain decoding's, by {errors.found:.2%}"
    return ""


@contextmanager
def _rotary_state_kept(model: Any) -> Iterator[None]:
    """Restores the state of the rotary embeddings afterwards.

    Dynamic RoPE remembers the longest text so far, and the probe's short text would reset that.
    """
    rotaries = [each for each in model.modules() if hasattr(each, "rope_type")]
    saved = [(part, dict(part)) for each in rotaries for part in (vars(each), each._buffers)]
    try:
        yield
    finally:
        for part, earlier in saved:
            for name in part.keys() - earlier.keys():
                del part[name]
            part.update(earlier)


def _compare(
    call: PlainSteps, attention: type[Attention] | None, lengths: Lengths | None
) -> _Errors:
    model = call.model
    windows = [each for each in unseen_windows(model, _new_cache(call)) if each <= LONGEST_WINDOW]
    length = max(1, min(max([PROMPT, *windows]), position_limit(model) - len(PARENTS) - 2))
    # An encoder's outputs, and a hook's settings, are for the call's own number of requests.
    batch = len(call.text) if call.prefix or has_request_hooks(model) else 2
    size = batch, length + len(PARENTS)
    text = np.random.default_rng(0).integers(text_config(model).vocab_size, size=size)
    prompt, rows = torch.tensor(text, device=device_of(model)).split([length, len(PARENTS)], 1)

    together = _similar_call(call, prompt, cached=True)
    if lengths is None:
        plain = [_similar_call(call, prompt, cached=not call.uncached)]
    else:
        together, *plain = lengthened(together, lengths, partial(_new_cache, call))
    found, depths = _two_steps(together, rows, attention, call.shortcuts)
    parts = zip(plain, rows.chunk(len(plain)), strict=True)
    path = torch.cat([_plain_path(*each) for each in parts])
    error = _distance(found, torch.cat([path, path[range(batch), depths][:, None]], 1))
    if error < NEGLIGIBLE or lengths is not None:
        return _Errors(error, NEGLIGIBLE / 2 * (lengths is not None))
    whole = _similar_call(call, torch.cat([prompt, rows[:, PATH[:-1]]], 1), cached=True)
    return _Errors(error, _distance(whole.prefill().logits, path[:, -2:-1]))


def _plain_path(steps: PlainSteps, rows: Tensor) -> Tensor:
    """Returns the logits after each row of `PATH`, from one pass for each."""
    logits = []
    steps.prefill()
    for row in PATH:
        logits.append(steps.run(rows[:, [row]])[0].float())
        steps.extend(rows[:, [row]])
    return torch.cat(logits, 1)


def _distance(found: Tensor, expected: Tensor) -> float:
    """Returns the distance between two sets of logits, relative to the spread of `expected`.

    Tokens that the model rules out with a huge negative logit are ignored.
    """
    usable = expected.abs() < 1e6
    found, expected = found.float().where(usable, 0), expected.where(usable, 0)
    return float((found - expected).norm() / (expected - expected.mean(-1, keepdim=True)).norm())


def _new_cache(call: PlainSteps) -> Any:
    return DynamicCache(config=None if _was_made_without_config(call.cache) else call.model.config)


def _similar_call(call: PlainSteps, prompt: Tensor, *, cached: bool) -> PlainSteps:
    """Returns a call with the settings of `call`, on another prompt.

    If `call` has an attention mask, the last request of the new call is padded.
    """
    model, config, cache = call.model, copy.copy(call.config), _new_cache(call)
    config.prefill_chunk_size = None
    inputs: dict[str, Any] = {
        "use_cache": not call.uncached,
        **_transformers.last_logits_only(model),
    }
    if call.prefix:
        cache = EncoderDecoderCache(cache, DynamicCache())
        inputs |= {name: call.inputs.get(name) for name in ("encoder_outputs", "attention_mask")}
    else:
        mask = torch.ones_like(prompt)
        if call.mask is not None:
            mask[-1, : min(PADDING, prompt.shape[1] - 1)] = 0
            inputs["attention_mask"] = mask
        if takes_positions(model):
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    steps = PlainSteps(model, prompt, config, inputs)
    if not call.uncached:
        steps.inputs[steps.keyword] = cache
    elif cached:
        steps.add_cache()
    return steps


def _two_steps(
    steps: PlainSteps, rows: Tensor, attention: type[Attention] | None, shortcuts: Shortcuts
) -> tuple[Tensor, list[int]]:
    """Verifies a tree or chain, commits a prefix of `PATH`, and verifies the next token.

    Returns the logits along `PATH` followed by those of that token, and the number of rows that
    each request committed.
    """
    steps.prefill()
    model, batch, length = steps.model, len(rows), steps.cached_length()
    if not steps.next_inputs()[1]:
        raise Obstacle("it reads its whole text at every step")
    slots = Slots(Workspace(HOST), batch)
    slots.past[:], slots.remaining[:] = length, len(PARENTS)
    target: TreeTarget | ChainTarget
    if attention:
        check_trees(model, steps.cache, takes_positions(model))
        inputs, dtype = read_row_inputs(steps), torch.promote_types(model.dtype, torch.float32)
        target = _WithFullCache(shortcuts, attention, slots, steps.cache, inputs, dtype=dtype)
        target.admit(slice(batch), steps.cache, length, inputs).take()
        tokens, parents, path, counts = rows, PARENTS, PATH, [3] + [2] * (batch - 1)
    else:
        check_chains(model, steps.cache)
        target = ChainTarget(steps, length, drafts=bool(cache_layers(steps.cache)))
        tokens, parents, path, counts = rows[:, PATH], [0, 0, 1, 2], [0, 1, 2, 3], [2] * batch
        target.take()
    tree = Tree(tokens.to(HOST), [parents] * batch)
    first, state = _verify(target, tree, slots), slots.state
    logits = first.logits[:, path].clone()
    kept = [path[:count] + [-1] * (tree.width - count) for count in counts]
    target.commit(Accepted(kept, tree.tokens.tolist(), counts).to(state.root), first, state)
    slots.past += counts

    # The first request has fewer rows than the others, so that packing them matters.
    following = rows[:, PATH].to(HOST)[range(batch), counts][:, None].repeat(1, 2)
    sizes = state.past.new_tensor([1] + [2] * (batch - 1))
    second = _verify(target, Tree(following, chain_parents(sizes, 2)), slots)
    return torch.cat([logits, second.logits[:, :1]], 1), counts


def _verify(target: Target, tree: Tree, slots: Slots) -> Output:
    target.reserve(slots.past, slots.remaining > 0, tree.width)
    rows = int(tree.sizes.sum()) if target.packs else tree.tokens.numel()
    return target.verify(tree, slots.upload(), rows)


class _WithFullCache(TreeTarget):
    """Reports a nearly full cache to the model.

    This exposes a model that derives positions from the cache's length, and so would go wrong only
    late in a long text.
    """

    def _length_to_report(self, *arguments: Any) -> Any:
        reported = super()._length_to_report(*arguments)
        far = min(self.limit, FAR_SLOT) - len(PARENTS) - 2
        return reported if self.scales_by_slot else reported * 0 + far
