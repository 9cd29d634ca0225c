import json
import re
from functools import partial
from itertools import takewhile
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
import torch
import transformers

from tests.heads.test_decoding import TINY, expectations, target
from tests.hf import tiny
from treespec import hf
from treespec.cli import _models
from treespec.cli._bench import _measure, _report
from treespec.cli._bench._prompts import BUILT_IN, Prompt, every_nth, read_prompts
from treespec.drafters import Merged

QUESTIONS = [
    {"question_id": 81, "category": "talk", "turns": ["abcabcabd", "efg"]},
    {"question_id": 82, "category": "talk", "turns": ["hhhh", "ii"], "reference": ["x", "y"]},
    {"question_id": 161, "category": "copy", "turns": ["abababab"]},
]
SYSTEM, ANSWER = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "No"}


def user(text):
    return {"role": "user", "content": text}


def lines(values):
    return "".join(json.dumps(each) + "\n" for each in values)


def read(text, name="prompts.txt", encoding="utf-8"):
    Path(name).write_text(text, encoding)
    return read_prompts(name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, tokenizer = tmp_path_factory.mktemp("model"), tiny.tokenizer()
    tiny.build("llama", max_position_embeddings=200).save_pretrained(path)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}x{% endfor %}"
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture
def bench(cli, folder):
    Path("questions.jsonl").write_text(lines(QUESTIONS))
    given = "--prompts", "questions.jsonl", "--max-new-tokens", 20, "--device", "cpu"
    return lambda *words: cli("bench", folder, *given, *words)


def test_the_table_and_the_files_hold_the_same_runs(bench, folder):
    status, out, err = bench("--save", "runs.json", "--plot", "speed.svg", "--draft-model", folder)
    assert (status, "25/25" in err) == (0, True)
    runs = [_report.Run(**each) for each in json.loads(Path("runs.json").read_text())["runs"]]
    assert _report.table(runs) in out
    assert _report.compared_sides(runs) == [
        "treespec",
        "default drafter",
        "prompt lookup",
        "assisted",
    ]
    assert {(run.prompt, run.turn) for run in runs} == {
        *((name, turn) for name in ("81", "82") for turn in (1, 2)),
        ("161", 1),
    }
    assert all(run.equal and run.tokens == 20 for run in runs)
    assert {run.decode_tokens for run in runs if run.side in ("plain", "treespec")} == {19}
    assert min(run.decode_tokens for run in runs if run.side == "assisted") < 19
    assert _report.tokens_per_pass(runs, "plain") == 1 < _report.tokens_per_pass(runs, "assisted")
    assert re.search(r"^talk .*4/4.*4/4.*4/4\ncopy .*1/1\nall .*5/5$", out, re.MULTILINE)
    assert all(word in Path("speed.svg").read_text() for word in ("talk", "prompt lookup"))


def test_a_heads_acceptance_by_depth_follows_from_its_ranks():
    """The expected rates come from each true token's rank in `speculators`' drafts."""
    case = expectations("dflash")["cases"][0]
    at, expected = 0, []
    while at < 63:
        expected.append(len([*takewhile(lambda rank: rank == 0, case["ranks"][at])]))
        at += 1 + expected[-1]
    inputs = [transformers.BatchEncoding({"input_ids": torch.tensor([case["ids"]])})]
    assert _measure.accepted_depths(target(), str(TINY / "dflash"), inputs, 64) == (
        4,
        expected[:-1],
    )
    table = _report.acceptance_table(_report.acceptance(4, [0, 2, 1, 2]))
    assert [line.split()[-3:] for line in table.splitlines()[1:]] == [
        ["1", "2", "3"],
        ["75%", "67%", "0%"],
        ["4", "3", "2"],
    ]


def test_a_drafter_gets_its_acceptance_printed_and_saved(bench, tmp_path):
    (tmp_path / "drafter").mkdir()
    Merged().save(tmp_path / "drafter" / "lookup.safetensors")
    out = bench("--drafter", tmp_path / "drafter", "--save", "runs.json").out
    depths = json.loads(Path("runs.json").read_text())["acceptance"]
    assert depths[0]["reached"] > depths[0]["accepted"] > 0
    assert _report.acceptance_table(depths) in out


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt, 130), (OSError, 2)])
def test_finished_runs_are_saved_and_shown_whatever_stops_it(bench, monkeypatch, failure, status):
    right, calls = hf.generate, iter(range(4))  # a warm-up and three turns

    def generate(*inputs, **options):
        if next(calls, None) is None:
            raise failure
        return right(*inputs, **options)

    monkeypatch.setattr(hf, "generate", generate)
    outcome = bench("--save", "runs.json", "--plot", "speed.svg")
    saved = json.loads(Path("runs.json").read_text())
    assert (outcome.status, saved["complete"], len(saved["runs"])) == (status, False, 9)
    assert re.search("3/3.*It stopped early", outcome.out, re.DOTALL)
    assert Path("speed.svg").exists()


