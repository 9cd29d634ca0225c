"""LangChain, OpenAI's Agents SDK and lm-eval, which `make test-long` installs apart."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.serving.formats import HERMES, tokenizer_of
from tests.serving.hosting import chat_model, hosted, script, tokenizer

pytestmark = pytest.mark.long


def run(client, host, *arguments):
    path = os.pathsep.join([str(Path(sys.prefix, "clients")), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, Path(__file__).with_name("exchange.py"), client, f"{host.url}/v1"]
    done = subprocess.run(
        [*command, "m", *arguments], env=os.environ | {"PYTHONPATH": path}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[-900:]
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "client", ["langchain", "openai_agents ChatCompletions", "openai_agents Responses"]
)
def test_an_agent_runs_a_tool_and_gives_a_typed_result(client, monkeypatch):
    def answer(query):
        if "hour 17" in str(query.messages):
            return '{"port": "Brest", "hour": 17}'
        return HERMES.think("hm") + HERMES.call("high_tide", {"port": "Brest"})

    script(monkeypatch, answer)
    name, *api = client.split()
    with hosted(chat_model(), tokenizer_of("hermes")) as host:
        assert run(name, host, *api) == [["Brest"], {"port": "Brest", "hour": 17}]


def test_lm_eval_gets_the_log_likelihoods_of_transformers(tmp_path):
    model, own = chat_model(), tokenizer()
    own.eos_token = "<|im_end|>"
    own.save_pretrained(tmp_path)
    greedy = own.decode(model.generate(torch.tensor([own.encode("ab")]), max_new_tokens=3)[0, 2:])
    pairs = [("The sky is", " blue"), ("ab", greedy), ("é" * 90, "ü!")]
    with hosted(model, own) as host:
        found = run("lm_eval", host, tmp_path, json.dumps(pairs))
    for (context, ending), (logprob, is_greedy) in zip(pairs, found, strict=True):
        ids, start = torch.tensor(own.encode(context + ending)), len(own.encode(context))
        rows = model(ids[None]).logits[0, start - 1 : -1].detach().log_softmax(-1)
        assert logprob == pytest.approx(rows.gather(1, ids[start:, None]).sum().item(), abs=1e-3)
        assert is_greedy == (ending == greedy)
