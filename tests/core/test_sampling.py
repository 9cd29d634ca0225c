"""Single draws: the filters, the random numbers and the checks."""

import subprocess

import numpy as np
import pytest

import treespec
from tests import plain
from tests.libraries import FLOATS, NumPy
from treespec import Accepted, Tree, accept_greedy, accept_rejection, accept_sampled
from treespec.core._scan import use_vector_path

PHILOX_ANSWERS = [  # kat_vectors of Random123: the counter and key, then the block
    ("0 0 0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    (" ".join(["ffffffff"] * 6), "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]
SETTINGS = [
    {},
    {"temperature": 0.6},
    {"top_k": 7},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"temperature": 1.7, "top_k": 20, "top_p": 0.7, "min_p": 0.3},
]


def run_c(folder, body):
    source = f'#include <stdio.h>\n#include "treespec/detail/scan.h"\nint main() {{ {body} }}'
    command = ["gcc", "-w", f"-I{treespec.get_include()}", "-xc", "-", "-o", folder / "program"]
    subprocess.run(command, input=source, text=True, check=True)
    return subprocess.check_output(folder / "program", text=True)


@pytest.mark.parametrize(("given", "block"), PHILOX_ANSWERS)
def test_philox_matches_its_known_answers(tmp_path, given, block):
    words = ", ".join(f"0x{word}" for word in given.split())
    body = f"""uint32_t w[] = {{{words}}}; ts_philox(w, w[4], w[5]);
               printf("%08x %08x %08x %08x", w[0], w[1], w[2], w[3]);"""
    assert run_c(tmp_path, body) == block


def test_the_extreme_draws_skip_impossible_tokens(tmp_path):
    body = """float logits[] = {-1 / 0.0f, 0, -1 / 0.0f};
              ts_line line = {(char *)logits, 4, 3, TS_FLOAT32};
              ts_distribution p = {line, line, {0, 1, TS_LOWEST_KEY, 0, 0}};
              ts_scanner *loops = ts_find_loops("portable");
              uint64_t sum;
              printf("%ld %ld", ts_draw(loops, &p, 0, &sum), ts_draw(loops, &p, -1, &sum));"""
    assert run_c(tmp_path, body) == "1 1"


def draws(logits, count, **settings):
    logits = np.broadcast_to(logits, (count, 1, len(logits)))
    tree = Tree.empty(1, batch=count)
    return accept_sampled(tree, logits, seed=np.arange(count), position=0, **settings).tokens[:, 0]


def test_a_seeds_text_is_the_same_in_every_release(lib):
    logits = lib.array(np.tile(np.arange(50) % 7 / 4, (8, 1, 1)))
    tree = Tree.empty(1, batch=8, like=logits)
    text = accept_sampled(tree, logits, seed=2**63 + 1, position=lib.array(range(8)), top_p=0.9)
    assert text.tolist() == [[27], [30], [9], [48], [18], [47], [6], [29]]
    tree = lib.tree([[0, 6, 13, 5, 20]] * 8, [plain.PARENTS] * 8)
    logits, draft = (
        lib.array(np.tile(np.arange(50) % 7, (8, 5, 1)), float),
        np.full((8, 5, 50), 0.02),
    )
    options = {"seed": 1, "position": lib.array(range(8)), "replacement": False}
    text = accept_rejection(tree, logits, lib.array(draft), **options)
    assert text.tolist() == [
        [6, 13, 34],
        [6, 13, 13],
        [6, 13, 25],
        [6, 13, 19],
        [6, 13, 20],
        [6, 13, 46],
        [6, 13, 26],
        [6, 13, 12],
    ]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_filters_keep_what_transformers_keeps(rng, settings, vector_path):
    import torch
    import transformers as hf

    warpers = {
        "temperature": hf.TemperatureLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
    }
    for size in (3, 30, 700):
        logits = rng.uniform(-3, 0, size).astype(np.float32)
        logits[rng.permutation(size)[40:]] = -np.inf
        scores = torch.tensor(logits)[None]
        for name, value in settings.items():
            scores = warpers[name](value)(None, scores)
        kept = scores[0].isfinite().nonzero().ravel().tolist()
        assert np.unique(draws(logits, 20_000, **settings)).tolist() == kept


def test_ties_at_a_boundary_are_all_kept():
    logits = np.array([1.0, 0, 0, 0, -1])
    assert set(draws(logits, 500, top_k=2)) == set(draws(logits, 500, top_p=0.5)) == {0, 1, 2, 3}


