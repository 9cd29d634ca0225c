import io
import re
import shutil
import sys
from pathlib import Path

import peft
import pytest
import transformers

from tests.heads.test_decoding import TINY
from tests.hf import tiny
from treespec import hf

PROMPT = "abcabcabd"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.model("llama").save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return path


@pytest.fixture
def generate(cli, folder):
    return lambda *words: cli("generate", "--model", folder, "--max-new-tokens", 40, *words)


@pytest.fixture(scope="module")
def answer():
    inputs = tiny.tokenizer()(PROMPT, return_tensors="pt")["input_ids"]
    text = tiny.model("llama").generate(inputs, attention_mask=inputs * 0 + 1, max_new_tokens=40)
    return tiny.tokenizer().decode(text[0, len(PROMPT) :]) + "\n"


@pytest.mark.parametrize("words", [[], ["--nodes", 5], ["--shape", "[1, 2]"], ["--temperature", 0]])
def test_it_streams_plain_decodings_text(generate, answer, words):
    status, out, err = generate(PROMPT, "--compare", *words)
    assert (status, out) == (0, answer)
    assert re.search(r"40 tokens in \d+ passes: [\d.]+ tokens a pass, [\d.]+ tokens a second", err)
    assert "the text is equal" in err


def test_a_prompt_from_a_file_or_standard_input(generate, answer, monkeypatch):
    Path("prompt.txt").write_text(PROMPT + "\r\n", "utf-16")
    assert generate("--file", "prompt.txt").out == answer
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PROMPT.encode())))
    assert generate().out == answer


def test_a_seed_fixes_a_sample(generate, answer):
    first, second = (generate(PROMPT, "--top-p", 0.9, "--seed", 1, "--compare") for _ in range(2))
    assert first.status == 0
    assert first.out == second.out != answer


def test_drafted_tokens_are_coloured_on_a_terminal(generate, answer, folder, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out = generate(PROMPT, "--draft-model", folder, "--shape", "1,1").out
    assert re.sub(r"\x1b\[\d+m", "", out) == answer
    assert re.sub(r"\x1b\[32m.\x1b\[0m", "*", out)[:7] == f"{answer[0]}**{answer[3]}**{answer[6]}"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([" "], "the prompt is empty"),
        ([PROMPT, "--top-p", 2], "--top-p is out of range"),
        ([PROMPT, "--device", "abacus"], "cannot use --device"),
        ([PROMPT, "--max-new-tokens", 10**6], "do not fit"),
        (["--file", "missing.txt"], "missing.txt"),
    ],
)
def test_bad_input_is_named(generate, words, cause):
    status, out, err = generate(*words)
    assert (status, out) == (2, "")
    assert cause in err


def test_a_trained_head(cli, tmp_path):
    target = shutil.copytree(TINY / "target", tmp_path / "target")
    tiny.tokenizer().save_pretrained(target)
    words = "generate", PROMPT, "--model", target, "--max-new-tokens", 40, "--shape", "2,2,1"
    words += "--dtype", "float32"
    results = [cli(*words, "--compare", *own) for own in ([], ["--drafter", TINY / "eagle3"])]
    assert [each.status for each in results] == [0, 0]
    lookup, head = (int(re.search(r"in (\d+) passes", each.err)[1]) for each in results)
    assert head < lookup
    status, _, err = cli(*words, "--drafter", target)
    assert (status, "use --draft-model" in err) == (2, True)


def test_a_mistyped_folder(cli):
    assert "there is no folder ./modle" in cli("generate", PROMPT, "--model", "./modle").err


def test_an_adapter_without_a_tokenizer_takes_its_base_models(cli, folder, answer):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained("lora")
    assert cli("generate", PROMPT, "--model", "lora", "--max-new-tokens", 40).out == answer


@pytest.mark.parametrize(("dtype", "status"), [("float32", 1), ("bfloat16", 0)])
def test_a_text_that_differs_fails_only_in_float32(generate, monkeypatch, dtype, status):
    right = hf.generate
    monkeypatch.setattr(hf, "generate", lambda *a, **k: right(*a, **k).flip(1))
    outcome = generate(PROMPT, "--compare", "--dtype", dtype)
    assert outcome.status == status
    assert ("NOT equal" if status else "near-tied") in outcome.err


@pytest.mark.parametrize(
    "words", [["generate", "abc", "--model"], ["bench"], ["train", "--out", "d"]]
)
def test_every_command_picks_a_card_if_there_is_one(cli, words, monkeypatch):
    def refuse(*_, device):
        raise RuntimeError("it is busy")

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.empty", refuse)
    assert "cannot use --device cuda: it is busy" in cli(*words, "m").err
