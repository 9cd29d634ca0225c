"""Complete training runs on tiny models."""

import errno
import json
import os
import shutil
from functools import partial

import filelock
import pytest
import safetensors.torch
import torch

from tests.cli.conftest import cli  # noqa: F401
from tests.heads import oracles
from tests.heads.test_decoding import TINY, load_target
from tests.heads.test_logits import decode_and_check
from tests.hf import families, replay, tiny
from tests.hf.tiny import BATCH
from treespec import hf
from treespec.drafters import Merged
from treespec.generation import _parts
from treespec.hf import Engine, Stats, generate, load_drafter
from treespec.training import _chats, _fitting, _folder, _measuring
from treespec.training._chats import Chats
from treespec.training._student import Student

train = partial(hf.train, head=True)
TOKENIZER, SHORT = tiny.tokenizer(64), 0.1
UNSEEN = [
    TOKENIZER.encode(each) for each in ["these", "words", "never", "came", "while", "training"]
]


def passes(model, drafter):
    stats = Stats()
    for ids in map(torch.tensor, UNSEEN):
        found = generate(
            model, ids[None], max_new_tokens=16, drafter=drafter, nodes=15, stats=stats
        )
        assert found.equal(model.generate(ids[None], max_new_tokens=16))
    return stats.passes


def files(folder):
    return {each.name: each.read_bytes() for each in folder.glob("*.safetensors")}


def test_a_trained_drafter_takes_far_fewer_passes_and_speculators_reads_it(
    tmp_path, clock, monkeypatch
):
    speculators = pytest.importorskip("speculators")
    model, folder, state = load_target(), tmp_path / "drafter", torch.get_rng_state()
    trained = train(model, TOKENIZER, folder, minutes=1)
    assert 58 < clock.now <= 60.2
    assert torch.get_rng_state().equal(state)
    assert all(each.grad is None for each in model.parameters())
    assert trained.tokens_per_pass > 1.5

    untrained = _folder.Folder(tmp_path, None)
    untrained.save_head(*Student(model, None).checkpoint(torch.arange(64)))
    heads = [load_drafter(each, model, lookup=False) for each in (folder, tmp_path)]
    assert passes(model, heads[0]) < 0.7 * passes(model, heads[1])
    assert passes(model, folder) < 0.85 * passes(model, tmp_path)
    assert passes(model, Merged.load(folder / "lookup.safetensors")) < 0.9 * passes(model, None)

    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.speculators_config.verifier.name_or_path = model.name_or_path
    config.transformer_layer_config._attn_implementation = "sdpa"
    theirs = speculators.SpeculatorModel.from_pretrained(folder, config=config).float().eval()
    theirs.embed_tokens.weight.data = model.get_input_embeddings().weight.data
    draft_vocabulary = torch.arange(len(theirs.d2t)) + theirs.d2t
    assert len(draft_vocabulary) < 64
    oracle = oracles.eagle3_oracle(model, theirs, heads[0].layers)
    monkeypatch.setattr(tiny, "VOCABULARY", 64)
    decode_and_check(oracles.Case(model, folder, oracle, draft_vocabulary), monkeypatch, BATCH)


def test_a_folder_follows_vllms_rules_and_has_no_local_path(tmp_path):
    train(model := load_target(), TOKENIZER, tmp_path, minutes=SHORT)
    # vLLM loads the safetensors files that an index names, and fails on a tensor it does not know.
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    layer = ["input_layernorm", "hidden_norm", "post_attention_layernorm"]
    layer += [f"self_attn.{each}_proj" for each in "qkvo"]
    layer += [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
    modules = ["fc", "fc_norm.0", "fc_norm.1", "fc_norm.2", "norm", "lm_head"]
    modules += [f"layers.0.{each}" for each in layer]
    names = {"d2t", "t2d", *(f"{each}.weight" for each in modules)}
    assert index == dict.fromkeys(names, "model.safetensors")
    assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() == names
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["speculators_model_type"], config["fc_norm"]) == ("eagle3", True)
    assert config["transformer_layer_config"]["model_type"] == "llama"
    assert len(config["eagle_aux_hidden_state_layer_ids"]) == 3
    assert config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] == 3
    assert config["speculators_config"]["verifier"]["name_or_path"] is None
    for file in filter(os.path.isfile, tmp_path.rglob("*")):
        assert not any(os.fsencode(each) in file.read_bytes() for each in (TINY, tmp_path))

    (tmp_path / "model.safetensors.index.json").unlink()  # as the first release wrote a folder
    assert passes(model, tmp_path) < passes(model, load_drafter(tmp_path, model, lookup=False))