def hard_logits(rng, shape):
    logits = rng.standard_normal(shape) * rng.choice([1e-4, 1, 4, 40], (shape[0], 1, 1))
    logits[1] = logits[1].round()
    logits[2, :, ::3] = -np.inf
    logits[..., :2] = logits.max(-1, keepdims=True) + rng.choice([0, 8], (shape[0], 1, 1))
    return logits


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("vocabulary", [5, 700, 9001])
def test_every_path_and_device_gives_the_same_tokens(lib, rng, dtype, vocabulary, vector_path):
    batch, width = 8, 6
    tokens, parents = plain.random_trees(rng, batch, width, 2)
    logits = hard_logits(rng, (batch, width, vocabulary)).astype(dtype)
    draft = rng.dirichlet([vocabulary, vocabulary] + [1] * (vocabulary - 2), (batch, width))
    settings = {
        "seed": rng.integers(0, 2**64, batch, np.uint64),
        "position": rng.integers(0, 2**40, batch),
        "temperature": [1, 0.5, 2, 0, 1, 1, 30, 1],
        "top_k": [0, 3, 0, 0, 600, 5000, 650, 0],
        "top_p": [1, 1, 0.9, 1, 0.95, 1, 1, 0.5],
        "min_p": [0, 0, 0, 0, 0, 0.05, 0, 0],
    }

    def results(lib, make):
        tree, given = lib.tree(tokens, parents), {k: lib.array(v) for k, v in settings.items()}
        found = [accept_sampled(tree, make(logits), **given)]
        for method in ("traversal", "tokenwise"):
            given |= {"method": method, "replacement": True}
            found.append(accept_rejection(tree, make(logits), make(draft, np.float32), **given))
        return [lib.fields(each) for each in found]

    found = results(lib, lib.strided if vocabulary == 700 else lib.array)
    use_vector_path("portable")
    assert found == results(NumPy(), np.array)


def test_a_request_gets_the_same_tokens_in_any_batch(lib, rng):
    tokens, parents = plain.random_trees(rng, 4, 7)
    logits, heat = rng.standard_normal((4, 7, 3)), [0.5, 1, 0, 2]
    given = {"seed": lib.array(range(4)), "position": 9, "temperature": lib.array(heat)}
    together = accept_sampled(lib.tree(tokens, parents), lib.array(logits), **given).tolist()
    for i, expected in enumerate(together):
        given = {"seed": i, "position": 9, "temperature": heat[i]}
        alone = accept_sampled(lib.tree(tokens[i], parents[i]), lib.array(logits[i]), **given)
        assert alone.tolist() == expected


def test_a_seed_gives_the_same_text_with_any_tree_or_none(lib, rng):
    model = rng.standard_normal((3, 3))

    def decode(width):
        text = [0]
        while len(text) < 40:
            tokens, parents = plain.random_tree(rng, width)
            tokens[0] = text[-1]
            tree, logits = lib.tree(tokens, parents), lib.array(model[tokens])
            text += accept_sampled(tree, logits, seed=5, position=len(text) - 1).tolist()
        return text[:40]

    assert decode(1) == decode(4) == decode(30)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 1}])
def test_greedy_settings_are_greedy(lib, rng, settings):
    tree = lib.tree(*plain.random_trees(rng, 9, 7))
    logits, draft = lib.array(rng.integers(0, 2, (9, 7, 3)), float), np.full((9, 7, 3), 1 / 3)
    expected, given = accept_greedy(tree, logits).tolist(), {"seed": 1, "position": 0, **settings}
    assert accept_sampled(tree, logits, **given).tolist() == expected
    found = accept_rejection(tree, logits, lib.array(draft), replacement=True, **given)
    assert found.tolist() == expected


@pytest.mark.parametrize("row", [[np.nan, 0], [np.inf, 0], [-np.inf, -np.inf]])
def test_a_visited_row_must_be_a_distribution(host, row):
    tree, out = host.tree([0, 1], [0, 0]), Accepted.empty(2)
    with pytest.raises(ValueError, match=r"logits\[1\] must have a finite maximum"):
        accept_sampled(tree, host.array([[-np.inf, 0], row]), seed=0, position=0, out=out)
    assert out.tolist() == [0]
    assert accept_sampled(tree, host.array([[0, -np.inf], row]), seed=0, position=0).tolist() == [0]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"temperature": np.inf},
        {"top_p": 0},
        {"top_p": 1.1},
        {"min_p": 2},
        {"top_k": -2},
        {"seed": -1},
        {"seed": 2**64},
        {"position": -1},
    ],
    ids=str,
)
def test_bad_settings_are_named(lib, settings):
    given = {"seed": 0, "position": 0, **settings}
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
        accept_sampled(lib.tree([0], [0]), lib.array([[0.0, 1.0]]), **given)


@pytest.mark.parametrize("draft", [[2.0, -1.0], [0.5, 0.4], [np.nan, 1], [-0.7, -0.7], [0.0, 0.0]])
def test_draft_probabilities_must_be_a_distribution(host, draft):
    tree, logits = host.tree([0, 1], [0, 0]), host.array(np.zeros((2, 2)))
    given = {"seed": 0, "position": 0, "replacement": True}
    with pytest.raises(ValueError, match=r"draft_probs\[0\] must be probabilities"):
        accept_rejection(tree, logits, host.array([draft, [0.5, 0.5]]), **given)
    assert accept_rejection(tree, logits, host.array([[0.5, 0.5], draft]), **given).counts == 2


def test_a_token_cannot_be_drawn_twice_without_replacement():
    tree, logits = Tree([0, 1, 1], [0, 0, 0]), [[0, -np.inf]] * 3
    with pytest.raises(ValueError, match="drawn twice"):
        accept_rejection(tree, logits, [[0.5, 0.5]] * 3, seed=0, position=0, replacement=False)
