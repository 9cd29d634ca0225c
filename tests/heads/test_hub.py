"""Heads by their names on the Hub, which a server on loopback stands in for."""

import copy
import gc
import hashlib
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import torch
import transformers as hf
from huggingface_hub import constants

from tests.heads.oracles import TINY, rewrite
from tests.heads.test_decoding import target
from tests.hf.test_refusals import assert_refused
from treespec.hf import load_drafter

OLD, NEW = "a" * 40, "b" * 40
REVISIONS = {"v1": OLD, "main": NEW, OLD: OLD, NEW: NEW}
FOLDERS = {OLD: {"": "eagle3"}, NEW: {"": "dflash", "small": "eagle3", "model_epoch_1": "eagle3"}}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        _, _, repository, _, revision, *folder, name = self.path.split("/")
        head = FOLDERS.get(REVISIONS.get(revision), {}).get("/".join(folder))
        file = TINY / (head or "nothing") / name
        status, code = (200, "") if file.exists() else (404, "EntryNotFound")
        if revision not in REVISIONS:
            code = "RevisionNotFound"
        if repository != "head":
            status, code = (403, "GatedRepo") if repository == "gated" else (404, "RepoNotFound")
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", REVISIONS.get(revision, NEW))
        self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.server.fetched.append("/".join([*folder, name]))
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


@pytest.fixture
def fetched(cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, address = [], f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server.fetched
        server.shutdown()


def family(name, **options):
    return type(load_drafter(name, target(), **options)._head).__name__


@pytest.mark.parametrize(
    ("name", "options", "kind", "folder"),
    [
        ("owner/head", {}, "DFlash", ""),
        ("owner/head@v1", {}, "Eagle3", ""),
        ("owner/head", {"revision": OLD}, "Eagle3", ""),
        ("owner/head", {"subfolder": "small"}, "Eagle3", "small/"),
        ("owner/head/small@main", {}, "Eagle3", "small/"),
    ],
)
def test_it_fetches_only_what_it_reads_and_then_works_offline(
    fetched, monkeypatch, name, options, kind, folder
):
    assert family(name, **options) == kind
    assert fetched == [f"{folder}config.json", f"{folder}model.safetensors"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert family(name, **options) == kind


def test_a_head_for_another_target_is_not_downloaded(fetched, cases):
    assert_refused(cases("eagle3").model, "width is 64, not 32", drafter="owner/head")
    assert fetched == ["config.json"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("owner/gated", "gated repo"),
        ("owner/lost", "Repository Not Found"),
        ("owner/head@v9", "Revision Not Found"),
        ("./no/such/folder", "Repo id must be"),
    ],
)
def test_the_hubs_own_reason(fetched, name, cause):
    assert_refused(
        target(), f"{name} is not a folder, and the Hub .*{cause}", OSError, drafter=name
    )


def test_what_is_not_there(fetched, monkeypatch):
    assert_refused(target(), "no config.json in large", drafter="owner/head/large")
    with pytest.raises(ValueError, match="has the revision v1, but revision='main'"):
        family("owner/head@v1", revision="main")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(
        target(), "(?i)cache has no config.json.*offline", OSError, drafter="owner/other"
    )


def test_a_subfolder_of_a_folder():
    assert family(TINY, subfolder="dflash") == "DFlash"


def test_mtp_layers_come_from_the_models_own_revision_and_subfolder(cache, cases):
    repository, source = cache / "models--owner--model", cases("mtp, glm").model.name_or_path
    (repository / "refs").mkdir(parents=True)
    for name in ("main", "v1"):
        (repository / "refs" / name).write_text(REVISIONS[name])

    def save(folder, mark, scale):
        def change(tensors):
            own = {k: v * scale for k, v in tensors.items()}
            return own | {"model.layers.2.eh_proj.weight": torch.full((32, 64), mark)}

        rewrite(shutil.copytree(source, repository / "snapshots" / folder), tensors=change)

    def mark_of(loaded_with, **options):
        model = hf.AutoModelForCausalLM.from_pretrained("owner/model", **loaded_with)
        return load_drafter("mtp", model, **options)._head.layer.eh_proj.weight[0, 0]

    save(NEW, 1.0, 1), save(OLD, 2.0, 0.9), save(f"{NEW}/inner", 3.0, 0.8)
    assert [mark_of(each) for each in ({}, {"revision": "v1"}, {"subfolder": "inner"})] == [1, 2, 3]
    save(f"{NEW}/twin", 4.0, 1)
    with pytest.raises(ValueError, match=r"may have come from .*twin.* Say which"):
        mark_of({})
    assert mark_of({"subfolder": "twin"}, subfolder="twin") == 4


def test_mtp_layers_come_from_the_models_own_cache_dir(cache, cases, tmp_path):
    own = tmp_path / "my cache"
    repository = own / "models--owner--elsewhere"
    shutil.copytree(cases("mtp, glm").model.name_or_path, repository / "snapshots" / NEW)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(NEW)
    model = hf.AutoModelForCausalLM.from_pretrained("owner/elsewhere", cache_dir=own)
    expected = load_drafter("mtp", cases("mtp, glm").model)._head.layer.eh_proj.weight

    def is_found(**options):
        return load_drafter("mtp", model, **options)._head.layer.eh_proj.weight.equal(expected)

    assert is_found()
    assert is_found(revision="main")
    # Once its weights have moved, as to a GPU, nothing tells where a model came from.
    model = copy.deepcopy(model)
    gc.collect()
    with pytest.raises(ValueError, match=r"are not in .*cache.*cache_dir="):
        is_found()
    assert is_found(cache_dir=own)
    assert not cache.exists()
