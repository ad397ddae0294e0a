"""The one way to run a model: its final hidden states, and what turns them into logits."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.transformers_adapter import RescuedLinear, load_model
from logitsurgery.surgery.checkpoint.source import Source, first_line

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class CannotRun(SurgeryError):
    """transformers can't run this model, though a server may."""


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype | str

    @classmethod
    def choose(cls, device: str | None = None, dtype: str | None = None) -> "Placement":
        """By default the GPU in the checkpoint's dtype, or else the CPU in float32, which most CPUs run fastest."""
        try:
            chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
            torch.zeros(1, device=chosen).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise SurgeryError(f"--device {device} is not usable: {first_line(error)} Try cpu or cuda.") from error
        if dtype not in (None, "auto", *DTYPES):
            raise SurgeryError(f"--dtype {dtype} is unknown. Use auto, {', '.join(DTYPES)}.")
        return cls(chosen, DTYPES.get(dtype or ("float32" if chosen.type == "cpu" else "auto"), "auto"))


@dataclass(frozen=True)
class Head:
    """Hidden states -> the model's logits. It outlives the body that it came from."""

    module: Any
    scale: float
    cap: float | None

    @torch.inference_mode()
    def __call__(self, hidden: Tensor) -> Tensor:
        """[N, H] -> [N, V] fp32, with dropped tokens at -inf whatever the checkpoint's fill."""
        logits = self.module(hidden).float()
        if self.cap is None and self.scale == 1 and not hasattr(self.module, "scatter"):
            return logits
        if self.scale != 1:
            logits *= self.scale
        if self.cap is not None:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        scatter = getattr(self.module, "scatter", None)
        if scatter is not None and (self.cap is not None or self.scale < 0 or math.isfinite(scatter.fill)):
            logits.masked_fill_(scatter.dropped, -math.inf)
        return logits


class _Reached(Exception):
    """Stops a forward pass at the head."""


class Runner:
    def __init__(self, source: Source, placement: Placement) -> None:
        self.name, self.device = source.name, placement.device
        folder = source.with_weights().folder
        with self._failures():
            self.model, info = load_model(
                folder,
                dtype=placement.dtype,
                device_map={"": placement.device},
                trust_remote_code=source.trust_remote_code,
                use_safetensors=True,
                output_loading_info=True,
            )
            if info["missing_keys"]:
                raise CannotRun(f"transformers found no weights for {min(info['missing_keys'])} in {source.name}.")
            module = self.model.get_output_embeddings()
            if isinstance(module, RescuedLinear):
                module.packed_rescue().always_screen = True
            self.head = Head(module, *self._measure_transform(module, source.vocab_size))

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except CannotRun:
            raise
        except Exception as error:  # quantizers and model code raise anything from ImportError to KeyError
            raise CannotRun(f"transformers can't run {self.name}: {first_line(error)}") from error

    def _measure_transform(self, module: nn.Module, vocab: int) -> tuple[float, float | None]:
        """Find the scale and the soft cap that follow the head, by passing known values through the model's own code.

        Configs name them in many ways, and a wrong guess would distort every figure.
        """
        scatter = getattr(module, "scatter", None)
        columns = torch.arange(vocab, device=self.device) if scatter is None else scatter.keep_ids
        ramp = torch.linspace(-60, 60, vocab, device=self.device)
        answers = []
        for values in (torch.full_like(ramp, 2**-10), torch.full_like(ramp, 2**14), ramp):
            with _hooked(module.register_forward_hook(lambda *_, values=values: values.clone()[None, None])):
                answers.append(self.logits([0])[0, columns])
        scale, large = answers[0][0].item() * 2**10, answers[1][0].item()
        scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-5) else scale
        cap = None if math.isclose(large, scale * 2**14, rel_tol=1e-2) else abs(large)
        expected = Head(nn.Identity(), scale, cap)(ramp.clone())[columns]
        if not torch.allclose(answers[2], expected, rtol=1e-2, atol=1e-2):
            raise CannotRun(f"{self.name} changes its logits after the head by more than a scale and a soft cap.")
        return scale, cap

    @torch.inference_mode()
    def logits(self, ids: Sequence[int]) -> Tensor:
        """[len(ids), V] from the whole model, as a user would call it."""
        return self.model(input_ids=torch.tensor([ids], device=self.device), use_cache=False).logits[0].float()

    @torch.inference_mode()
    def hidden(self, ids: Sequence[int]) -> Tensor:
        """[len(ids), H]: what the head is given. The head itself does not run."""
        seen = []

        def stop(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            seen.append(inputs[0][0])
            raise _Reached

        with self._failures(), _hooked(self.head.module.register_forward_pre_hook(stop)), suppress(_Reached):
            self.model(input_ids=torch.tensor([ids], device=self.device), use_cache=False)
        if not seen:
            raise CannotRun(f"{self.name} never calls its output head.")
        if not seen[0].isfinite().all():
            raise CannotRun(f"{self.name} gives NaN or infinite hidden states in {seen[0].dtype}. Try --dtype float32.")
        return seen[0]

    @torch.inference_mode()
    def greedy(self, prompts: Sequence[Sequence[int]], limit: int, stop_ids: Sequence[int]) -> list[list[int]]:
        """Continue a batch of prompts, each up to and including its stop token."""
        from transformers import GenerationConfig

        if not prompts:
            return []
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=self.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=self.device)
        # A fresh config, so that the checkpoint's sampling settings and penalties do not apply.
        self.model.generation_config = GenerationConfig(eos_token_id=list(stop_ids) or None, pad_token_id=0)
        with self._failures():
            output = self.model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=limit, do_sample=False)
        return [_through_first(row, stop_ids.__contains__) for row in output[:, width:].tolist()]


def _through_first(tokens: list[int], is_stop: Callable[[int], bool]) -> list[int]:
    return tokens[: next((index + 1 for index, token in enumerate(tokens) if is_stop(token)), len(tokens))]


@contextmanager
def _hooked(handle: Any) -> Iterator[None]:
    try:
        yield
    finally:
        handle.remove()
