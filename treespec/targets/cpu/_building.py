"""Writing a stock model's pass as a `Program`, from its `Family` and its modules' attributes."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

from treespec.cpu import _kernels
from treespec.cpu._four_bits import FourBits
from treespec.cpu._program import Program, Unsupported, Value
from treespec.targets import _transformers
from treespec.targets.cpu._families import Family

ACTIVATIONS: dict[type, int] = {
    activations.FastGELUActivation: _kernels.GELU_TANH,
    activations.NewGELUActivation: _kernels.GELU_TANH,
    activations.SiLUActivation: _kernels.SILU,
    nn.SiLU: _kernels.SILU,
}
EMBEDDINGS, LOGITS = "embeddings", "logits"  # the names of two registers


def need(condition: Any, what: str) -> None:
    if not condition:
        raise Unsupported(what)


def number(value: Any) -> float:
    need(type(value) in (int, float), "a setting that is not a number")
    return float(value)


class Pass:
    """A model's program, with what a caller must give it for each run.

    It raises `Unsupported` for a module that is not the one that the family has in that place.
    """

    def __init__(
        self,
        model: Any,
        family: Family,
        layers: Sequence[int],
        *,
        embeds: bool = True,
        stand_ins: Sequence[FourBits] | None = None,
    ) -> None:
        """It gives the hidden states at `layers`. Unless it `embeds`, it is given embeddings.

        `stand_ins` take the places of the `matrices`, in their order.
        """
        # For each large weight: its module's dict that holds it, and its name there.
        self.matrices: list[tuple[dict[str, Tensor], str]] = []
        self._stand_ins = None if stand_ins is None else iter(stand_ins)
        self.program, self.family, self.config = Program(), family, model.config
        self._file, decoder = type(model).__module__, model.model
        self._expect(decoder, "Model")
        self.rotary = self._expect(decoder.rotary_emb, "RotaryEmbedding")
        self.windows: dict[int, int | None] = {}  # by the index of each layer with attention
        self.sizes: dict[int, tuple[int, int]] = {}  # its KV heads, and their size
        self.recurrent: dict[int, tuple[tuple[int, ...], ...]] = {}  # its two states' shapes
        self.rotations: dict[str, tuple[Value, Value]] = {}  # by the type of layer, or ""
        self.dtype = decoder.embed_tokens.weight.dtype
        need(getattr(self.config, "is_causal", True), "a mask that is not causal")
        need(not getattr(self.config, "use_bidirectional_attention", False), "a two-way mask")

        blocks = list(decoder.layers)
        need(len(blocks) == self.config.num_hidden_layers, "layers that the config leaves out")
        is_early = any(isinstance(each, _transformers.BeforeFinalNorm) for each in layers)
        self._states = [range(len(blocks) + 1)[each] for each in layers]
        hidden = self._embed(decoder, embeds)
        for index, block in enumerate(blocks):
            self._note(index, hidden)
            hidden = self._layer(index, self._expect(block, "DecoderLayer"), hidden)
        if len(blocks) in self._states:
            self._note(
                len(blocks), hidden if is_early else self._norm(decoder.norm, hidden, "last")
            )
        self._unembed(
            model, self._norm(decoder.norm, self.program.select(hidden, "scored"), "last")
        )

    def angles(self, positions: Tensor) -> dict[Hashable, Tensor]:
        """The registers of cosines and sines, from the model's own rotary embedding.

        A pass with stand-ins only guesses. It takes the frequencies as they are, where the model
        would adapt them to the positions and remember that.
        """
        forward: Callable[..., Any] = self.rotary.forward
        if self._stand_ins is not None:
            forward = partial(unwrap(type(self.rotary).forward), self.rotary)
        if positions.ndim == 3 and len(positions) == 4:  # The first axis is only for the mask.
            positions = positions[1:]
        like = positions.new_empty(0, dtype=self.dtype)
        return {
            (which, kind): values.float()
            for kind in self.rotations
            for which, values in enumerate(forward(like, positions, *[kind] * bool(kind)))
        }

    def run(
        self, rows: int, tokens: Any, scored: Any, given: dict[Hashable, Any], *caches: Any
    ) -> list[Tensor]:
        """As `Program.run`. Returns the scored rows' logits, and then all rows' hidden states."""
        shapes: dict[Hashable, tuple[int, int]] = {LOGITS: (len(scored), self.vocabulary)}
        shapes |= {("state", at): (rows, self.size) for at in range(len(self._states))}
        results = {k: torch.empty(v, dtype=self.dtype, device="cpu") for k, v in shapes.items()}
        self.program.run(rows, tokens, scored, given | results, *caches)
        return list(results.values())

    def _expect(self, module: Any, role: str) -> Any:
        kind = type(module)
        need(kind.__module__ == self._file and kind.__name__.endswith(role), f"another {role}")
        need(vars(module).get("config", self.config) is self.config, "a module with its own config")
        return module

    def _matrix(self, module: Any, name: str = "weight") -> Any:
        weight, holders = getattr(module, name), (module._parameters, module._buffers)
        self.matrices.append((next((each for each in holders if name in each), vars(module)), name))
        if self._stand_ins is None:
            return weight
        found = next(self._stand_ins, None)
        need(found is not None and found.shape == weight.shape, "a stand-in of another shape")
        return found

    def _note(self, index: int, hidden: Value) -> None:
        for at in (at for at, each in enumerate(self._states) if each == index):
            self.program.scale(hidden, 1, ("state", at))

    def _embed(self, decoder: Any, embeds: bool) -> Value:
        table, factor = decoder.embed_tokens, 1.0
        if embeds and type(table) is not nn.Embedding:
            factor = float(self._expect(table, "ScaledWordEmbedding").embed_scale.to(self.dtype))
        need(table.max_norm is None, "embeddings with a limit on their norm")
        if self.family.has_multipliers:
            factor *= number(decoder.embedding_multiplier)
        hidden = self.program.embed(table.weight, EMBEDDINGS)
        self.size, self.tokens = hidden.width, len(table.weight)
        return self.program.scale(hidden, factor, "hidden")

    def _unembed(self, model: Any, hidden: Value) -> None:
        (logits,) = self._linear(hidden, {LOGITS: model.lm_head})
        self.vocabulary, program = logits.width, self.program
        if self.family.has_multipliers:
            program.scale(logits, number(self.config.logits_scaling), LOGITS, divides=True)
        if self.family.caps_logits and (cap := self.config.final_logit_softcapping) is not None:
            program.scale(logits, number(cap), LOGITS, divides=True)
            program.activate(_kernels.TANH, logits, None, LOGITS)
            program.scale(logits, cap, LOGITS)

    def _layer(self, index: int, layer: Any, hidden: Value) -> Value:
        is_recurrent = getattr(layer, "block_type", None) == "linear_attention"
        need(self.family.gates_attention or not is_recurrent, "a recurrent layer")
        mixer = layer.linear_attn if is_recurrent else layer.self_attn
        need(mixer.layer_idx == index, "a layer that uses another's cache")
        factor = number(layer.residual_multiplier) if self.family.has_multipliers else 1
        if self.family.is_fused:
            dropouts = layer.resid_attn_dropout, layer.resid_mlp_dropout
            need({*map(type, dropouts)} <= {nn.Dropout, nn.Identity}, "another dropout")
        mix = partial(self._delta_net if is_recurrent else self._attention, index, mixer)
        names = self.family.norms
        for part, (before, after) in (mix, names[:2]), (partial(self._mlp, layer.mlp), names[2:]):
            result = part(
                self._norm(getattr(layer, before), hidden, "normed") if before else hidden
            )
            result = self._norm(getattr(layer, after), result, "result") if after else result
            hidden = self.program.add(hidden, result, factor, "hidden")
        return hidden

    def _norm(self, norm: Any, x: Value, out: Hashable) -> Value:
        offset = self.family.norm_offset
        epsilon = getattr(self._expect(norm, "RMSNorm"), "eps" if offset else "variance_epsilon")
        need(offset or norm.weight.dtype == self.dtype, "a norm that changes the dtype")
        return self.program.normalise(x, norm.weight, number(epsilon), offset, out)

    def _linear(self, x: Value, layers: dict[Hashable, Any]) -> list[Value]:
        """Multiplies `x` by each of `layers`, into the register that it is named by."""
        program, adapters = self.program, {out: _adapters(each) for out, each in layers.items()}
        bases = {out: getattr(each, "base_layer", each) for out, each in layers.items()}
        need({*map(type, bases.values())} == {nn.Linear}, "another linear layer")
        products = [(self._matrix(each), each.bias, out) for out, each in bases.items()]
        results = dict(zip(layers, program.multiply(x, products), strict=True))
        for out, result in results.items():
            for down, up, factor in adapters[out]:
                cast = program.scale(x, 1, "cast", like=down.weight)
                (narrow,) = program.multiply(cast, [(down.weight, down.bias, "narrow")])
                (change,) = program.multiply(narrow, [(up.weight, up.bias, "change")])
                program.add(result, change, factor, out)
        return list(results.values())

    def _attention(self, index: int, module: Any, x: Value) -> Value:
        family, program = self.family, self.program
        size, gate = self._expect(module, "Attention").head_dim, None
        need(module.is_causal is True, "attention that is not causal")
        if family.is_fused:
            (fused,) = self._linear(x, {"fused": module.qkv_proj})
            queries, keys = (
                self.config.num_attention_heads * size,
                module.num_key_value_heads * size,
            )
            spans = (queries, 0), (keys, queries), (fused.width - queries - keys, queries + keys)
            q, k, v = (fused.heads(width, start, 1) for width, start in spans)
        else:
            q, k, v = self._linear(x, {each: getattr(module, f"{each}_proj") for each in "qkv"})
        if family.query_norm == "all heads":
            q, k = self._norm(module.q_norm, q, "q"), self._norm(module.k_norm, k, "k")
        if family.gates_attention:
            q, gate = (q.heads(size, start, stride=2 * size) for start in (0, size))
        q, k, v = q if gate else q.heads(size), k.heads(size), v.heads(size)
        need(q.width == module.num_key_value_groups * k.width, "other groups of heads")
        if family.query_norm == "each head":
            q, k = self._norm(module.q_norm, q, "normed q"), self._norm(module.k_norm, k, "k")
        if not family.skips_rope or module.use_rope:
            angles = self._rotation(index)
            q, k = program.rotate(q, *angles, "rotated q"), program.rotate(k, *angles, "rotated k")

        cap = module.attn_logit_softcapping if family.caps_scores else None
        need(cap is None or _transformers.attention_name(self.config) == "eager", "a cap in sdpa")
        need(number(module.scaling) and (cap is None or number(cap)), "a scale or a cap of 0")
        mixed = program.attend(q, k, v, module.scaling, cap or 0, "mixed")
        self.windows[index], self.sizes[index] = self._window(index), (k.width // size, size)
        if gate is not None:
            mixed = program.activate(_kernels.SIGMOID, gate, mixed, "gated")
        return self._linear(mixed.whole(), {"result": module.o_proj})[0]

    def _window(self, index: int) -> int | None:
        windows, config = self.family.windows, self.config
        if windows == "by layer type":
            kind = config.layer_types[index]
            need(kind in ("full_attention", "sliding_attention"), "another type of layer")
            return config.sliding_window if kind == "sliding_attention" else None
        return config.sliding_window if windows else None

    def _rotation(self, index: int) -> tuple[Value, Value]:
        kind = self.config.layer_types[index] if self.family.rotary_by_type else ""
        if kind not in self.rotations:
            # Calling the embedding to learn its shape would reset a dynamic one's frequencies.
            size = 2 * len(getattr(self.rotary, f"{kind}_inv_freq".lstrip("_")))
            example = torch.empty(size, dtype=torch.float32, device="cpu")
            cosines, sines = (self.program.given(example, (each, kind)) for each in range(2))
            self.rotations[kind] = cosines, sines
        return self.rotations[kind]

    def _delta_net(self, index: int, module: Any, x: Value) -> Value:
        program, norm = self.program, self._expect(module, "GatedDeltaNet").norm
        convolution, inputs = module.conv1d, ("inputs", index)
        need(type(convolution) is nn.Conv1d and convolution.bias is None, "another convolution")
        need(module.activation == self._expect(norm, "Gated").activation == "silu", "no SiLU")
        others: dict[Hashable, Any] = {each: getattr(module, f"in_proj_{each}") for each in "zba"}
        qkv, gate, rates, steps = self._linear(x, {inputs: module.in_proj_qkv, **others})
        qkv, keys = program.convolve(qkv, convolution.weight, "fused"), module.key_dim
        need(qkv.width == 2 * keys + module.value_dim, "other sizes of heads")
        q, k = (qkv.heads(keys, start, 1).heads(module.head_k_dim) for start in (0, keys))
        v = qkv.heads(module.value_dim, 2 * keys, 1).heads(module.head_v_dim)
        mixed = program.delta_rule(q, k, v, rates, steps, module.A_log, module.dt_bias, "mixed")
        state = module.value_dim // module.head_v_dim, module.head_k_dim, module.head_v_dim
        self.recurrent[index] = (convolution.weight.shape[2], qkv.width), state
        mixed = program.normalise(mixed, norm.weight, number(norm.variance_epsilon), 0, "mixed")
        mixed = program.activate(_kernels.SILU, gate, mixed.whole(), "gated")
        return self._linear(mixed, {"result": module.out_proj})[0]

    def _mlp(self, module: Any, x: Value) -> Value:
        if type(module).__name__.endswith("MoeBlock"):
            return self._experts(self._expect(module, "MoeBlock"), x)
        self._expect(module, "MLP")
        if self.family.is_fused:
            (fused,) = self._linear(x, {"fused": module.gate_up_proj})
            gate, up = (fused.heads(fused.width // 2, at, 1) for at in (0, fused.width // 2))
        else:
            gate, up = self._linear(x, {"gate": module.gate_proj, "up": module.up_proj})
        function = _activation(module.activation_fn if self.family.is_fused else module.act_fn)
        gated = self.program.activate(function, gate, up, "gated")
        return self._linear(gated, {"result": module.down_proj})[0]

    def _experts(self, block: Any, x: Value) -> Value:
        router, experts = self._expect(block.gate, "Router"), self._expect(block.experts, "Experts")
        need(_transformers.has_plain_experts(experts), "experts with another layout")
        (logits,) = self.program.multiply(x, [(router.weight, None, "routes")])
        return self.program.mix_experts(
            x,
            logits,
            self._matrix(experts, "gate_up_proj"),
            self._matrix(experts, "down_proj"),
            _activation(experts.act_fn),
            router.top_k,
            self.family.always_renormalises or bool(router.norm_topk_prob),
            "result",
        )


def _activation(module: Any) -> int:
    function = ACTIVATIONS.get(type(module))
    if type(module) in (activations.GELUActivation, activations.GELUTanh):
        # These call their attribute `act`.
        act, options = getattr(module.act, "func", module.act), getattr(module.act, "keywords", {})
        need(act is torch._C._nn.gelu, "another activation")
        function = _kernels.GELU_TANH if options == {"approximate": "tanh"} else _kernels.GELU
    if function is None:
        raise Unsupported("another activation")
    return function


def _adapters(layer: Any) -> list[tuple[nn.Linear, nn.Linear, float]]:
    """Returns the two matrices and the scale of each LoRA adapter that is active in a layer."""
    if type(layer) is nn.Linear:
        need(not hasattr(layer, "base_layer"), "a linear layer with another inside")
        return []
    kind = type(layer).__module__, type(layer).__name__
    need(kind == ("peft.tuners.lora.layer", "Linear"), "another linear layer")
    need(not (layer.disable_adapters and layer.merged), "an adapter that is still to be unmerged")
    found = []
    for name in [] if layer.disable_adapters or layer.merged else layer.active_adapters:
        if name in layer.lora_A:
            down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
            is_plain = type(down) is type(up) is nn.Linear and name not in layer.lora_variant
            need(is_plain and type(dropout) in (nn.Dropout, nn.Identity), "another kind of LoRA")
            found.append((down, up, number(layer.scaling[name])))
    return found
