"""Reading a `Roofline` from a model's weights and the kind of its device."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treespec.cpu import _kernels
from treespec.planning._roofline import Machine, Roofline, Weights
from treespec.targets._models import device_of, text_config

# `python -m bench.costs` compares the first four with measured passes.
CPU = Machine(ridge=8, packed_rows=0)
CPU_WITH_PAIRS = CPU._replace(ridge=12)  # It multiplies two bfloat16 weights in each lane.
CUDA_GRAPH = Machine(ridge=128, packed_rows=math.inf, layer_bytes=0.4e9)
CUDA_EAGER = CUDA_GRAPH._replace(layer_bytes=4e9)
# Such as Apple's GPUs, on which transformers unpacks a GGUF for more than 8 rows.
OTHER_ACCELERATOR = Machine(ridge=32, packed_rows=8)
# The names that configs have for the number of experts that a token is routed to.
ROUTED = "num_experts_per_tok", "top_k_experts", "moe_topk"


def roofline_of_model(model: Any, captured: bool) -> Roofline:
    """Prices a decoding step's pass, in which no encoder of images, sound or text runs."""
    decoder, config = model.get_decoder(), text_config(model)
    last = model.get_output_embeddings()
    modules = [decoder] if last is None or last in set(decoder.modules()) else [decoder, last]
    layers = getattr(config, "num_hidden_layers", 0)
    return roofline_of(modules, layers, config, device_of(model), model.dtype, captured)


def roofline_of(
    modules: Iterable[nn.Module],
    layers: int,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    captured: bool,
) -> Roofline:
    """Prices a pass through `modules`. `config` says how any experts among them are routed."""
    routed = next(filter(None, (getattr(config, name, None) for name in ROUTED)), None)
    sizes, nbytes = Counter[tuple[float, bool]](), Counter[tuple[float, bool]]()
    for module in modules:
        for each in _weights(module, "", routed if isinstance(routed, int) else math.inf):
            kind = each.share, each.nbytes < 2 * each.size
            sizes[kind] += each.size
            nbytes[kind] += each.nbytes
    on_cuda = CUDA_GRAPH if captured else CUDA_EAGER
    has_pairs = dtype == torch.bfloat16 and "avx512_bf16" in _kernels.instruction_sets()
    machine = {"cpu": CPU_WITH_PAIRS if has_pairs else CPU, "cuda": on_cuda}.get(
        device.type, OTHER_ACCELERATOR
    )
    parts = [Weights(sizes[kind], nbytes[kind], kind[0]) for kind in sizes]
    return Roofline(parts, layers, machine)


def _weights(module: Any, name: str, routed: float, share: float = 1) -> Iterator[Weights]:
    """Yields the weights that a pass reads. It barely reads an embedding."""
    attributes = vars(module)
    if "num_embeddings" in attributes:
        return
    if (name == "experts" or type(module).__name__.endswith("Experts")) and share == 1:
        count = len(module) if isinstance(module, nn.ModuleList) else attributes.get("num_experts")
        share = min(1, routed / count) if count else 1
    tensors = [each for each in module._parameters.values() if each is not None]
    if "in_features" in attributes and not module._modules:
        # A quantised layer may hold its weights in buffers, and several in each element.
        tensors += [each for each in module._buffers.values() if each is not None]
        yield Weights(module.in_features * module.out_features, sum(map(_nbytes, tensors)), share)
    else:
        for each in tensors:  # Integers are taken to hold weights of four bits.
            size = each.numel() if each.is_floating_point() else 2 * each.nbytes
            yield Weights(size, _nbytes(each), share)
    for child_name, child in module.named_children():
        yield from _weights(child, child_name, routed, share)


def _nbytes(tensor: Any) -> int:
    """A quantised tensor subclass reports the dtype that it stands for, so its parts are summed."""
    if hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "device_mesh"):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return sum(_nbytes(each) for each in parts if isinstance(each, Tensor))
    return int(tensor.numel() * tensor.element_size())
