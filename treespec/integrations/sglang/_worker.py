"""NGRAM's worker with treespec's drafter. SGLang verifies, accepts and moves the KV cache."""

from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from sglang.srt.distributed.parallel_state import get_tp_group
from sglang.srt.runtime_context import get_schedule
from sglang.srt.speculative import ngram_worker

from treespec.core._masks import attention_mask
from treespec.core._tree import Tree
from treespec.integrations._drafting import EngineDrafting, Text


class _NoCorpus:
    """A stub for NGRAM's corpus, which would be compiled at startup and take gigabytes."""

    def __init__(self, **_: Any) -> None:
        pass

    def erase_match_state(self, _: Any) -> None:
        pass


class Worker(ngram_worker.NGRAMWorker):  # type: ignore[misc]
    """SGLang's worker for TREESPEC. Only the first rank drafts, and it broadcasts its trees."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        with patch.object(ngram_worker, "NgramCorpus", _NoCorpus):
            super().__init__(*arguments, **keywords)
        self.ranks, self.head, table = get_tp_group(), None, None
        if self.server_args.speculative_draft_model_path:
            from treespec.integrations.sglang._head import load

            table, self.head = load(self.server_args, self.model_runner, self.ranks)
        self.drafting = EngineDrafting(
            self.draft_token_num,
            # At a breadth of 1, SGLang's attention kernels assume that the rows form a chain.
            self.topk > 1,
            self.model_runner.model_config.vocab_size,
            get_schedule().max_running_requests,
            table,
            self.head,
            # What a seed samples depends on the trees.
            is_timed=not self.server_args.enable_deterministic_inference,
        )

    def alloc_memory_pool(self, **options: Any) -> None:
        super().alloc_memory_pool(**options)
        if self.head is not None:
            allocator = self.token_to_kv_pool_allocator
            self.head.allocate(getattr(allocator, "size_full", allocator.size) + self.page_size)

    def forward_batch_generation(self, batch: Any, *arguments: Any, **keywords: Any) -> Any:
        verifies, prefills = batch.forward_mode.is_decode(), batch.forward_mode.is_extend()
        result = super().forward_batch_generation(batch, *arguments, **keywords)
        output, places = result.logits_output, batch.out_cache_loc
        if verifies and self.ranks.is_first_rank:
            rows = result.next_token_ids.view(len(batch.reqs), -1).tolist()
            counts = result.accept_lens.tolist()
            emitted = [tokens[:count] for tokens, count in zip(rows, counts, strict=True)]
            logits, states = output.next_token_logits, output.hidden_states
            self.drafting.update(batch.reqs, emitted, logits, states, places)
        elif prefills and self.head is not None:
            self.head.store(output.hidden_states, places)
        return result

    def _text_of(self, request: Any, row: int) -> Text:
        text = Text(request.origin_input_ids, request.output_ids)
        return text._replace(places=self.req_to_token_pool.req_to_token[row, : text.past])

    def _prepare_draft_tokens(self, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        fields = np.zeros((2, len(batch.reqs), self.draft_token_num), np.int64)
        if self.ranks.is_first_rank:
            texts = list(map(self._text_of, batch.reqs, batch.req_pool_indices.tolist()))
            self.drafting.propose(batch.reqs, texts, out=fields)
        if self.ranks.world_size > 1:
            shared = torch.from_numpy(fields)
            torch.distributed.broadcast(shared, self.ranks.first_rank, self.ranks.cpu_group)
        return fields[0].ravel(), attention_mask(Tree(*fields)).ravel()

    def note_request_finished(self, *, rid: str, natural_stop: bool) -> None:
        self.drafting.forget(lambda request: request.rid == rid)

    def clear_cache_pool(self) -> None:
        self.drafting.clear()

    def insert_prompt_tails(self, batch: Any) -> None:
        """Does nothing: the drafter reads a prompt when it drafts the request's first tree."""

    def _update_ngram_corpus(self, batch: Any) -> None:
        """Does nothing: the drafter learns in `forward_batch_generation`."""
