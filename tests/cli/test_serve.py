"""`treespec serve` beside transformers' own server, through the real `openai` client."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import parse_model_id

from tests.cli.servers import SCRIPT, Server
from tests.heads.test_decoding import TINY, load_target
from tests.hf import tiny
from treespec.hf import Stats, generate
from treespec.serving._loading import load

pytestmark = pytest.mark.large
ENDLESS = 90_000
STOCK = """import sys
from transformers.cli.serve import Serve
Serve(sys.argv[1], device="cpu", host="127.0.0.1", port=int(sys.argv[2]))"""

AS_IF_PUBLIC = """import ipaddress, sys
from treespec.cli import main
ipaddress.IPv4Address.is_loopback = False
sys.exit(main())"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, tokenizer = tmp_path_factory.mktemp("model"), tiny.tokenizer()
    model = tiny.build("llama", max_position_embeddings=2 * ENDLESS)
    model.generation_config.do_sample = True  # or the stock server ignores a temperature
    model.save_pretrained(path)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def servers(folder, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    logs = tmp_path_factory.mktemp("logs")
    flags = "--port", "0", "--device", "cpu", "--allow-media-host", "127.0.0.1"
    ours = Server([SCRIPT, "serve", folder, *flags], folder, logs / "a")
    stock = Server([sys.executable, "-c", STOCK, folder, str(port)], folder, logs / "b")
    try:
        ours.connect()
        stock.connect()
        yield ours, stock
        ours.process.send_signal(signal.SIGINT)
        assert ours.process.wait(30) == 0
        assert "Warning" not in ours.log.read_text()
    finally:
        for server in (ours, stock):
            server.stop()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["plain", "seeded", "the model's sampling", "penalised"])
def test_an_answer_equals_the_stock_servers(servers, kind, stream):
    ours, stock = servers
    whole = stock.chat()[0]
    options = {
        "plain": {},
        "seeded": {"seed": 7, "temperature": 0.9, "top_p": 0.9},
        "the model's sampling": {"seed": -7, "temperature": None},
        "penalised": {"extra_body": {"generation_config": '{"repetition_penalty": 1.5}'}},
    }[kind]
    before = len(ours.logged())
    assert ours.chat(**options, stream=stream) == stock.chat(**options, stream=stream)
    assert (stock.chat(**options)[0] == whole) == (kind == "plain")
    assert len(ours.logged(before + 1)) == before + 1


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_text_that_repeats_takes_fewer_passes_and_the_log_says_so(servers):
    ours, stock = servers
    options, before = {"prompt": "abcabcabd", "max_tokens": 400, "temperature": 0}, ours.logged()
    found, expected = (s.client.completions.create(model=s.model, **options) for s in servers)
    assert found.choices[0].text == expected.choices[0].text
    tokens, passes = ours.logged(len(before) + 1)[-1]
    assert passes < tokens == 400
    assert "treespec" not in stock.log.read_text().replace(stock.model, "")


def test_concurrent_requests(servers):
    def ask(server, at):
        sampling = {"seed": at, "temperature": 0.8} if at % 3 == 0 else {}
        return server.chat("abcdefgh"[: at + 1] * 2, stream=at % 2 == 1, **sampling)

    ours, stock = servers
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(ask, [ours] * 8, range(8)))
    assert found == [ask(stock, at) for at in range(8)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_decoding(servers, stream):
    ours, stock = servers
    before = len(ours.logged())
    with suppress(openai.APITimeoutError):
        answer = ours.request(max_tokens=ENDLESS, stream=stream, timeout=1)
        while not next(answer).choices[0].delta.content:
            pass
        answer.close()
    assert 0 < ours.logged(before + 1)[-1][0] < ENDLESS / 2
    assert ours.chat() == stock.chat()


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_equals_the_stock_servers(servers, stream):
    def ask(server):
        options = {"input": "abcabcabd", "max_output_tokens": 30, "temperature": 0}
        found = server.client.responses.create(model=server.model, stream=stream, **options)
        return ([*found][-1].response if stream else found).output_text

    assert ask(servers[0]) == ask(servers[1]) != ""


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"model": "another"}, "model"),
        ({"temperature": -1, "stream": True}, "temperature"),
        ({"text": ""}, "messages"),
        ({"extra_body": {"generation_config": '{"nodes": 8000}'}}, "generation_config.nodes"),
    ],
    ids=str,
)
def test_a_bad_request_is_openais_400_and_leaves_the_server_working(servers, options, field):
    with pytest.raises(openai.BadRequestError) as error:
        servers[0].chat(**options)
    assert (error.value.type, error.value.param) == ("invalid_request_error", field)
    assert servers[0].chat() == servers[1].chat()


@pytest.mark.parametrize("keys", [[], ["--api-key", "none", "other"]], ids=["open", "with keys"])
def test_the_flags_and_a_sigterm_that_lets_answers_finish(folder, tmp_path, keys):
    flags = ["--port", "0", "--served-model-name", "m", "--max-length", "3000", *keys]
    server = Server(
        [sys.executable, "-c", AS_IF_PUBLIC, "serve", folder, *flags], "m", tmp_path / "log"
    )
    try:
        server.connect()
        chat = [{"role": "user", "content": "abc"}]
        chat += [server.request("abc").choices[0].message, *chat]
        usage = server.client.chat.completions.create(model="m", messages=chat, max_tokens=1).usage
        assert (usage.prompt_tokens_details.cached_tokens > 0) == bool(keys)
        stream = server.request("abc", max_tokens=ENDLESS, temperature=5, stream=True)
        first = next(stream)
        server.process.terminate()
        assert len("".join(c.choices[0].delta.content or "" for c in [first, *stream])) == 2997
        assert server.process.wait(30) == 0
    finally:
        server.stop()


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("drafter", [None, "eagle3"])
def test_the_drafter_learns_across_requests_only_if_asked(drafter, learns, tmp_path):
    load_target().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    model, _, drafter = load(
        f"{tmp_path}@main", "cpu", "float32", drafter and str(TINY / drafter), learns
    )
    runs = Stats(), Stats()
    for stats in runs:
        generate(model, tiny.PROMPT, max_new_tokens=40, nodes=15, drafter=drafter, stats=stats)
    assert runs[1].passes < runs[0].passes if learns else runs[1].passes == runs[0].passes


def test_a_gguf_file_is_loaded_as_one(tmp_path, monkeypatch):
    (path := tmp_path / "m.gguf").touch()
    monkeypatch.setattr(
        ModelLoader, "load_model_and_processor", lambda _, n: (parse_model_id(n), 0)
    )
    assert load(str(path), "cpu", "auto", None, False)[0] == (str(tmp_path), None, "m.gguf")


def test_bad_flags_are_refused(cli, folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = cli("serve", folder, "--port", taken.getsockname()[1])
    assert (status, "already in use" in err) == (2, True)
    assert "--port must be" in cli("serve", folder, "--port", 70000).err
    assert "must be HOST" in cli("serve", folder, "--allow-media-host", "https://a/").err
    assert (
        "cannot use --device abacus" in cli("serve", folder, "--port", 0, "--device", "abacus").err
    )
    for flag, value in (
        ("--api-key", ""),
        ("--max-batch", 0),
        ("--max-queue", -1),
        ("--max-length", 1),
    ):
        assert f"{flag} must be" in cli("serve", folder, "--port", 0, flag, value).err
    status, _, err = cli("serve", folder, "--port", 0, "--drafter", folder / "missing")
    assert (status, "missing" in err, "Traceback" in err) == (2, True, False)
