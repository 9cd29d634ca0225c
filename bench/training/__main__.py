"""Trains an EAGLE-3 head for SmolLM2-135M-Instruct with `speculators`, on the model's own chats."""

import argparse
import random
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import huggingface_hub
import torch
import transformers as hf
from speculators.models.eagle3 import Eagle3DraftModel
from tqdm import trange

from bench.models import SMALL_MODEL
from bench.training.chats import write_chats

DEPTHS = 2  # that each chat trains; a third would take half as long again
LAYERS, DRAFT_VOCABULARY, CHATS_A_STEP, LEARNING_RATE = [2, 15, 27], 8192, 8, 3e-3
SIZES = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_parameters",
]


def new_head(config, chats):
    """One layer of the target's size, over the tokens that the chats use most."""
    counts = torch.cat([tokens for tokens, _, _ in chats]).bincount(minlength=config.vocab_size)
    kept = counts.argsort(descending=True, stable=True)[:DRAFT_VOCABULARY].sort().values
    head = Eagle3DraftModel.from_training_args(
        hf.LlamaConfig(num_hidden_layers=1, **{name: getattr(config, name) for name in SIZES}),
        t2d=torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, kept, True),
        d2t=kept - torch.arange(DRAFT_VOCABULARY),
        verifier_name_or_path=huggingface_hub.snapshot_download(
            SMALL_MODEL, allow_patterns="config.json"
        ),
        draft_vocab_size=DRAFT_VOCABULARY,
        target_layer_ids=LAYERS,
        draft_attn_impl="sdpa",
        norm_before_residual=True,
        fc_norm=True,
        ttt_steps=DEPTHS,
    ).float()
    head.config.speculators_config.verifier.name_or_path = SMALL_MODEL
    head.lm_head.requires_grad_(False)
    return head


def loss_of(head, chat, dtype, options):
    tokens, states, is_answer = (each[None] for each in chat)
    features, last = states.float().tensor_split([-head.hidden_size], -1)
    with (
        torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16),
        # Accuracy and the target's entropy give no gradient, and would take a third of the time.
        patch("torch.argmax", lambda x, dim: torch.zeros(x.shape[:-1], dtype=torch.long)),
        patch("torch.nn.functional.kl_div", lambda q, p, **_: -q * p),
    ):
        return head(
            hidden_states=features[:, :-1],
            input_ids=tokens[:, 1:],
            document_ids=torch.zeros_like(tokens[:, 1:]),
            loss_mask=is_answer[:, 1:],
            verifier_last_hidden_states=last[:, 1:],
            **options,
        )[1]


def train(head, chats, epochs, dtype):
    options, _ = head.get_trainer_kwargs(
        loss_fn="kl_div", loss_implementation="eager", ttt_steps=DEPTHS, ttt_step_loss_decay=0.8
    )
    learned = [each for each in head.parameters() if each.requires_grad]
    matrices, others = ([each for each in learned if each.ndim == n] for n in (2, 1))
    optimisers = [
        torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, weight_decay=0),
    ]
    order = [chat for _ in range(epochs) for chat in random.sample(chats, len(chats))]
    steps, mean = len(order) // CHATS_A_STEP, 0.0
    for step in (progress := trange(steps, desc="training", mininterval=10)):
        for chat in order[step * CHATS_A_STEP : (step + 1) * CHATS_A_STEP]:
            loss = loss_of(head, chat, dtype, options)
            (loss / CHATS_A_STEP).backward()
            mean += 0.01 * (loss.item() - mean)
        torch.nn.utils.clip_grad_norm_(learned, 1.0)
        rate = LEARNING_RATE * min(1, (step + 1) / 20, (1 - step / steps) / 0.7 + 0.01)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
        progress.set_postfix(loss=mean, refresh=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the head goes")
    parser.add_argument("--batches", type=int, default=12, help="of chats")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="float32",
        help="bfloat16 is faster on some CPUs",
    )
    options, start = parser.parse_args(), perf_counter()
    random.seed(0)
    torch.manual_seed(0)

    model = hf.AutoModelForCausalLM.from_pretrained(
        SMALL_MODEL, dtype=options.dtype, attn_implementation="folded"
    )
    tokenizer, chats = hf.AutoTokenizer.from_pretrained(SMALL_MODEL), []
    for _ in trange(options.batches, desc="writing chats"):
        batch = zip(*write_chats(model, tokenizer, LAYERS), strict=True)
        chats += [chat for chat in batch if chat[2].sum() > 64]
    head = new_head(model.config, chats)
    train(head, chats, options.epochs, model.dtype)
    head.save_pretrained(options.folder)
    tokens = sum(int(is_answer.sum()) for _, _, is_answer in chats)
    print(f"{tokens} tokens of answers, in {(perf_counter() - start) / 60:.0f} minutes")


if __name__ == "__main__":
    main()
