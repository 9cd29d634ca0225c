"""To and from the array layouts of inference engines. No engine is imported.

Engines always have a batch axis, so a tree without one is exported as a batch of 1.
"""

from treespec.formats._arctic import from_arctic
from treespec.formats._flashinfer import to_flashinfer
from treespec.formats._flex import flex_mask_mod
from treespec.formats._llama_cpp import to_llama_cpp
from treespec.formats._medusa import to_eagle, to_medusa
from treespec.formats._results import (
    EagleBuffers,
    FlashInferMasks,
    LlamaCppBatch,
    MedusaBuffers,
    SGLangAccept,
    SGLangTree,
    TrtLlmTree,
)
from treespec.formats._sglang import from_sglang, to_sglang, to_sglang_accept
from treespec.formats._trtllm import to_trtllm

__all__ = [
    "EagleBuffers",
    "FlashInferMasks",
    "LlamaCppBatch",
    "MedusaBuffers",
    "SGLangAccept",
    "SGLangTree",
    "TrtLlmTree",
    "flex_mask_mod",
    "from_arctic",
    "from_sglang",
    "to_eagle",
    "to_flashinfer",
    "to_llama_cpp",
    "to_medusa",
    "to_sglang",
    "to_sglang_accept",
    "to_trtllm",
]
