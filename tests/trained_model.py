"""A tiny Llama that has learnt both of `tiny`'s made-up languages.

Its weights are stored, because training magnifies the last bits in which CPUs differ until the models differ too.
`python -m tests.trained_model` trains it anew.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

WEIGHTS = Path(__file__).parent / "stored" / "trained.safetensors"


def untrained():
    architecture, sizes = tiny.FAMILIES["llama"]
    return tiny.build(architecture, {**sizes, "initializer_range": 0.02})


def save(folder):
    model = untrained()
    model.load_state_dict(load_file(WEIGHTS))
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def train():
    model, tokenizer = untrained(), tiny.tokenizer()
    streams = [torch.tensor(tokenizer.encode("".join(tiny.sentences(500, 9, language)))) for language in tiny.LETTERS]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(120):
        batch = torch.stack([ids[at : at + 32] for ids in streams for at in torch.randint(len(ids) - 32, (4,))])
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    save_file({name: tensor.bfloat16() for name, tensor in model.state_dict().items()}, WEIGHTS)


if __name__ == "__main__":
    train()
