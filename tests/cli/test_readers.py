"""A file gives the right value, or a message that names the cause. It is never guessed at."""

import json
import time
from pathlib import Path

import pytest

from treespec import Topology, TreeShape
from treespec.cli._files import read_text
from treespec.cli._readers import read_costs, read_rates, read_tree

CHOICES = [[0], [1], [0, 0]]
TUPLES = "[(0,), (1,), (0, 0)]"
MEDUSA = f"# Trees\nimport os\n\na = [[0], [0, 0]]\nb = {TUPLES}\nb_again = [[1], [0], [0, 0]]\n"
VLLM = {"model": "https://x.org/run #3", "speculative_token_tree": TUPLES, "sizes": [1, 2, 4]}
TRTLLM = f"""\
cuda_graph_config:
  batch_sizes: [1, 2, 4]  # not a shape
  tag: !!python/object/apply:os.system [echo]
speculative_config:
  decoding_type: Eagle
  medusa_choices: null
  eagle_choices: {CHOICES}
"""


@pytest.mark.parametrize(
    "text",
    [
        TRTLLM,
        TRTLLM.replace(str(CHOICES), TUPLES),
        TRTLLM.replace(str(CHOICES), f'"{TUPLES}"'),
        TRTLLM.replace(str(CHOICES), "\n  - - 0\n  - [1]\n  - - 0\n    - 0"),
        f"base: &tree {CHOICES}\n---\nmodels:\n- name: x\n  choices: {CHOICES}",
        f"base: &tree {CHOICES}\nspec:\n  eagle_choices: *tree",
        "- [0]\n- [1]\n- [0, 0]",
        json.dumps(VLLM),
        json.dumps({"speculative_config": json.dumps(VLLM), "ok": True}, indent=2),
        "// settings\n" + json.dumps(VLLM | {"on": True}, indent=2).replace("\n}", ",\n}"),
        f"llm = LLM(model=name, speculative_config={VLLM})",
        f'--eagle_choices="{CHOICES}"',
        f"python run.py --max_len 9 \\\n  --medusa_choices {CHOICES} --fast",
        f"vllm serve x --speculative-config '{json.dumps(VLLM)}' --port 80",
        f"mc_sim_7b_63: list[list[int]] = {TUPLES}",
        f"class A:\n  def f(self):\n    self.choices = {CHOICES}\n    self.depth = 2",
        f"cfg = {{'depth': 2}}\ncfg['medusa_choices'] = {CHOICES}",
        "[(0), (1), (0, 0)]",
        f"```python\ntree = {CHOICES}\n```",
    ],
    ids=range(19),
)
def test_a_tree_inside_an_engines_settings(text):
    assert read_tree(text) == Topology.from_choices(CHOICES)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("shape: 1,2\nmodel: x", None),
        ('{"model": "x", "shape": [1, 2]}', None),
        ("shape = 1,2  # a: b", None),
        ("small: 1,2\nlarge: 2,2,2", "small"),
        ("a:\n  tree: [1, 2]\nb:\n  tree: [2, 2]", "a.tree"),
        ("mine = [1, 2]", "mine"),
        ("mine = [1, 2]", None),
        ("sizes: 1,2", "sizes"),
    ],
)
def test_a_shape_inside_settings(text, name):
    assert read_tree(text, name) == TreeShape([1, 2])


