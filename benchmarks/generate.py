"""Decoding in transformers' `generate`, stock against `logitsurgery.rescue`. The two take turns.

    python -m benchmarks.generate [--only whisper] [--dtype float32]

Whisper's speech is made by espeak-ng, which must be on PATH. Decoding's time runs from the end of the encoder to the
end of the call. So it includes rescue's check of the head.
"""

import argparse
import io
import statistics
import subprocess
import time
import wave

import numpy as np
import torch
import transformers

import logitsurgery
from benchmarks.common import table, target

WHISPER, T5 = "openai/whisper-base", "google/flan-t5-small"
TEXTS = (
    "The ferry leaves the harbour at seven in the morning, and reaches the island before noon. Passengers should bring "
    "warm clothes, because the wind is strong in winter. Tickets are sold at the office beside the old lighthouse.",
    "Our meeting has been moved to Thursday afternoon. Please read the report before you come, and write down any "
    "questions about the budget. We will talk about the new factory, and about the people that we need to hire.",
    "To make the soup, cut two onions and three carrots into small pieces. Cook them slowly in butter, add a litre of "
    "water, and wait for half an hour. Serve it with fresh bread, a little cheese and some black pepper.",
)


def speech(text, rate=16000):
    with wave.open(
        io.BytesIO(subprocess.run(["espeak-ng", "-s", "150", "--stdout", text], check=True, capture_output=True).stdout)
    ) as file:
        samples, spoken_rate = np.frombuffer(file.readframes(1 << 30), np.int16) / 32768, file.getframerate()
    count = len(samples) * rate // spoken_rate
    return np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)


def requests_for(name, dtype):
    """By title: the arguments of `generate` for each text."""
    if name == WHISPER:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        features = [extractor(speech(text), sampling_rate=16000, return_tensors="pt").input_features for text in TEXTS]
        plain = [{"input_features": one.to(dtype), "language": "en"} for one in features]
        others = {"with timestamps": {"return_timestamps": True}, "with min_new_tokens": {"min_new_tokens": 40}}
        return {"transcribing": plain} | {title: [one | more for one in plain] for title, more in others.items()}
    tokenizer, length = transformers.AutoTokenizer.from_pretrained(name), {"max_new_tokens": 64, "do_sample": False}
    prompts = [f"Translate to German: {text}" for text in TEXTS]
    plain = [{**tokenizer(prompt, return_tensors="pt"), **length} for prompt in prompts]
    return {"greedy": plain, "with min_new_tokens": [one | {"min_new_tokens": 64} for one in plain]}


def timed(model, request):
    """The seconds of decoding and of the whole call, and the tokens."""
    ends = []
    with model.get_encoder().register_forward_hook(lambda *_: ends.append(time.perf_counter())):
        start = time.perf_counter()
        tokens = model.generate(**request)
        end = time.perf_counter()
    return end - ends[0], end - start, tokens.tolist()


def compare(name, dtype, rounds):
    stock, rescued = (logitsurgery.load_model(name, rescue=False, dtype=dtype) for _ in range(2))
    rescued.load_state_dict(stock.state_dict(), assign=True)  # Where weights lie in memory can change their speed.
    handle = logitsurgery.rescue(rescued)
    for title, requests in requests_for(name, dtype).items():
        pairs, before = [], handle.screened_steps
        for turn, request in enumerate([requests[0], *requests * rounds]):  # The first warms both up.
            found = {model: timed(model, request) for model in ((stock, rescued), (rescued, stock))[turn % 2]}
            pairs.append((found[stock], found[rescued]))
        decoding, whole = (statistics.median(old[at] / new[at] for old, new in pairs[1:]) for at in (0, 1))
        same = sum(old[2] == new[2] for old, new in pairs[1:])
        seconds = statistics.median(old[0] for old, _ in pairs[1:])
        cells = [f"{seconds:.2f} s", f"{decoding:.2f}x", f"{whole:.2f}x", f"{same} of {len(pairs) - 1}"]
        yield whole, [f"{name}, {title}", *cells, handle.screened_steps - before]


def main():
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--only", default="", help="Run the models whose name holds this text.")
    options.add_argument("--dtype", default="bfloat16")
    options.add_argument("--rounds", type=int, default=4)
    options = options.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    names = [name for name in (WHISPER, T5) if options.only in name]
    results = [row for name in names for row in compare(name, getattr(torch, options.dtype), options.rounds)]
    header = ["", "Stock decoding", "Decoding", "The whole call", "Same tokens", "Screened steps"]
    table(header, [row for _, row in results])
    for speedup, row in results:
        target(f"the whole call of {row[0]}", speedup, 1.15, at_least=True)


if __name__ == "__main__":
    main()