@pytest.mark.parametrize(
    ("part", "failure", "status"), [("draw", ValueError, 2), ("table", BrokenPipeError, 141)]
)
def test_a_failed_plot_or_a_closed_pipe_loses_nothing(bench, monkeypatch, part, failure, status):
    monkeypatch.setattr(_report, part, Mock(side_effect=failure))
    monkeypatch.setattr("treespec.cli.os", Mock())
    monkeypatch.setattr("sys.stdout", Mock())
    assert bench("--every", 2, "--save", "runs.json", "--plot", "speed.svg").status == status
    assert json.loads(Path("runs.json").read_text())["complete"]
    assert Path("speed.svg").exists() == (part == "table")


def test_a_category_stays_text(bench):
    Path("odd.jsonl").write_text(
        lines({"category": c, "prompt": "ab"} for c in ("\x1b[2J$a$", "\ud83d"))
    )
    out = bench("--prompts", "odd.jsonl", "--plot", "speed.svg").out
    drawn = "".join(ElementTree.parse("speed.svg").getroot().itertext())
    assert all(each in text for each in (r"\x1b[2J$a$", r"\ud83d") for text in (out, drawn))


def test_a_temperature_and_concurrent_requests(bench, monkeypatch):
    def runs(*words):
        assert bench(*words, "--save", "runs.json").status == 0
        return [_report.Run(**each) for each in json.loads(Path("runs.json").read_text())["runs"]]

    monkeypatch.setattr(hf, "generate", spy := Mock(wraps=partial(hf.generate, nodes=8)))
    greedy = runs("--concurrency", 2)
    assert [(run.prompt, run.tokens) for run in greedy[::2]] == [("81+82", 40)] * 2 + [("161", 20)]
    assert _report.tokens_per_pass(greedy, "plain") == 1
    assert greedy[1].stats["passes"] < greedy[1].passes < 40  # Each pass counts for two requests.
    assert all(run.equal for run in runs("--temperature", 3) if run.side == "treespec")
    assert (spy.call_args.kwargs["do_sample"], spy.call_args.kwargs["temperature"]) == (True, 3)


def test_a_vision_language_model_whose_template_wants_parts(cli):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(
        text_config=tiny.SIZES | {"rope_parameters": rope}, vision_config=vision
    )
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained("m")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content[0].text }}x{% endfor %}"
    tokenizer.save_pretrained("m")
    loaded = _models.load_tokenizer("m", _models.load_model("m", "cpu", "auto"))
    assert loaded.decode(_models.encode(loaded, [[user("abc")]])["input_ids"][0]) == "abcx"
    Path("a.txt").write_text("abab")
    assert cli("bench", "m", "--prompts", "a.txt", "--max-new-tokens", 4).status == 0
    assert cli("train", "m", "--out", "d", "--prompts", "a.txt", "--minutes", 0.1).status == 0
    assert cli("generate", "abc", "--model", "m", "--drafter", "d", "--compare").status == 0


def test_one_new_token_has_no_figure_without_the_prefill(bench):
    assert bench("--max-new-tokens", 1).out.endswith("Times include the prefill.\n")


@pytest.mark.usefixtures("cli")
def test_a_records_system_message_and_category_are_kept():
    (prompt,) = read(lines([{"system": "Be brief.", "prompt": "Hi", "category": 0}]))
    assert (prompt.chat, prompt.category) == ([SYSTEM, user("Hi")], "0")


def test_the_figures_are_totals_by_category():
    def run(side, category, passes, seconds, equal=True):
        return _report.Run(side, "1", category, 1, equal, 60, passes, seconds, 59, seconds - 1, {})

    runs = [run("plain", "a", 60, 6), run("treespec", "a", 20, 2)]
    runs += [run("plain", "b", 60, 4), run("treespec", "b", 40, 3, equal=False)]
    assert [line.split() for line in _report.table(runs).splitlines()[2:5]] == [
        ["a", "10.0", "3.00x", "3.00", "1/1"],
        ["b", "15.0", "1.33x", "1.50", "0/1"],
        ["all", "12.0", "2.00x", "2.00", "1/2"],
    ]
    assert "first token on: treespec 2.67x" in _report.table(runs)