def test_show_names_a_files_trees_and_name_picks_one(cli):
    Path("choices.py").write_text(MEDUSA)
    status, _, err = cli("show", "choices.py")
    assert (status, "any of a, b, b_again: pick one with --name" in err) == (2, True)
    assert cli("show", "choices.py", "--name", "b") == cli("show", CHOICES)
    assert "nothing named c; the trees are: a, b" in cli("show", "choices.py", "--name", "c").err
    assert cli("show", '--eagle_choices="[[0]]"') == cli("show", "--eagle_choices", "[[0]]")
    assert cli("show", "--eagle_choices=[[0]]") == cli("show", "[[0]]")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sizes: [1, 2]\nmodel: x", "no list of choices in sizes, model"),
        ('{"choices": [[0]], "choices": [[1]]}', "any of choices, choices"),
        ("a = [[0], [1]\nb = 2", r"as Python: '\[' was never closed"),
        ("choices = [[0]] + [[1]]", "expected|must"),
        ("choices = __import__('os').mkdir('ran')", "must"),
        ('{"num_speculative_tokens": 3}', "may be a shape or another setting"),
        ("depth: 3", "may be a shape or another setting"),
        ('{"cuda_graph_batch_sizes": [1, 2, 4]}', "may be a shape or another setting"),
        ("a = [[0], [1]]\na += [[0, 0]]", "a change at line 2"),
        ("a = [[0], [1]]\na.append([0, 0])", "a change at line 2"),
        ("a = [[0], [1]]\na = a[:1]", "a change at line 2"),
        ("a = [[0], [1]]\na[1].append(0)", "a change at line 2"),
        ("a = [[0], [1]]\nfor a in b: pass", "a change at line 2"),
        ("self.choices = [[0]]\ngrid = [[0], [1]]", "any of choices, grid"),
        ("choices: [[0], [true]]", "must be an integer"),
    ],
)
@pytest.mark.usefixtures("cli")
def test_what_is_no_tree(text, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        read_tree(text)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "0.6,0.3",
        "0.6 0.3",
        "60%, 30%",
        "0,6;0,3",
        "0.6\n0.3\n\n",
        "0.6  # rank 0, by far\n// then\n0.3",
        "rates = [0.6, 0.3,]",
        "(0.6, 0.3)",
        '{"rates": [0.6, 0.3]}',
        '{"old": {"rates": [0.1]}, "rates": [0.6, 0.3]}',
        '{"url": "https://x.org", "note": "run #3", "rates": [0.6, 0.3], "depth": 9}',
        "model: x\nrates:\n  - 6e-1\n  - .3",
        "std = [0.1, 0.1]\nrates = [0.6, 0.3]",
        "Acceptance rates\nrank,rate\n0,0.6\n1,0.3",
        "Exported,2026\nrank,rate\n0,6E-01\n1,3E-01",
        "rank;rate\n1;0,6\n2;0,3",
        "rate,std\n0.6,0.01\n0.3,0.01",
        "rate,p5,p95\n0.6,0.5,0.7\n0.3,0.2,0.4",
        "rate,run1,run2\n0.6,0.5,0.7\n0.3,0.2,0.4",
        "trials,rate_std,Acceptance rate (%)\n100,0.01,60%\n100,0.01,30%",
        "rank\trate\tnote\n0\t0.6\twarm; 3 runs\n1\t0.3\tcold; 4, 5",
        'note,rate\n"run #3, warm",0.6\na;b;c;d,0.3',
        '"0,6","0,3"',
        "top2,top1\n0.3,0.6",
        '```json\n// measured\n{"rates": [0.6, 0.3], "model": "x",}\n```',
        "note,rate,rank\n,(share),\nchecked,0.6,0\nchecked,0.3,1",
        "| rank | rate |\n|---|---|\n| 0 | 0.6 |\n| 1 | 0.3 |",
    ],
)
def test_rates_as_people_write_them(text):
    assert read_rates(text) == [0.6, 0.3]


@pytest.mark.parametrize(
    "text",
    [
        "[[0.6, 0.3], [0.5]]",
        "0.6\t0.3\n0.5",
        "depth,top1,top2,trials\n1,0.6,0.3,99\n2,0.5,,60",
        ",depth1,depth2\nrank0,0.6,0.5\nrank1,0.3,",
        "rank,depth 2,depth 1\n0,0.5,0.6\n1,,0.3",
        ",rank0,rank1\ndepth1,0.6,0.3\ndepth2,0.5",
    ],
)
def test_rates_by_depth(text):
    assert read_rates(text) == [[0.6, 0.3], [0.5]]