@pytest.mark.parametrize(
    ("name", "recorded"),
    [("owner/model", True), ("gpt2", True), ("my/model", False), ("/gone/model", False)],
)
def test_only_a_name_on_the_hub_is_recorded(name, recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("my/model")
    (model := load_target()).name_or_path = name
    verifier = Student(model, None).checkpoint(torch.arange(64))[0]["speculators_config"][
        "verifier"
    ]
    assert verifier["name_or_path"] == (name if recorded else None)


def test_files_that_systems_leave_in_a_folder_are_ignored(tmp_path):
    (tmp_path / "lost+found").mkdir()
    kept = [tmp_path / each for each in (".DS_Store", "Thumbs.db", "film.part", ".film.part")]
    for each in *kept, (ours := tmp_path / f".{'a1' * 16}.part"):
        each.touch()
    train(model := load_target(), TOKENIZER, tmp_path, minutes=SHORT / 10, head=False)
    assert ([each.exists() for each in kept], ours.exists()) == ([True] * 4, False)
    count = len(Chats(chats := tmp_path / "chats" / "training"))
    for name in "._0.text", "0 (1).text":
        (chats / name).write_bytes(b"\0\5\x16\7")
    assert len(Chats(chats)) == count
    train(model, TOKENIZER, tmp_path, minutes=SHORT / 10, head=False)


@pytest.mark.parametrize("kind", ["hybrid", "peft", "chains", "one layer, bfloat16"])
def test_other_kinds_of_model(kind, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}a{{ m.content }}b{% endfor %}"
    if kind == "peft":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        model = peft.get_peft_model(tiny.build("llama"), config).eval()
    elif kind == "hybrid":
        model = families.build("qwen3_5_text")
    elif kind == "chains":
        model = tiny.build("bloom")
    else:
        model = tiny.build("gpt2", num_hidden_layers=1).bfloat16()
    train(model, tokenizer, tmp_path, minutes=SHORT)
    stats, options = Stats(), {"max_new_tokens": 20}
    found = generate(model, tiny.PROMPT, **options, drafter=tmp_path, nodes=7, stats=stats)
    assert found.equal(generate(model, tiny.PROMPT, **options, nodes=0))
    assert stats.rows > stats.passes


def test_the_chats_hold_the_targets_own_states_and_logits(tmp_path):
    """The prompts share a prefix, so some of the states come from another chat's pass."""
    model = load_target()
    prompts = [
        [{"role": "system", "content": "shared" * 3}, {"role": "user", "content": c}]
        for c in "abcdefghi"
    ]
    train(model, TOKENIZER, tmp_path, minutes=SHORT * 3, prompts=prompts)
    layers, asked = load_drafter(tmp_path, model).layers, {}
    for name in "training", "held-out":
        chats, asked[name] = Chats(tmp_path / "chats" / name), set()
        for number in chats.state_bytes:
            chat = chats.read(number, with_states=True)
            output = model(chat.tokens[None, :-1].long(), output_hidden_states=True)
            states = torch.cat([output.hidden_states[at][0] for at in layers], -1)
            torch.testing.assert_close(chat.states.float(), states, rtol=0.01, atol=0.01)
            logits = output.logits[0, chat.prompt_length - 1 :].topk(12).values
            torch.testing.assert_close(chat.top_logits, logits, rtol=0, atol=1e-3)
            asked[name].add(TOKENIZER.decode(chat.tokens[: chat.prompt_length]))
    assert len(asked["held-out"]) == 1
    assert sorted(asked["training"] | asked["held-out"]) == ["shared" * 3 + c for c in "abcdefghi"]
    assert not asked["training"] & asked["held-out"]


def test_the_table_alone_and_then_a_head(tmp_path):
    model = load_target()
    hf.train(model, TOKENIZER, tmp_path, minutes=SHORT)  # The default on a CPU
    assert [*files(tmp_path)] == ["lookup.safetensors"]
    assert type(load_drafter(tmp_path, model)) is Merged
    engine = Engine(model, drafter=tmp_path)
    request = engine.add(UNSEEN[0], max_new_tokens=9)
    while engine.busy:
        engine.step()
    assert (
        request.tokens
        == model.generate(torch.tensor(UNSEEN[:1]), max_new_tokens=9)[0, -9:].tolist()
    )
    with pytest.raises(ValueError, match="no head"):
        load_drafter(tmp_path, model, lookup=False)
    train(model, TOKENIZER, tmp_path, minutes=SHORT)
    assert len(before := files(tmp_path)) == 2
    steps, step = [], _fitting.Fitter.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fitting.Fitter, "step", lambda *given: steps.append(step(*given)))
        hf.train(model, TOKENIZER, tmp_path, minutes=SHORT)
    assert steps, "a folder's head is trained further by default"
    assert files(tmp_path).keys() == before.keys()


