"""examples/llama_cpp_loop.py in the real llama.cpp, against that library's own decoding."""

import subprocess
import sys
from importlib import import_module

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import treespec as ts
from bench.gguf_files import gguf_file
from bench.llama_cpp import library_steps, timed
from bench.models import SMALL_MODEL
from tests.hf.planting import plant
from treespec.formats._llama_cpp import MAX_SEQUENCES

pytestmark = [pytest.mark.long, pytest.mark.large]
COPY = "Repeat exactly: the cat sat on the mat, the cat sat by the door, the dog sat by the cat."
CHATS = [[{"role": "user", "content": text}] for text in (COPY, "Why is the sky blue?")]


@pytest.fixture
def example(long_packages):
    assert long_packages("llama_cpp").llama_max_parallel_sequences() == MAX_SEQUENCES
    return import_module("examples.llama_cpp_loop")


@pytest.fixture
def context(example):
    # In float32, as llama.cpp rounds a quantised product differently at different widths.
    path = gguf_file(SMALL_MODEL, "F32")
    threads = {"n_threads": 1, "n_threads_batch": 1}
    llama = example.lc.Llama(path, n_ctx=512, n_batch=32, verbose=False, **threads)
    yield (context := example.Context(llama))
    context.close()


def both_runs(example, context, spec, chat):
    prompt = example.chat_prompt(context.llama, chat)
    plain = timed(library_steps(context.llama, prompt, 40))
    return timed(example.generate(context, spec, prompt, 40)), plain


@pytest.mark.parametrize(
    "options", [{}, {"nodes": 15}, {"nodes": 63}], ids=["sized", "wide", "wider than n_batch"]
)
def test_its_text_is_llama_cpps_in_fewer_passes(example, context, options):
    spec = ts.Speculator(**options)
    runs = [both_runs(example, context, spec, chat) for chat in CHATS]
    assert [ours.tokens for ours, _ in runs] == [plain.tokens for _, plain in runs]
    assert sum(ours.passes for ours, _ in runs) < sum(plain.passes for _, plain in runs)


def test_a_context_shorter_than_the_widest_tree(example):
    llama = example.lc.Llama(gguf_file(SMALL_MODEL, "F32"), n_ctx=32, verbose=False)
    context, prompt = example.Context(llama), llama.tokenize(b"One, two, three,")
    ours = timed(example.generate(context, ts.Speculator(), prompt, 8))
    context.close()
    assert ours.tokens == timed(library_steps(llama, prompt, 8)).tokens


def test_keeping_the_wrong_sequence_would_be_seen(example, context, monkeypatch):
    plant(monkeypatch, example.generate, "accepted.rows[0, len(tokens) - 1]", "0")
    with pytest.raises((AssertionError, RuntimeError)):
        test_its_text_is_llama_cpps_in_fewer_passes(example, context, {"nodes": 15})


def test_the_gguf_is_the_model(example, context):
    inputs = AutoTokenizer.from_pretrained(SMALL_MODEL).apply_chat_template(
        CHATS[1], add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32")
    prompt = example.chat_prompt(context.llama, CHATS[1])
    expected = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0].tolist()
    assert prompt + timed(library_steps(context.llama, prompt, 16)).tokens == expected


def test_it_runs_a_quantised_model_with_no_torch(example):
    code = (
        f"import sys; sys.path = {sys.path!r}; sys.modules['torch'] = None\n"
        "from examples.llama_cpp_loop import main; main(*sys.argv[1:])"
    )
    command = [sys.executable, "-c", code, gguf_file(SMALL_MODEL, "Q4_0"), COPY]
    assert "cat sat" in subprocess.check_output(command, text=True)