@pytest.mark.parametrize(
    "text",
    [
        "1:10,2:10.5,4:11,8:25",
        "1=10 2=10.5 4=11 8=25",
        "{1=10, 2=10.5, 4=11, 8=25}",
        "costs:\n  1: 10\n  2: 10.5\n  4: 11\n  8: 25",
        "gpu: x\ncosts:\n  1: 10\n  2: 10.5\n  4: 11\n  8: 25",
        '{"1": 10, "2": 10.5, "4": 11, "8": 25}',
        '{"gpu": "x", "verify_costs": {"1": 10, "2": 10.5, "4": 11, "8": 25}}',
        "costs = {1: 10, 2: 10.5, 4: 11, 8: 25}",
        "[(1, 10), (2, 10.5), (4, 11), (8, 25)]",
        "width,ms\n1,10\n2,10.5\n4,11\n8,25\n",
        ",width,runs,time (ms),tokens/s\n0,1,5,10,1\n1,2,5,10.5,1\n2,4,5,11,1\n3,8,5,25,1",
        "width,ms/pass,ms_per_token\n1,10,10\n2,10.5,5\n4,11,3\n8,25,3",
        "width,tokens_per_sec,duration\n1,1,10\n2,1,10.5\n4,1,11\n8,1,25",
        "ms,bandwidth,Rows\n10,9,1\n10.5,9,2\n11,9,4\n25,9,8",
        "ms;width\n10;1\n10,500;2\n11;4\n25;8",
        'width,ms\n1,10\n2,"10,5"\n4,"11,000"\n8,25',
        "1 10\n2 10.5\n4.0 11\n8 25",
    ],
)
def test_costs_as_people_write_them(text):
    assert read_costs(text) == {1: 10, 2: 10.5, 4: 11, 8: 25}


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (read_costs, 'width,us\n1,950\n4,"1,020"', "line 3: 1,020 may be 1020 or 1.02;"),
        (read_costs, "width\tus\n1\t1,020\n4\t1,125", "line 2: 1,020 may be 1020 or 1.02;"),
        (read_costs, "width;us\n1;950\n4;1,020", "line 3: 1,020 may be 1020 or 1.02;"),
        (read_costs, "width;us\n1;950\n4;1.020", "line 3: 1.020 may be 1020 or 1.02;"),
        (read_costs, "width,us\n1,950\n4,1,020", "line 3 has more numbers than the header"),
        (read_costs, '1,9\n"1,024",50', "a width must be a whole number, got '1,024'"),
        (
            read_costs,
            "width,min ms,max ms\n1,9,10",
            "one column time.* found width, min ms, max ms",
        ),
        (read_costs, "width,tokens/s\n1,100\n4,360", "such as ms, and found width, tokens/s"),
        (read_costs, "width,tok_s\n1,100\n4,360", "found width, tok s"),
        (read_costs, "width,ms,time\n1,9,10", "one column time.* found ms, time"),
        (read_costs, "tokens,ms\n1,9", "one column width, and found tokens, ms"),
        (read_rates, "rank,reject_rate\n0,0.4", "one column rate.* found rank, reject rate"),
        (read_rates, "misses\n0.4\n0.2", "found misses"),
        (read_rates, "0,1\n0.6,0.3\n0.5", "found a data frame's 0, 1"),
        (read_rates, ",0\n0,0.6\n1,0.3", "found a data frame's"),
        (read_rates, "rates = [0.6, 0.3]\nrates = rates[:1]", "a change at line 2|any of"),
        (read_costs, "costs = {1: 10}\ncosts[4] = 11", "a change at line 2"),
        (read_rates, "position,acceptance_rate\n0,0.5\n1,0.3", "may be a rank or a depth"),
        (read_rates, "depth,top1,top2,top5\n1,0.5,0.2,0.1", "columns must count up"),
        (read_rates, "depth,hit,miss\n1,0.6,0.4", "found depth, hit, miss"),
        (read_rates, "depth,top1,top2,rate\n1,0.5,0.2,0.7", "found rate, top1, top2"),
        (read_costs, '{"1": 9, "1": 10}', "the width 1 twice"),
        (read_costs, '{"a100": {"1": 9}, "h100": {"1": 5}}', 'the key "costs", got a100, h100'),
        (read_rates, "mean,std\n0.6,0.01\n0.2,0.01", "found mean, std"),
        (read_rates, "rate\nn/a\n0.2", "line 2: expected a number"),
        (read_rates, "rank,a1,a2\n0,0.6,0.3\n1,0.2,0.1", "depth2..., and found rank, a1, a2"),
        (read_rates, "rank,rate\n0,0.6\n2,0.3", "must count up"),
        (read_rates, "rank,rate\n0,0.6\n1,\n2,0.1", "line 3: expected a number"),
        (read_rates, '{"a": {"rates": [0.1]}, "b": {"rates": [0.6]}}', "any of a.rates, b.rates"),
        (read_rates, '{"model": "x", "std": [0.1]}', 'the key "rates", got model, std'),
    ],
)
def test_what_can_be_read_in_two_ways_names_both(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


def test_rates_that_rise_get_a_warning(cli):
    plan = "plan", "--costs", "1:10,4:11", "--rates"
    status, _, err = cli(*plan, "0.0,0.6,0.2")
    assert (status, "rates should fall" in err, "Sequoia" in err) == (0, True, True)
    assert cli(*plan, "0.6,0.1,0.11").err == ""


BOMB = "a0: &a0 [[0], [1]]\n" + "".join(
    f"a{at + 1}: &a{at + 1} [{f'*a{at},' * 9}]\n" for at in range(20)
)


@pytest.mark.parametrize("read", [read_tree, read_rates, read_costs])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB, "aliases expand"),
        (f'a: &a "{[[0]] * 20_000}"\nb: [{"{c: *a}," * 9_000}]', "aliases expand"),
        ("a: &a [[*a]]\nb: 1", "nest at most"),
        ("[" * 100_000, "nest at most"),
        ('{"a":' * 50 + "[1]" + "}" * 50, "nest at most"),
        ("a: b c\nd: " + "[" * 100_000, "nest"),
        ("a = 1\nb = [1]\nc = " + "-" * 100_000 + "1", "nest at most"),
        ("[" + "[0]," * 4_000_000, "at most 131070 lists"),
        ("{" + '"k": [1],' * 100_000, "lists and keys|70000 entries"),
        ("a: b c\nd: [" + "0, " * 100_000 + "]", "at most 256 KiB"),
        ("[" + "0.1," * 4_000_000 + "0]", "at most 300000 numbers"),
    ],
    ids=range(11),
)
def test_a_text_past_a_limit_is_refused_quickly(read, text, cause):
    start = time.process_time()
    with pytest.raises(ValueError, match=cause):
        read(text)
    assert time.process_time() - start < 5  # An unbounded parser would take minutes.


