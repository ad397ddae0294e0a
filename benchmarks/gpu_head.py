"""Times each kind of head alone, on a GPU by default. Needs only torch and Triton. `make bench-gpu` runs this file."""

import argparse

import torch

from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.surgery.bench.contenders import build_contenders, made_up_states, random_weight, spaced_ids
from logitsurgery.surgery.bench.head import STATES, time_heads
from logitsurgery.surgery.bench.timing import describe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="262144x2560", help="V x H")
    parser.add_argument("--size", type=int, default=32768, help="K")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    vocab, hidden_size = map(int, options.shape.split("x"))
    print(f"{options.shape} bf16, K = {options.size} on {describe(device)}")
    weight = random_weight(vocab, hidden_size, torch.bfloat16, device)
    contenders = build_contenders(weight, spaced_ids(vocab, options.size), Transform())
    print(contenders.rescue.head.describe() if contenders.rescue.head else contenders.rescue.reason)
    states = made_up_states(weight, contenders.rescue.head, STATES)
    for one in time_heads(contenders, states, (1, 8, 32, 64, 512), options.seconds):
        eager = f"  eager {one.eager_ms:.3f} ms, {one.eager_speedup:.2f}x" if one.eager_ms else ""
        rescored = f"  rescored {one.rescored_share:.2%}" if one.rescored_share else ""
        speed = f"{one.median_ms:9.3f} ms  {one.speedup:.2f}x of {one.speedup_limit:.2f}x  {one.gb_per_s:.1f} GB/s"
        print(f"M={one.batch:<4}{one.kind:<23}{speed}{eager}{rescored}", flush=True)


if __name__ == "__main__":
    main()