def test_sides_take_turns_and_a_second_turn_follows_the_answer():
    model, tokenizer, calls = tiny.model("llama"), tiny.tokenizer(), []
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}x{% endfor %}"

    def side(name):
        def run(inputs, *stats, **options):
            text = _measure.transformers_side(model)(inputs, *stats, **options)
            calls.append(
                (name, tokenizer.decode(inputs["input_ids"][0]), tokenizer.decode(text[0]))
            )
            return text

        return run

    sides = {name: side(name) for name in ("plain", "treespec")}
    _measure.measure(sides, [[Prompt("1", "a", [user("abc")], ["de"])]], tokenizer, 5)
    assert [call[0] for call in calls[2:]] == ["plain", "treespec", "treespec", "plain"]
    assert calls[4][1] == calls[5][1] == calls[2][2] + "xdex"


@pytest.mark.parametrize(("dtype", "status"), [("float32", 1), ("bfloat16", 0)])
def test_a_text_that_differs_is_reported(bench, monkeypatch, dtype, status):
    right = hf.generate
    monkeypatch.setattr(hf, "generate", lambda *a, **k: torch.flip(right(*a, **k), [1]))
    outcome = bench("--every", 2, "--dtype", dtype)
    assert outcome.status == status
    assert re.search(r"^all .* 0/3 ", outcome.out, re.MULTILINE)
    assert ("NOT equal for 81, 161" if status else "near-tied") in outcome.out


