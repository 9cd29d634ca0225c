"""A server in a process of its own, and the real `openai` client."""

import re
import subprocess
import sys
import time
from pathlib import Path

import openai

SCRIPT = Path(sys.executable).with_name("treespec")


class Server:
    def __init__(self, command, model, log):
        self.model, self.log = str(model), log
        with log.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file)

    def wait_for(self, pattern, count=1):
        deadline = time.monotonic() + 180
        while len(found := re.findall(pattern, self.log.read_text())) < count:
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)
        return found

    def connect(self):
        url = self.wait_for(r"http://127\.0\.0\.1:\d+")[0]
        self.wait_for("Application startup complete")
        closing = {"Connection": "close"}  # The server drops a connection after an error.
        options = {"max_retries": 0, "timeout": 60, "default_headers": closing}
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", **options)
        return url

    def stop(self):
        self.process.terminate()
        self.process.wait(30)

    def logged(self, count=0):
        """Each request's tokens and passes."""
        lines = self.wait_for(r"treespec: (\d+) tokens in (\d+) passes: [\d.]+ tokens a", count)
        return [tuple(map(int, line)) for line in lines]

    def request(self, text="abcabcabd", **options):
        options = {"model": self.model, "max_tokens": 60, "temperature": 0} | options
        messages = [{"role": "user", "content": text}]
        return self.client.chat.completions.create(messages=messages, **options)

    def chat(self, *text, **options):
        answer = self.request(*text, **options)
        if options.get("stream"):
            parts = [choice for chunk in answer for choice in chunk.choices]
            return "".join(part.delta.content or "" for part in parts), parts[-1].finish_reason
        choice, usage = answer.choices[0], answer.usage
        return choice.message.content, choice.finish_reason, usage.prompt_tokens, usage.total_tokens
