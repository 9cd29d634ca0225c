"""Running a job on SGLang in another process, and reading its results."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import transformers as hf
from huggingface_hub import snapshot_download

ROOT = Path(__file__).parents[2]
MODEL, WIDTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 12
TREES = {"speculative_algorithm": "TREESPEC"}
NGRAM = {"speculative_algorithm": "NGRAM", "speculative_ngram_capacity": 10**6}


@contextmanager
def engine(folder, job, environment=()):
    (folder / "job.json").write_text(json.dumps(job))
    own = {
        "JOB": str(folder),
        "PYTHONDONTWRITEBYTECODE": "",  # SGLang is unpacked, not installed, so nothing compiled it.
        "SGLANG_USE_CPU_ENGINE": "1",
        # These keep it on loopback.
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/ranks",
        "HF_HUB_OFFLINE": "1",
    }
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.sglang.engine"],
            env=os.environ | own | dict(environment),
            cwd=ROOT,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def model_folder():
    return snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


def prompts_of(questions, model):
    template = hf.AutoTokenizer.from_pretrained(model).apply_chat_template
    return template(
        [each.chat for each in questions], add_generation_prompt=True, return_dict=False
    )


def run_job(folder, job, environment=()):
    with engine(folder, job, environment) as process:
        process.wait(900)
    if not (folder / "results.json").exists():
        raise RuntimeError((folder / "log").read_text()[-9000:])
    logs = [each.read_text().splitlines() for each in folder.glob("*.events")]
    ranks = [list(map(json.loads, lines)) for lines in logs]
    results = json.loads((folder / "results.json").read_text())
    return results | {"prompts": job["prompts"], "ranks": ranks}


def texts(result):
    return [each["output_ids"] for each in result["answers"]]


def truths(result):
    return [prompt + text for prompt, text in zip(result["prompts"], texts(result), strict=True)]


def total(result, field):
    return sum(each["meta_info"][field] for each in result["answers"])


def events(rank, method="_prepare_draft_tokens"):
    return [each for name, each in rank if name == method]


def assert_equal(found, expected):
    assert texts(found) == texts(expected)
    logprobs = [
        [
            entry[0]
            for each in side["answers"]
            for entry in each["meta_info"]["output_token_logprobs"]
        ]
        for side in (found, expected)
    ]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