def test_a_head_to_start_from_keeps_its_layers_and_what_it_knows(tmp_path):
    model = load_target()
    train(model, TOKENIZER, tmp_path / "a", minutes=SHORT, start_from=TINY / "eagle3")
    train(model, TOKENIZER, tmp_path / "b", minutes=SHORT)
    further, new, first = (
        load_drafter(each, model, lookup=False)
        for each in (tmp_path / "a", tmp_path / "b", TINY / "eagle3")
    )
    assert further.layers == first.layers != new.layers
    assert passes(model, further) < min(0.8 * passes(model, new), 1.15 * passes(model, first))
    with pytest.raises(ValueError, match="only an EAGLE-3 head"):
        train(model, TOKENIZER, tmp_path / "c", start_from=TINY / "dflash")


def test_ctrl_c_leaves_a_drafter_and_the_next_run_goes_on(tmp_path, monkeypatch):
    model, step = load_target(), _fitting.Fitter.step

    def interrupted(fitter, part):
        step(fitter, part)
        if fitter.steps == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_fitting.Fitter, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train(model, TOKENIZER, tmp_path, minutes=100)
    before, chats = files(tmp_path), len(Chats(tmp_path / "chats" / "training"))
    assert len(before) == 2
    assert passes(model, tmp_path) < 96
    train(model, TOKENIZER, tmp_path, minutes=3 * SHORT)
    assert all(data != before[name] for name, data in files(tmp_path).items())
    assert len(Chats(tmp_path / "chats" / "training")) > chats


def test_a_worse_head_or_a_full_disk_leaves_the_saved_drafter(tmp_path, monkeypatch):
    model = load_target()
    train(model, TOKENIZER, tmp_path, minutes=2 * SHORT)
    head = files(tmp_path)["model.safetensors"]
    monkeypatch.setattr(_fitting, "LEARNING_RATE", 100.0)
    train(model, TOKENIZER, tmp_path, minutes=SHORT)
    before, sync = files(tmp_path), os.fsync
    assert before["model.safetensors"] == head

    def full(descriptor):
        if os.fstat(descriptor).st_size > len(before["lookup.safetensors"]) / 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"cannot write .*: No space left"):
        train(model, TOKENIZER, tmp_path, minutes=SHORT)
    assert files(tmp_path) == before
    assert not [*tmp_path.rglob("*.part")]


def test_the_chats_on_disk_stay_within_their_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(_chats, "MAX_STATE_BYTES", 200_000)
    monkeypatch.setattr(_chats, "MAX_TOKENS", 1000)
    train(load_target(), TOKENIZER, tmp_path, minutes=6 * SHORT)
    chats = Chats(tmp_path / "chats" / "training")
    assert min(chats.answer_tokens) > 0
    assert sum(chats.answer_tokens.values()) <= 1000
    assert 0 < sum(chats.state_bytes.values()) <= 200_000


def test_a_folder_that_is_not_its_own_is_left_alone(tmp_path):
    model, theirs, ours = (
        load_target(),
        shutil.copytree(TINY / "eagle3", tmp_path / "a"),
        tmp_path / "b",
    )
    for path, cause in (theirs, "did not write"), (theirs / "config.json", "is a file"):
        with pytest.raises(ValueError, match=cause):
            train(model, TOKENIZER, path)
    assert sorted(os.listdir(theirs)) == sorted(os.listdir(TINY / "eagle3"))
    train(model, TOKENIZER, ours, minutes=SHORT, head=False)
    with filelock.FileLock(ours / "chats" / "lock"), pytest.raises(ValueError, match="another run"):
        train(model, TOKENIZER, ours)
    model.lm_head.weight.data[0] += 1
    with pytest.raises(ValueError, match="trained for other weights"):
        train(model, TOKENIZER, ours)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"minutes": 0}, "minutes must be"),
        ({"minutes": "5"}, "minutes must be"),
        ({"prompts": "a file.txt"}, "prompts must be a list"),
        ({"prompts": []}, "must not be empty"),
        ({"prompts": ["a", 3]}, r"prompts\[1\] must be"),
        ({"prompts": ["a" * 3000]}, "all prompts have over 2048 tokens"),
        ({"head": False, "start_from": "a"}, "no head is being trained"),
    ],
)
def test_bad_input_is_named(options, cause, tmp_path):
    with pytest.raises((TypeError, ValueError), match=cause):
        train(load_target(), TOKENIZER, tmp_path, **options)


