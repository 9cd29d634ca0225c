"""To SGLang's scheduler TREESPEC is NGRAM: trees of one width, drafted on the host."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.runtime_context import get_model
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from treespec.integrations._drafting import learns_across_requests

__all__ = ["NAME", "Algorithm", "SpeculativeAlgorithm", "check_for_head", "hide_draft_path"]

NAME = "TREESPEC"
# With these, a token can come to a place in the KV pool without a pass of the target.
MOVING_CACHES = (
    "hierarchical_cache",
    "lmcache",
    "flexkv",
    "hisparse",
    "unified_memory",
    "unified_cache_external_linker",
)


class Algorithm(CustomSpecAlgo):  # type: ignore[misc]
    def is_ngram(self) -> bool:
        return True

    def has_draft_kv(self) -> bool:
        return False

    def has_draft_model(self) -> bool:
        return False

    def handle_server_args(self, server_args: Any) -> None:
        _refuse(
            {
                "pipeline parallelism": server_args.pp_size > 1,
                "disaggregation": server_args.disaggregation_mode != "null",
                "an external corpus": server_args.speculative_ngram_external_corpus_path,
                "a token map, as a head has its own": server_args.speculative_token_map,
            }
        )
        learns_across_requests()  # A wrong value shows before the model loads.
        # A tree is drafted from the step before it, so the two cannot overlap.
        server_args.disable_overlap_schedule = True
        SpeculativeAlgorithm.NGRAM.handle_server_args(server_args)


def hide_draft_path() -> None:
    """SGLang would take it for a model of its own. The worker reads the path as it was typed."""

    def hook(server_args: Any, previous: Callable[[Any], None]) -> None:
        previous(server_args)
        if (server_args.speculative_algorithm or "").upper() == NAME:
            declare_resolution(server_args, "treespec", speculative_draft_model_path=None)

    register_resolution_hook("handle_aux_hidden_state_capture")(hook)


def check_for_head(server_args: Any) -> None:
    refused = {
        f"a head and --enable-{name.replace('_', '-')}, which moves cached tokens where the head "
        "cannot follow": getattr(server_args, f"enable_{name}")
        for name in MOVING_CACHES
    }
    refused["a head and --radix-cache-backend, which may move cached tokens"] = (
        server_args.radix_cache_backend
    )
    refused["a head and returned hidden states, since SGLang then keeps only the head's"] = (
        server_args.enable_return_hidden_states or server_args.return_hidden_states_mode
    )
    refused["a head and weights that load during the start, since the head borrows some"] = (
        get_model().is_startup_weight_load_overlap
    )
    _refuse(refused)


def _refuse(asked_for: dict[str, Any]) -> None:
    for what, is_asked_for in asked_for.items():
        if is_asked_for:
            raise ValueError(f"--speculative-algorithm {NAME} cannot be used with {what}")