@pytest.mark.parametrize("good_calls", [0, 2])
def test_a_rival_that_fails_is_left_out(bench, monkeypatch, good_calls):
    stock, settings = _measure.transformers_side, iter([3] * good_calls)

    def failing(model, **own):
        return lambda *inputs, **options: stock(
            model, prompt_lookup_num_tokens=next(settings, -1) if own else None
        )(*inputs, **options)

    monkeypatch.setattr(_measure, "transformers_side", failing)
    status, out, err = bench("--every", 2)
    assert (status, "prompt lookup" in out, "prompt lookup is left out" in err) == (0, False, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--every", 0], "--every must be"),
        (["--max-new-tokens", 0], "--max-new-tokens must be"),
        (["--max-new-tokens", 99], "prompt 81's 114 tokens and --max-new-tokens 99 do not fit"),
        (["--save", "nowhere/runs.json"], "cannot write nowhere/runs.json"),
        (["--save", "questions.jsonl"], "another use for that file"),
        (["--save", "a.svg", "--plot", "a.svg"], "another use for that file"),
        (["--plot", "speed.doc"], ".doc is not supported"),
        (["--prompts", "missing.txt"], "missing.txt"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_timed(bench, words, cause):
    status, out, err = bench(*words)
    assert (status, out, "measuring" in err) == (2, "", False)
    assert cause in err
    assert [path.name for path in Path().iterdir()] == ["questions.jsonl"]


@pytest.mark.usefixtures("cli")
class TestPrompts:
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    @pytest.mark.parametrize("text", [lines(QUESTIONS), json.dumps(QUESTIONS, indent=2)])
    def test_spec_bench(self, text, encoding):
        assert read(text.replace("\n", "\r\n\r\n"), encoding=encoding) == [
            Prompt("81", "talk", [user("abcabcabd")], ["efg"]),
            Prompt("82", "talk", [user("hhhh")], ["ii"]),
            Prompt("161", "copy", [user("abababab")], []),
        ]

    @pytest.mark.parametrize(
        "text",
        [
            lines([{"messages": [SYSTEM, user("Hi"), ANSWER]}]),
            lines([[SYSTEM, user("Hi")]]),
            lines([[SYSTEM | {"role": "System"}, {"from": "Human ", "value": "Hi"}]]),
            json.dumps([[SYSTEM, user([{"type": "text", "text": "Hi"}])]], indent=1),
            lines([{"prompt": [SYSTEM, user("Hi")], "completion": [ANSWER]}]),
        ],
    )
    def test_chats(self, text):
        assert read(text) == [Prompt("1", "prompts", [SYSTEM, user("Hi")], [])]

    @pytest.mark.parametrize(
        ("record", "chat", "later"),
        [
            (
                {
                    "conversations": [
                        {"from": "human", "value": "Hi"},
                        {"from": "gpt", "value": "No"},
                    ]
                    * 2
                },
                [user("Hi"), ANSWER, user("Hi")],
                [],
            ),
            ({"prompt": ["Hi", "More"], "reference": ["No"]}, [user("Hi")], ["More"]),
            ({"question": "Hi", "answer": "No"}, [user("Hi")], []),
            ({"instruction": "Hi", "input": "you"}, [user("Hi\n\nyou")], []),
            ({"url": "/v1", "body": {"model": "m", "messages": [user("Hi")]}}, [user("Hi")], []),
            ({"body": {"input": "Hi", "instructions": "Be brief."}}, [SYSTEM, user("Hi")], []),
        ],
        ids=["ShareGPT", "MT-Bench", "GSM8K", "Alpaca", "a batch of chats", "of responses"],
    )
    def test_the_sets_that_people_have(self, record, chat, later, capsys):
        assert read(lines([record | {"custom_id": "a"}])) == [Prompt("a", "prompts", chat, later)]
        assert not capsys.readouterr().err

    def test_what_the_model_is_not_given_is_named(self, capsys):
        records = [{"prompt": "a", "context": "b"}, {"id": "empty", "conversations": []}]
        assert len(read(lines(records))) == 1
        assert re.search("left out: empty\n.*these keys: context", capsys.readouterr().err)

    def test_plain_lines_stay_text(self):
        texts = ["[INST] Grüße {{ 1 + 1 }}", '"Quoted", he said', "# no comment"]
        assert [each.chat for each in read("\n\n".join(texts))] == [[user(t)] for t in texts]
        assert read(json.dumps(texts), "prompts.json") == read("\n".join(texts))

    @pytest.mark.parametrize(
        "first", ['{"a": 1,} is not JSON. Why?', '{"a": 1} is JSON', '["b", "a"], sorted?', "{x}"]
    )
    def test_a_first_line_that_quotes_json_stays_text(self, first):
        assert [each.chat for each in read(f"{first}\nMore\n")] == [[user(first)], [user("More")]]

    def test_a_message_that_is_no_stored_answer_is_not_dropped_in_silence(self, capsys):
        assert read(lines([[user("Hi"), SYSTEM, ANSWER]]))[0].chat == [user("Hi")]
        assert "system (after the user's last message)" in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("text", "name", "cause"),
        [
            ("\n \n", "a.txt", "1 to 100000 prompts, got 0"),
            (lines(QUESTIONS)[:-9], "a.txt", "not valid JSON.*line 3"),
            ('{"prompt": "a",}\n', "a.txt", "not valid JSON"),
            ('["a", "b', "a.txt", "not valid JSON"),
            ('[\n"a",\n', "a.txt", "not valid JSON"),
            (
                lines([[user("a"), ANSWER, {"role": "tool"}]]),
                "a.jsonl",
                "ends in a message of tool",
            ),
            (lines([[user("a"), {"from": "observation"}]]), "a.jsonl", "tools are not supported"),
            ("[" * 10**5, "a.json", "not valid JSON"),
            ('{"text": "a"}', "a.jsonl", r"prompt 1: expected one of the keys.*\['text'\]"),
            ('{"prompt": "a", "turns": ["b"]}', "a.jsonl", "could be turns or prompt"),
            ('{"prompt": "a", "tools": [{}]}', "a.jsonl", "it has tools, but media and tools"),
            ('{"prompt": "a", "image_files": ["b"]}', "a.jsonl", "it has image_files"),
            (lines([[ANSWER | {"tool_calls": [1]}, user("a")]]), "a.jsonl", "it has tool_calls"),
            ("[" + "{}," * 5_000_000, "a.json", "at most 1000000 lists and objects"),
            ('{"turns": ["a"]}\n{"turns": []}', "a.jsonl", r"prompt 2: expected text, got \[\]"),
            (lines([[SYSTEM]]), "a.jsonl", 'no message has the role "user"'),
            (lines([[user([{"type": "image"}])]]), "a.jsonl", "expected text"),
            (lines([[user("a"), 3]]), "a.jsonl", "a message needs a role"),
            ("id,prompt\n1,a", "a.csv", "give prompts as JSON"),
            ("PAR1\0\0\1", "a.parquet", "not a text file"),
            ("a\n" * 100_001, "a.txt", "100000 prompts"),
        ],
        ids=lambda value: value[:20],
    )
    def test_what_cannot_be_read_names_its_place(self, text, name, cause):
        with pytest.raises(ValueError, match=cause):
            read(text, name)

    def test_a_sample_keeps_every_category(self):
        prompts = read_prompts(str(BUILT_IN))
        assert len(prompts) == 13
        assert sorted(each.category for each in every_nth(prompts, 3)) == (
            ["chat", "chat", "edit", "retrieval", "summary"]
        )