@pytest.mark.filterwarnings("ignore:treespec decodes")
def test_a_model_that_gets_no_drafts_is_refused(tmp_path):
    model = load_target()
    model.model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"no drafter can help this model.*hook"):
        train(model, TOKENIZER, tmp_path)


def test_the_speed_up_is_over_the_default_on_questions_unlike_the_models_own(tmp_path, monkeypatch):
    calls, tokenizer, answer = [], tiny.tokenizer(64), _measuring._answer

    def noting(model, options, prompt, *limits):
        text = answer(model, options, prompt, *limits)
        if "stats" in options and "nodes" not in options:
            calls.append((tokenizer.decode(prompt), "drafter" in options, text))
            options["stats"].verify_seconds += 1e6 * len(text) / (1 + 2 * calls[-1][1])
        return text

    monkeypatch.setattr(_measuring, "_answer", noting)
    trained = hf.train(load_target(), tokenizer, tmp_path, minutes=SHORT)
    (prompt, is_ours, text), second = calls[:2]
    assert ("newcity" in prompt, is_ours, second) == (True, False, (prompt, True, text))
    assert trained.speedup == pytest.approx(3, rel=0.01)


def test_the_command_says_when_there_is_no_gain(cli, monkeypatch):  # noqa: F811
    for each in load_target(), TOKENIZER:
        each.save_pretrained("m")
    monkeypatch.setattr(_measuring, "speedup", lambda *_: 0.98)
    status, out, _ = cli("train", "m", "--out", "d", "--minutes", SHORT)
    assert (status, "0.98x" in out, "no clear gain" in out) == (0, True, True)
    assert "--drafter" not in out


def test_the_command_and_a_table_for_another_tokenizer(cli, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(_measuring, "speedup", lambda *_: 1.3)
    for each in load_target(), TOKENIZER:
        each.save_pretrained("my model")
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"turns": ["first", "second"]}))
    status, out, err = cli(
        "train", "my model", "--out", "d", "--head", "--minutes", 0.5, "--prompts", "prompts.jsonl"
    )
    assert (status, "tokens a pass on held-out" in err) == (0, True)
    assert out.endswith("treespec serve 'my model' --drafter d\n")
    chats = Chats(tmp_path / "d" / "chats" / "training")
    asked = [
        TOKENIZER.decode(c.tokens[: c.prompt_length]) for c in map(chats.read, chats.answer_tokens)
    ]
    assert {each[-5:] for each in asked} == {"first", "econd"}
    assert cli("generate", "--model", "my model", "--drafter", "d", "--compare", "abc").status == 0
    assert "did not write" in cli("train", "my model", "--out", "my model").err
    tiny.tokenizer(63).save_pretrained("my model")
    status, _, err = cli("generate", "--model", "my model", "--drafter", "d", "abc")
    assert (status, "made for another tokenizer" in err) == (2, True)
    os.remove("d/config.json")
    with pytest.raises(ValueError, match="not for this tokenizer of 24"):
        load_drafter("d", tiny.build("llama"))


def test_without_its_chats_a_short_run_keeps_the_table(tmp_path):
    model = load_target()
    train(model, TOKENIZER, tmp_path, minutes=4 * SHORT, head=False)
    before = files(tmp_path)
    shutil.rmtree(tmp_path / "chats")
    train(model, TOKENIZER, tmp_path, minutes=SHORT / 10, head=False)
    assert files(tmp_path) == before
    train(model, TOKENIZER, tmp_path, minutes=SHORT / 10)
    assert len(files(tmp_path)) == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_chats_are_recorded_inside_graphs(device, tmp_path, monkeypatch):
    if device == "cpu":
        replay.install(monkeypatch)
        monkeypatch.setattr(_parts, "_takes_graphs", lambda *_: True)
    model = load_target().to(device)
    train(model, TOKENIZER, tmp_path, minutes=SHORT)
    chats, layers = Chats(tmp_path / "chats" / "training"), load_drafter(tmp_path, model).layers
    chat = chats.read(max(chats.answer_tokens, key=chats.answer_tokens.get), with_states=True)
    output = model(chat.tokens[None, :-1].to(device, torch.long), output_hidden_states=True)
    states = torch.cat([output.hidden_states[at][0] for at in layers], -1).cpu()
    assert len(chat.top_tokens) > 5
    torch.testing.assert_close(chat.states.float(), states, rtol=0.02, atol=0.02)
