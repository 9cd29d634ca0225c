"""Tree decoding on llama.cpp, with no torch: ``python examples/llama_cpp_loop.py GGUF QUESTION``.

It needs llama-cpp-python 0.3.38, and a model whose layers all use attention.
"""

import ctypes
import sys

import llama_cpp as lc
import numpy as np
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

import treespec as ts


class Context:
    """A llama.cpp context on a loaded model, in which many sequences can share a cached token."""

    def __init__(self, llama: lc.Llama, sequences: int = 64):
        options = lc.llama_context_params.from_buffer_copy(llama.context_params)
        # A tree goes in one batch, and each of its rows may be a leaf with a sequence of its own.
        # llama.cpp cuts the batch to the context, and aborts if it then has more sequences.
        options.n_ctx = max(options.n_ctx, sequences)
        options.n_batch = max(options.n_batch, sequences)
        options.n_seq_max, options.kv_unified = sequences, True
        self.llama, self.context = llama, lc.llama_init_from_model(llama.model, options)
        self.batch = lc.llama_batch_ext_init(self.context)
        self.memory = lc.llama_get_memory(self.context)

    def close(self) -> None:
        lc.llama_batch_ext_free(self.batch)
        lc.llama_free(self.context)

    def run(self, tokens, positions, seq_ids, outputs: bool = True) -> np.ndarray | None:
        """One pass. Returns every row's logits, which are valid until the next."""
        lc.llama_batch_ext_clear(self.batch)
        for token, position, (first, *others) in zip(tokens, positions, seq_ids, strict=True):
            entry = lc.llama_batch_ext_add_token(self.batch, first, token)
            if entry < 0 or not all(
                lc.llama_batch_ext_add_seq(self.batch, entry, s) for s in others
            ):
                raise ValueError("llama.cpp refused a token: the batch or its sequences are full")
            lc.llama_batch_ext_set_pos(self.batch, entry, ctypes.c_int32(position))
            lc.llama_batch_ext_set_output_logits(self.batch, entry, outputs)
        if status := lc.llama_process(self.context, lc.LLAMA_PROCESS_TYPE_DECODE, self.batch):
            raise RuntimeError(f"llama_process returned {status}; 1 means that the context is full")
        shape = len(tokens), self.llama.n_vocab()
        return np.ctypeslib.as_array(lc.llama_get_logits(self.context), shape) if outputs else None

    def prefill(self, tokens: list[int]) -> None:
        """Makes the tokens sequence 0, and all that the cache holds."""
        lc.llama_memory_clear(self.memory, False)
        for start in range(0, len(tokens), self.llama.n_batch):
            chunk = tokens[start : start + self.llama.n_batch]
            self.run(chunk, range(start, start + len(chunk)), [[0]] * len(chunk), outputs=False)


def generate(context: Context, spec: ts.Speculator, prompt: list[int], limit: int = 200):
    """Yields each pass's new tokens. Keep `spec` between calls, as it learns what a row costs."""
    context.prefill(prompt[:-1])
    spec.add(prompt, limit=limit, end_tokens=[context.llama.token_eos()])
    while spec.busy:
        tree, past = spec.propose()
        batch = ts.formats.to_llama_cpp(tree, past)
        for source, target in batch.copies:
            lc.llama_memory_seq_cp(context.memory, source, target, -1, -1)
        accepted = spec.accept(context.run(batch.tokens, batch.positions, batch.seq_ids))
        (tokens,) = accepted.tolist()

        # Cut the sequence that holds the accepted path at its end, and make it sequence 0.
        kept = batch.keep[accepted.rows[0, len(tokens) - 1]]
        lc.llama_memory_seq_rm(context.memory, kept, int(past[0]) + len(tokens), -1)
        if batch.copies:  # A chain has only sequence 0, and these two visit the whole cache.
            lc.llama_memory_seq_keep(context.memory, kept)
            lc.llama_memory_seq_cp(context.memory, kept, 0, -1, -1)
        yield tokens


def chat_prompt(llama: lc.Llama, messages: list[dict[str, str]]) -> list[int]:
    ends = (llama.token_eos(), llama.token_bos())
    texts = (llama.detokenize([token], special=True).decode() for token in ends)
    template = Jinja2ChatFormatter(llama.metadata["tokenizer.chat_template"], *texts)
    return llama.tokenize(template(messages=messages).prompt.encode(), add_bos=False, special=True)


def main(path: str, question: str) -> None:
    llama = lc.Llama(path, n_ctx=4096, flash_attn=True, verbose=False)
    context, prompt = Context(llama), chat_prompt(llama, [{"role": "user", "content": question}])
    steps = list(generate(context, ts.Speculator(), prompt))
    context.close()
    tokens = [token for step in steps for token in step]
    print(llama.detokenize(tokens).decode(errors="replace"))
    print(f"{len(tokens)} tokens in {len(steps)} passes")


if __name__ == "__main__":
    main(*sys.argv[1:])
