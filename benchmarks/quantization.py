"""`kl_kept` of a w4a16 head: round-to-nearest, llmcompressor's GPTQ and `--calibration`, on the same rows and text.

Needs llmcompressor, which is no dependency of the package.
"""

from pathlib import Path
from unittest.mock import patch

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.utils import calculate_qparams
from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight
from safetensors.torch import load_file, save_file

import logitsurgery
from benchmarks.common import parser, scratch, split_corpora, table, target
from benchmarks.scoring import Scorer
from logitsurgery.surgery.quantize.gptq import Calibration


def llmcompressor_head(checkpoint, second_moment, group_size):
    """Replace a dense pruned head by the result of llmcompressor's GPTQ at its defaults, dequantized."""
    file = Path(checkpoint, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weight = tensors["lm_head.weight"].float()
    arguments = QuantizationArgs(num_bits=4, strategy="group", group_size=group_size, actorder="static")
    groups = weight.unflatten(1, (-1, group_size))
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    hessian = 2 * second_moment.float().cpu()
    rounded, _, fell_back = quantize_weight(weight[None], hessian[None], scale[None], zero[None], None, arguments)
    assert not fell_back.any()
    save_file({**tensors, "lm_head.weight": rounded[0].contiguous()}, file, {"format": "pt"})
    return checkpoint


def main():
    options = parser(__doc__, corpora=True)
    options.add_argument("--positions", type=int, default=8000)
    options = options.parse_args()
    with scratch() as folder:
        seen, unseen = split_corpora(options.corpora, folder)
        unseen = {name: unseen[name] for name in ("chat", "math", "code", "prose")}
        keepset = Path(folder, "keepset.json")
        logitsurgery.build_keepset(options.model, corpus=list(seen.values()), size=16384, output=keepset)

        def prune(name, **how):
            return logitsurgery.prune(options.model, keepset=keepset, output=Path(folder, name), **how).output

        int4 = {"quantize": "w4a16", "group_size": 64}
        # Watch the calibration, so that llmcompressor gets the very same statistics.
        with patch.object(Calibration, "from_moments", wraps=Calibration.from_moments) as moments:
            ours = prune("ours", **int4, calibration=list(seen.values()))
        with torch.inference_mode():
            theirs = llmcompressor_head(prune("theirs"), moments.call_args.args[0], 64)
        heads = {"round-to-nearest": prune("nearest", **int4), "llmcompressor GPTQ": theirs, "--calibration": ours}
        score = Scorer(options.model, unseen.values(), options.positions)
        results = {name: score(checkpoint) for name, checkpoint in heads.items()}
    kl = {
        name: [r.by_source[str(path)].kl_kept for path in unseen.values()] + [r.kl_kept] for name, r in results.items()
    }
    nearest = kl["round-to-nearest"]
    rows = [[name, *(f"{a:.4f} ({a / b:.2f})" for a, b in zip(row, nearest, strict=True))] for name, row in kl.items()]
    table(["kl_kept (ratio)", *unseen, "all"], rows)
    worst = max(a / b for a, b in zip(kl["--calibration"], nearest, strict=True))
    target("calibrated over round-to-nearest, worst domain", worst, 0.6, at_least=False)


if __name__ == "__main__":
    main()
