"""To SGLang's scheduler TREESPEC is NGRAM: trees of one width, drafted on the host."""

from typing import Any

from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from treespec.integrations._drafting import learns_across_requests

__all__ = ["Algorithm", "SpeculativeAlgorithm"]


class Algorithm(CustomSpecAlgo):  # type: ignore[misc]
    def is_ngram(self) -> bool:
        return True

    def has_draft_kv(self) -> bool:
        return False

    def has_draft_model(self) -> bool:
        return False

    def handle_server_args(self, server_args: Any) -> None:
        refused = {
            "pipeline parallelism": server_args.pp_size > 1,
            "disaggregation": server_args.disaggregation_mode != "null",
            "a draft model": server_args.speculative_draft_model_path,
            "an external corpus": server_args.speculative_ngram_external_corpus_path,
        }
        for what, is_asked_for in refused.items():
            if is_asked_for:
                raise ValueError(f"--speculative-algorithm TREESPEC cannot be used with {what}")
        learns_across_requests()  # A wrong value shows before the model loads.
        # A tree is drafted from the step before it, so the two cannot overlap.
        server_args.disable_overlap_schedule = True
        SpeculativeAlgorithm.NGRAM.handle_server_args(server_args)