def test_the_largest_saved_plan_opens():
    choices = [[first] for first in range(255)]
    choices += [[first, second] for first in range(255) for second in range(256)]
    assert read_tree(json.dumps(choices)).width == read_tree(f"a = {choices}").width == 65_536


@pytest.mark.usefixtures("cli")
class TestEncodings:
    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
    def test_a_table_with_a_title(self, encoding):
        Path("a.csv").write_text("Café, µs\r\nwidth;µs\r\n1;10\r\n2;10,5\r\n", encoding, newline="")
        assert read_costs(read_text("a.csv")) == {1: 10, 2: 10.5}

    @pytest.mark.parametrize(
        ("text", "encoding"),
        [
            ("Привет, как дела? Расскажи, какая сейчас погода", "cp1251"),
            ("Résumé du café: où est l'été ?", "cp1252"),
            ('Fix <meta charset="iso-8859-1"> Grüße', "utf-8"),
            ("%PDF-1.4 is what? Grüße", "utf-8"),
            ("a" * 300_000 + "é", "utf-8"),
        ],
        ids=range(5),
    )
    def test_a_prompt_is_right(self, text, encoding):
        Path("a.txt").write_text(text, encoding)
        assert read_text("a.txt") == text

    @pytest.mark.parametrize(
        "text", ["Grüße aus München é", "Meet at the café. " + "Yes. " * 99 + "é"]
    )
    def test_a_prompt_that_is_cut_inside_a_character(self, text):
        Path("a.txt").write_bytes(text.encode()[:-1])
        with pytest.raises(ValueError, match="is cut off"):
            read_text("a.txt")
