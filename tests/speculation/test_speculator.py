"""The `Speculator` in a user's loop, on every array library."""

import itertools
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass, field

import numpy as np
import pytest

import treespec as ts
from tests.libraries import FLOATS
from treespec.drafters import Draft, Merged
from treespec.speculation import _planner

V, SLOTS = 24, 160
TABLE = 4 * np.random.default_rng(0).standard_normal((V, 3, V)).astype(np.float32)


def logits_after(text):
    """They depend on the whole text, so a wrong mask, `past` or cache changes them."""
    return TABLE[text[-1], (sum(text) + len(text)) % 17 // 8]


@dataclass
class Request:
    prompt: list
    limit: int
    end_tokens: list
    sampling: dict
    answer: list = field(default_factory=list)

    def plain(self):
        text, root = list(self.prompt), ts.Tree([0], [0])
        for _ in range(self.limit):
            logits, at = logits_after(text)[None], len(text) - 1
            text += ts.accept_sampled(root, logits, position=at, **self.sampling).tolist()
            if text[-1] in self.end_tokens:
                break
        return text[len(self.prompt) :]


def random_request(rng):
    sampling = {
        "seed": int(rng.integers(2**64, dtype=np.uint64)),
        "temperature": rng.choice([0, 0, 0.6, 1.5]),
        "top_k": rng.choice([0, 0, 3]),
        "top_p": rng.choice([1, 1, 0.8]),
        "min_p": rng.choice([0, 0, 0.1]),
    }
    prompt, ends = (rng.integers(0, V, rng.integers(*sizes)).tolist() for sizes in [(1, 20), (3,)])
    return Request(prompt, int(rng.integers(1, 60)), ends, sampling)


class Decoys:
    """Guesses the greedy text, each token behind a wrong sibling."""

    def start(self, prompt):
        request = Decoys()
        request.text = list(prompt)
        return request

    def propose(self, nodes):
        text, tokens, parents = list(self.text), [self.text[-1]], [0]
        for _ in range(4):
            text.append(int(logits_after(text).argmax()))
            parents += [len(tokens) - 1] * 2
            tokens += [(text[-1] + 1) % V, text[-1]]
        return Draft(tokens, parents)

    def update(self, tree, accepted, logits):
        self.text += accepted.tolist()


def verify(lib, tree, past, cache):
    """The cache holds each position's token."""
    mask = lib.numpy(ts.attention_mask(tree, past, length=SLOTS))
    held = lib.numpy(cache)[..., 0].copy()
    for line, start, tokens in zip(held, lib.list(past), lib.list(tree.tokens), strict=True):
        line[start : start + len(tokens)] = tokens
    logits = [
        [logits_after(line[row].tolist()) for row in rows]
        for line, rows in zip(held, mask, strict=True)
    ]
    return lib.array(logits), lib.array(held[..., None])


OPTIONS = {
    "measured": dict,
    "given costs": lambda: {"costs": {1: 1, 16: 1.2}},
    "fixed": lambda: {"nodes": 9},
    "listed widths": lambda: {"widths": [2, 8], "costs": {1: 1, 8: 1.3}},
    "chains": lambda: {"nodes": 5, "chains": True},
    "shared": lambda: {"nodes": 6, "drafter": Merged()},
    "decoys": lambda: {"nodes": 8, "drafter": Decoys()},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_requests_that_come_and_go_get_plain_decodings_text(lib, options, clock):
    rng, cache = np.random.default_rng(len(options)), lib.array(np.zeros((3, SLOTS, 1), int))
    spec, running = ts.Speculator(3, like=cache, **OPTIONS[options]()), {}
    finished = longest = 0

    def come_and_go():
        nonlocal cache
        if running and rng.random() < 0.04:
            spec.remove(slot := rng.choice(list(running)))
            request = running.pop(slot)
            assert request.answer == request.plain()[: len(request.answer)]
        if len(running) < 3 and rng.random() < 0.2:
            request = random_request(rng)
            prediction = request.plain()
            del prediction[rng.integers(30) :: 9]
            slot = spec.add(
                lib.array(request.prompt),
                limit=request.limit,
                end_tokens=request.end_tokens,
                prediction=prediction if rng.random() < 0.4 else None,
                **request.sampling,
            )
            assert running.setdefault(slot, request) is request
            held = lib.numpy(cache).copy()
            held[slot, : len(request.prompt) - 1, 0] = request.prompt[:-1]
            cache = lib.array(held)

    for _ in range(150):
        come_and_go()
        tree, past = spec.propose()
        tree.validate()
        logits, cache = verify(lib, tree, past, cache)
        clock.spend(1 + tree.width / 40)
        come_and_go()
        accepted = spec.accept(logits)
        ts.compact_kv(cache, accepted, past)
        for slot, tokens in enumerate(accepted.tolist()):
            if tokens:
                (request := running[slot]).answer.extend(tokens)
                assert request.answer == request.plain()[: len(request.answer)]
                if request.answer == request.plain():
                    finished += bool(running.pop(slot))
                longest = max(longest, len(tokens))
        assert spec.busy == bool(running)
    assert finished > 12
    assert longest > 3


def steps(spec, count, upload=np.asarray, update=False):
    """Decodes with logits that depend on the last token alone. Returns each step's trees."""
    trees = []
    for _ in range(count):
        tree = spec.propose().tree.to(TABLE)
        logits = TABLE[tree.tokens, 0]
        if update:
            spec.update(ts.accept_greedy(tree, logits).tolist(), upload(logits))
        else:
            spec.accept(upload(logits))
        trees.append((tree.tokens.tolist(), tree.parents.tolist()))
    return trees


def started(**options):
    spec = ts.Speculator(2, **{"nodes": 12} | options)
    spec.add([1, 2, 3], temperature=options.get("temperature", 0))
    spec.add([4])
    return spec


@pytest.mark.parametrize("update", [False, True], ids=["accept", "update"])
@pytest.mark.parametrize("like", [False, True], ids=["results on the host", "like"])
def test_logits_teach_the_same_in_every_library(lib, update, like):
    spec = started(like=lib.array([0]) if like else None)
    assert steps(spec, 12, lib.array, update) == steps(started(), 12) != steps_without_logits()


def steps_without_logits():
    return steps(started(), 12, lambda _: None, update=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_long_row_on_a_card_teaches_its_greatest_logits(device, rng, dtype):
    spec, logits = ts.Speculator(nodes=3), rng.uniform(-9, -5, (1, 4, 3000))
    logits[0, 0, [7, 2999, 1500, 8]] = 5, 4.5, 4, 3.5
    spec.add([7])
    spec.propose()
    assert spec.accept(device.array(logits, dtype)).tolist() == [[7]]
    tree = spec.propose().tree
    assert {7, 2999} <= set(tree.tokens[0, 1:].tolist()) <= {7, 2999, 1500, 8}


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_step_on_a_card_waits_once_and_allocates_nothing(device_log, temperature):
    cupy = sys.modules["cupy"]
    logits = cupy.asarray(TABLE[np.arange(2 * 8).reshape(2, 8), 0])
    spec = ts.Speculator(2, nodes=7, like=logits)
    spec.add([1, 2], temperature=temperature)
    for _ in range(3):
        device_log.clear()
        spec.propose()
        spec.accept(logits)
    copies = [each.kind for each in device_log if each.kind != "launch"]
    assert copies == ["upload", "download"]


def test_a_step_runs_no_python_and_makes_no_array(host):
    spec, calls = ts.Speculator(8, nodes=7, like=host.array([0])), []
    logits = host.array(TABLE[np.arange(8 * 8).reshape(8, 8) % V, 0])
    for slot in range(8):
        spec.add([slot, 1, slot], temperature=slot / 4, prediction=[1, 2, 3] * 9)
    spec.propose()
    spec.accept(logits)
    tracemalloc.start()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        for _ in range(20):
            spec.propose()
            spec.accept(logits)
    finally:
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert not calls
    assert peak < 3000  # The profiler itself takes 2,000 bytes, and the batch's trees 1,600.


def test_the_tree_and_past_stay_until_the_next_proposal(lib):
    spec = started(like=lib.array([0]))
    tree, past = spec.propose()
    before = lib.fields(tree), lib.list(past)
    spec.accept(lib.array(TABLE[lib.numpy(tree.tokens), 0]))
    spec.remove(0)
    spec.add([9] * 7)
    assert (lib.fields(tree), lib.list(past)) == before
    assert before[1] == [2, 0]


def test_update_cuts_at_a_limit_and_an_end_token_and_frees_the_slot():
    spec = ts.Speculator(3, nodes=3)
    spec.add([5, 6, 7, 5], limit=2)
    spec.add([5, 6, 7, 5], end_tokens={7})
    spec.propose()
    assert spec.update([[6, 7], [6, 7], []]).tolist() == [[6, 7], [6, 7], []]
    assert not spec.busy
    assert spec.propose().past.tolist() == [5, 5, 0]  # A pass leaves the finished texts cached.


def test_a_folder_or_file_with_a_table_is_a_drafter(tmp_path):
    (drafter := Merged()).start([1, 2, 3, 4, 5])
    drafter.save(tmp_path / "lookup.safetensors")
    for given in tmp_path, str(tmp_path / "lookup.safetensors"):
        spec = ts.Speculator(drafter=given, nodes=2)
        spec.add([2])
        assert spec.propose().tree.tokens.tolist() == [[2, 3, 4]]
    with pytest.raises(FileNotFoundError, match="missing"):
        ts.Speculator(drafter=tmp_path / "missing")


def test_by_default_no_request_learns_from_another():
    spec = ts.Speculator(2, nodes=2)
    spec.add([1, 2, 3, 4])
    spec.add([2])
    assert spec.propose().tree.sizes.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch": 0}, ValueError, "batch"),
        ({"drafter": Merged}, TypeError, "drafter"),
        ({"nodes": -1}, ValueError, "nodes"),
        ({"nodes": 8, "widths": [8]}, ValueError, "needs a width of 9"),
        ({"widths": []}, ValueError, "widths"),
        ({"widths": 4}, TypeError, "widths"),
        ({"widths": [0]}, ValueError, "widths"),
        ({"costs": {2: 1}}, ValueError, "costs must have width 1"),
        ({"costs": [1]}, TypeError, "costs"),
        ({"costs": {1: 1, 4: 2}, "widths": [8]}, ValueError, "costs must reach"),
        ({"costs": {1: 1, 4: 2}, "nodes": 9}, ValueError, "costs must reach"),
        ({"drafter": "self"}, ValueError, "only for treespec.hf"),
        ({"chains": "no"}, TypeError, "chains"),
        ({"like": "cuda"}, TypeError, "like"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ts.Speculator(**options)


GOOD = np.zeros((3, 13, V))
BAD_CALLS = [
    (lambda s: s.add([]), ValueError, "text"),
    (lambda s: s.add("text"), TypeError, "text"),
    (lambda s: s.add([[1]]), ValueError, "text"),
    (lambda s: s.add([-1]), ValueError, "text"),
    (lambda s: s.add([1.5]), TypeError, "text"),
    (lambda s: s.add([1], limit=0), ValueError, "limit"),
    (lambda s: s.add([1], end_tokens=["a"]), TypeError, "end_tokens"),
    (lambda s: s.add([1], prediction=[2**40]), ValueError, "prediction"),
    (lambda s: s.add([1], temperature=-1), ValueError, "temperature"),
    (lambda s: s.add([1], top_p=0), ValueError, "top_p"),
    (lambda s: s.add([1], top_k=0.5), TypeError, "top_k"),
    (lambda s: s.add([1], seed=-1), ValueError, "seed"),
    (lambda s: s.remove(2), ValueError, "slot 2 has no request"),
    (lambda s: s.remove(3), ValueError, "slot"),
    (lambda s: s.accept(GOOD[:, :5]), ValueError, r"\(3, 13, vocabulary\).*got \(3, 5, 24\)"),
    (lambda s: s.accept(GOOD[0]), ValueError, r"got \(13, 24\)"),
    (lambda s: s.accept(GOOD[..., :0]), ValueError, "logits"),
    (lambda s: s.accept(GOOD.astype(int)), TypeError, "logits"),
    (lambda s: s.accept(None), TypeError, "logits"),
    (lambda s: s.accept(GOOD + [[[0]], [[np.nan]], [[0]]]), ValueError, r"logits\[1, 0\]"),  # noqa: RUF005
    (lambda s: s.update([[1]]), ValueError, "each of 3 slots"),
    (lambda s: s.update([1, 2, 3]), TypeError, "each slot's tokens"),
    (lambda s: s.update(7), TypeError, "tokens"),
    (lambda s: s.update([[1], [1], [1]]), ValueError, r"tokens\[2\] must be empty"),
    (lambda s: s.update([[1], [99, 1], []]), ValueError, r"tokens\[1\] must be a path"),
    (lambda s: s.update([[1], [1], []], GOOD[:2]), ValueError, "logits"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_a_bad_call_is_named_and_changes_nothing(call, error, message):
    outcomes = []
    for is_called in False, True:
        spec = ts.Speculator(3, nodes=12)
        spec.add([1, 2, 3, 1], temperature=1)
        spec.add([4])
        logits = TABLE[spec.propose().tree.tokens, 0]
        if is_called:
            with pytest.raises(error, match=message):
                call(spec)
        outcomes.append((spec.accept(logits).tolist(), spec.add([7]), steps(spec, 5)))
    assert outcomes[0] == outcomes[1]


def test_a_full_batch_and_a_step_without_a_proposal_are_refused():
    spec, fresh = started(), started()
    with pytest.raises(ValueError, match="the batch is full"):
        spec.add([1])
    for _ in range(2):
        with pytest.raises(ValueError, match="call propose before each accept"):
            spec.accept(GOOD[:2])
        with pytest.raises(ValueError, match="call propose before each update"):
            spec.update([[1], [1]])
        assert steps(spec, 3) == steps(fresh, 3)


def test_logits_on_the_host_are_refused_where_the_results_are_on_a_card(device):
    spec = started(like=device.array([0]))
    spec.propose()
    with pytest.raises(ValueError, match="logits must be on cuda:0"):
        spec.accept(GOOD[:2])


@pytest.mark.parametrize("method", ["start", "propose"])
def test_a_drafters_error_is_raised_and_the_call_can_be_repeated(method, monkeypatch):
    spec, turns, real = (
        ts.Speculator(drafter=Decoys(), nodes=8),
        itertools.count(),
        getattr(Decoys, method),
    )
    monkeypatch.setattr(Decoys, method, lambda *a: real(*a) if next(turns) else 1 / 0)
    for call in lambda: spec.add([1]), spec.propose, lambda: spec.update([[5]]):
        try:
            call()
        except ZeroDivisionError:
            call()
    assert next(turns) == 2
    assert spec.propose().past.tolist() == [1]


def test_an_error_in_a_drafters_update_loses_no_token_and_harms_no_other_request(monkeypatch):
    spec, real = ts.Speculator(2, drafter=Decoys(), nodes=8), Decoys.update
    monkeypatch.setattr(Decoys, "update", lambda *a: real(*a) if a[0].text[0] == 2 else 1 / 0)
    spec.add([1])
    spec.add([2])
    spec.propose()
    assert spec.update([[5], [6]]).tolist() == [[5], [6]]
    with pytest.raises(ZeroDivisionError):
        spec.propose()
    tree = spec.propose().tree
    assert (tree.sizes.tolist(), tree.tokens[1, 2]) == ([1, 9], logits_after([2, 6]).argmax())


def test_a_kept_drafter_learns_the_text_that_it_rested_through(clock, monkeypatch):
    monkeypatch.setattr(_planner, "perf_counter", itertools.count().__next__)
    spec = ts.Speculator(drafter=(kept := Merged()))
    spec.add([0], limit=60)
    for token in range(1, 61):
        spec.propose()
        clock.spend(1)
        spec.update([[token]])
    assert kept.start([50]).propose(1).tokens == [50, 51]


def test_it_needs_numpy_alone():
    code = """
import sys, treespec
spec = treespec.Speculator()
spec.add([1])
spec.propose()
spec.update([[2]])
sys.exit(bool({'torch', 'cupy', 'transformers', 'safetensors'} & set(sys.modules)))"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
