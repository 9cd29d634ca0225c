"""One valid call of every public function that takes arrays."""

import numpy as np

import treespec as ts
from tests.plain import PARENTS, TOKENS
from treespec import formats


def valid_calls(seed=0):
    """Returns {name: (function, keyword arguments)}. Every array is newly made."""
    rng = np.random.default_rng(seed)
    tokens, parents = np.array([TOKENS] * 2) % 3, np.array([PARENTS] * 2)
    tree, beams, pair = ts.Tree(tokens, parents), rng.integers(0, 3, (2, 3, 2)), np.array([1, 2])
    logits, accepted = rng.random((2, 5, 3)), ts.accept(tree, np.array([[1, 0, 0, 0, 0]] * 2))
    shape, lone = ts.TreeShape([2, 2]), ts.Tree(tokens[0], parents[0])
    sampling = {"tree": tree, "logits": logits, "seed": pair, "position": 3, "top_k": pair + 1}
    sampling |= {"temperature": pair / 2, "top_p": 0.9, "min_p": 0.01}
    masking = {
        "past": pair,
        "length": 9,
        "padding_mask": np.ones((2, 3)),
        "window": 3,
        "dtype": "float32",
    }
    sglang = {"candidates": [3, 1, 0, 0], "parent_list": [-1, 0, 1], "selected_index": [0, 1, 2]}
    request, rates = ts.drafters.Merged().start([0, 1, 2]), np.array([0.6, 0.3])
    # The path ends in the root's token, so that the same step may follow it.
    step = {"tree": lone, "accepted": ts.accept(lone, [1, 2, 2, 2, 2]), "logits": logits[0]}
    return {
        "Tree": (ts.Tree, {"tokens": tokens, "parents": parents}),
        "Tree.empty": (ts.Tree.empty, {"width": 3, "batch": 2, "like": pair}),
        "assign": (tree.assign, {"tokens": tokens, "parents": parents}),
        "stack": (ts.Tree.stack, {"trees": [lone, tree[1]], "width": 6, "out": None}),
        "to": (tree.to, {"like": pair}),
        "Accepted": (
            ts.Accepted,
            {"rows": np.array([[0, 1]] * 2), "tokens": beams[:, 0], "counts": pair},
        ),
        "Accepted.empty": (ts.Accepted.empty, {"width": 3, "batch": 2, "like": tree}),
        "TreeShape": (ts.TreeShape, {"counts": pair, "max_rank": 4, "max_nodes": 7}),
        "parse": (ts.TreeShape.parse, {"text": "1,2", "max_rank": 4}),
        "TreeDraft": (
            ts.TreeDraft,
            {"shape": shape, "spine": pair, "hedges": [(1, 2, 0), (2, 2, 0)]},
        ),
        "accept_path": (ts.TreeDraft(shape).accept_path, {"v": tokens[0]}),
        "draft.fill": (ts.TreeDraft(shape).fill, {"candidates": beams[0]}),
        "draft.tree": (ts.TreeDraft(shape).tree, {"root_token": 1, "out": None}),
        "from_choices": (ts.Topology.from_choices, {"choices": [[0], [0, 1]]}),
        "fill": (
            shape.topology().fill,
            {"candidates": beams, "root": pair, "per": "depth", "out": None},
        ),
        "prefix_tree": (ts.prefix_tree, {"beams": beams, "out": None}),
        "pack_beams": (
            ts.pack_beams,
            {"beams": beams, "root": pair, "lengths": beams[..., 0], "width": 5, "out": None},
        ),
        "unpack": (ts.unpack, {"values": logits, "beam_rows": beams, "out": None}),
        "best_first": (
            ts.best_first,
            {
                "candidates": beams,
                "logprobs": -rng.random((2, 3, 2)),
                "root": pair,
                "nodes": 4,
                "budget": pair,
                "out": None,
            },
        ),
        "prune": (
            ts.prune,
            {"tree": tree, "logprobs": -logits[..., 0], "nodes": 4, "budget": pair, "out": None},
        ),
        "truncate": (
            ts.truncate,
            {"accepted": accepted, "end_tokens": pair + 1, "limit": pair, "out": None},
        ),
        "position_ids": (ts.position_ids, {"tree": tree, "position": pair, "out": None}),
        "attention_mask": (ts.attention_mask, {"tree": tree, **masking, "out": None}),
        "paged_slots": (
            ts.paged_slots,
            {"tree": tree, "past": pair, "block_table": tokens, "page_size": 2, "out": None},
        ),
        "gather_path": (ts.gather_path, {"values": logits, "accepted": accepted, "out": None}),
        "bit_mask": (ts.bit_mask, {"tree": tree, "out": None}),
        "accept": (ts.accept, {"tree": tree, "target_tokens": tokens, "out": None}),
        "accept_greedy": (ts.accept_greedy, {"tree": tree, "logits": logits, "out": None}),
        "accept_sampled": (ts.accept_sampled, {**sampling, "out": None}),
        "accept_rejection": (
            ts.accept_rejection,
            {
                **sampling,
                "draft_probs": np.full((2, 5, 3), 1 / 3),
                "replacement": True,
                "method": "traversal",
                "out": None,
            },
        ),
        "compact_kv": (
            ts.compact_kv,
            {
                "cache": rng.random((2, 7, 3)),
                "accepted": accepted,
                "past": pair,
                "axis": 1,
                "batch_axis": 0,
            },
        ),
        "compact_paged_kv": (
            ts.compact_paged_kv,
            {
                "cache": logits,
                "accepted": accepted,
                "slots": np.arange(10).reshape(2, 5),
                "axis": (0, 1),
            },
        ),
        "to_sglang": (
            formats.to_sglang,
            {"tree": tree, "seq_lens": pair, "mask": "full", "total": 70, "out": None},
        ),
        "to_sglang_accept": (
            formats.to_sglang_accept,
            {"accepted": accepted, "steps": 2, "out": None},
        ),
        "from_sglang": (
            formats.from_sglang,
            {**{k: np.array(v) for k, v in sglang.items()}, "topk": 2, "out": None},
        ),
        "from_arctic": (
            formats.from_arctic,
            {"token_ids": tokens[:, 1:], "parents": parents[:, 1:] - 1, "root": pair, "out": None},
        ),
        "to_flashinfer": (
            formats.to_flashinfer,
            {"tree": tree, "seq_lens": pair, "total": 70, "out": None},
        ),
        "to_trtllm": (formats.to_trtllm, {"tree": tree, "out": None}),
        "to_llama_cpp": (formats.to_llama_cpp, {"tree": tree, "past": pair}),
        "to_medusa": (formats.to_medusa, {"topology": shape.topology(), "top_k": 3, "like": pair}),
        "to_eagle": (formats.to_eagle, {"topology": shape.topology(), "top_k": 3}),
        "flex_mask_mod": (formats.flex_mask_mod, {"tree": tree, "past": pair}),
        "expected_tokens": (ts.expected_tokens, {"topology": shape.topology(), "rates": rates}),
        "best_topology": (ts.best_topology, {"rates": rates, "nodes": 3, "max_depth": 2}),
        "plan": (
            ts.plan,
            {"rates": rates, "verify_costs": {1: 1, 4: 1.1}, "draft_cost": 0.1, "max_depth": 2},
        ),
        "RateCounter": (ts.RateCounter().update, {"candidates": beams, "tokens": tokens}),
        "start": (ts.drafters.Merged().start, {"prompt": pair}),
        "propose": (request.propose, {"nodes": 4}),
        "update": (request.update, step),
    }
