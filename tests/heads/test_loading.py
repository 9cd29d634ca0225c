"""A head that does not fit is refused before any decoding, with the cause."""

import json
import pickle
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch

from tests.heads.oracles import rewrite
from tests.heads.test_decoding import TINY, fixed, load_target, passes, predicted, target
from tests.hf import tiny
from tests.hf.test_refusals import assert_refused
from treespec import drafters
from treespec.hf import load_drafter


@pytest.fixture
def copied(tmp_path):
    return lambda head: shutil.copytree(TINY / head, tmp_path / head)


def assert_drafts_as_before(head, folder):
    assert passes(head, folder, load_target(), shape=fixed(head, "chain")) == predicted(
        head, "chain"
    )


def inner(**changes):
    return lambda c: c | {"transformer_layer_config": c["transformer_layer_config"] | changes}


def outer(**changes):
    return lambda config: config | changes


@pytest.mark.parametrize("head", ["eagle3", "dflash"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (inner(hidden_size=128), "width is 128, not 64"),
        (inner(vocab_size=99), "vocabulary is 99, not 64"),
        (inner(num_hidden_layers=10**9), "num_hidden_layers must be in"),
        (inner(intermediate_size=7), r"mlp.\w+.weight has shape"),
        (inner(hidden_size="64"), "hidden_size must be a count"),
        (inner(hidden_act="wiggle"), "wiggle"),
        (inner(num_attention_heads=0), "config"),
        (inner(use_gate=True), "transformer_layer_config.use_gate=True is unknown"),
        (inner(rope_parameters={"rope_theta": 1e4, "partial_rotary_factor": 0.5}), "rotary"),
        (outer(new_trick=3), "new_trick=3 is unknown"),
        (outer(target_hidden_size=32), "target_hidden_size=32"),
        (outer(draft_vocab_size=50), "lm_head.weight has shape"),
        (outer(speculators_model_type="peagle"), "its type is 'peagle'"),
        (
            lambda c: {k: [1, 3, 6] if k.endswith("layer_ids") else v for k, v in c.items()},
            r"layers \[1, 3, 6\], and the target has 5",
        ),
        (lambda c: c["transformer_layer_config"], "not that of an EAGLE-3.*assistant_model="),
        (lambda c: [c], "must hold an object"),
    ],
)
def test_a_config_that_does_not_fit(copied, head, change, cause):
    rewrite(folder := copied(head), config=change)
    assert_refused(target(), f"cannot draft with .*{head}: .*{cause}", drafter=folder)


@pytest.mark.parametrize("head", ["eagle3", "dflash"])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fc.weight": None}, "lacks the tensors fc.weight"),
        ({"lm_head.weight": None}, "lacks the tensors lm_head.weight"),
        ({"d2t": None}, "needs an integer tensor d2t"),
        ({"d2t": torch.full((56,), 9)}, "d2t names tokens outside"),
        ({"gate.weight": torch.ones(3)}, "unknown tensors gate.weight"),
        ({"norm.weight": torch.ones(64, dtype=torch.int8)}, "norm.weight is quantised"),
    ],
)
def test_tensors_that_do_not_fit(copied, head, changes, cause):
    folder = copied(head)
    rewrite(folder, tensors=lambda t: {k: v for k, v in (t | changes).items() if v is not None})
    assert_refused(target(), cause, drafter=folder)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "not JSON"),
        ("config.json", b"[" * 10**5, "not JSON"),
        ("config.json", b" " * 2**21, "over 1048576 bytes"),
        ("model.safetensors", None, "neither model.safetensors nor"),
        ("model.safetensors", b"version https://git-lfs", "model.safetensors is damaged"),
    ],
    ids=range(6),
)
def test_a_file_that_is_missing_or_damaged(copied, file, content, cause):
    path = copied("eagle3") / file
    path.unlink() if content is None else path.write_bytes(content)
    assert_refused(target(), cause, drafter=path.parent)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_another_editor(copied, encoding):
    file = copied("eagle3") / "config.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_drafts_as_before("eagle3", file.parent)


@pytest.mark.parametrize("form", ["shards", "pickle"])
def test_other_files_of_tensors(copied, form):
    file = copied("eagle3") / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    file.unlink()
    if form == "pickle":
        torch.save(tensors, file.with_name("pytorch_model.bin"))
    for shard in range(2 * (form == "shards")):
        part = dict([*tensors.items()][shard::2])
        safetensors.torch.save_file(part, file.with_name(f"model-{shard}-of-2.safetensors"))
    assert_drafts_as_before("eagle3", file.parent)


def test_no_code_of_a_checkpoint_runs(copied, tmp_path):
    folder, trace = copied("eagle3"), tmp_path / "ran"
    (folder / "config.py").write_text(f"open({str(trace)!r}, 'w')")
    rewrite(folder, outer(auto_map={"": "config.Eagle3SpeculatorConfig"}))
    load_drafter(folder, target())

    class Planted:
        def __reduce__(self):
            return open, (str(trace), "w")

    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Planted(), 2))
    assert_refused(target(), "holds more than tensors", drafter=folder)
    assert not trace.exists()


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    """From the Hub's own cache, offline."""
    repository, commit = tmp_path / "models--owner--head", "0" * 40
    shutil.copytree(TINY / "dflash", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_drafts_as_before("dflash", "owner/head")
    for name in ("owner/other", "./no/such/folder"):
        assert_refused(target(), f"{name} is not a folder, and the Hub", OSError, drafter=name)


def test_a_head_serves_only_the_model_that_it_was_loaded_for():
    model = load_target()
    drafter = load_drafter(TINY / "eagle3", model)
    assert_refused(target(), "loaded for another model", drafter=drafter)
    assert_refused(model.double(), "loaded for another model, device or dtype", drafter=drafter)


def test_a_model_without_mtp_layers(tmp_path, cases):
    assert_refused(target(), "this llama model has no MTP layers", drafter="mtp")
    model = cases("mtp, glm").model
    assert_refused(type(model)(type(model.config)(**tiny.SIZES)), "came from none", drafter="mtp")
    model.save_pretrained(tmp_path)  # which keeps the config's key, and drops the tensors
    assert_refused(type(model).from_pretrained(tmp_path), "lacks its MTP layers", drafter="mtp")


def test_an_assistant_for_another_target(cases):
    assert_refused(target(), "for a Gemma 4 target, not llama", drafter=cases("gemma4").name)


def test_a_switch_of_an_original_layout(cases, tmp_path):
    case = cases("dflash, original")
    folder = shutil.copytree(case.name, tmp_path / "head")
    own = json.loads((folder / "config.json").read_text())["dflash_config"]
    rewrite(folder, outer(dflash_config=own | {"shift_label": True}))
    assert_refused(case.model, "dflash_config.shift_label=True is unknown", drafter=folder)
    rewrite(folder, outer(dflash_config=own, num_target_layers=36))
    assert_refused(case.model, "number of layers is 36, not 8", drafter=folder)


@pytest.mark.parametrize(
    ("arguments", "lookup", "cause"),
    [
        ((7, None), True, "name must be"),
        ((TINY / "eagle3", "gpt2"), True, "model must be"),
        ((TINY / "eagle3", None), drafters.Merged, "lookup must be"),
    ],
)
def test_arguments_of_the_wrong_type(arguments, lookup, cause):
    with pytest.raises(TypeError, match=cause):
        load_drafter(arguments[0], arguments[1] or target(), lookup=lookup)
