"""Runs a model in transformers: its final hidden states, and the head that turns them into logits."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.runtime_patch.engines.transformers.handle import rescue_with
from logitsurgery.runtime_patch.engines.transformers.head import decoder_inputs, logits_bias, measure_transform
from logitsurgery.runtime_patch.engines.transformers.rescue import rescue_of
from logitsurgery.runtime_patch.heads.dense import DenseHead
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.transformers_adapter import load_model
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint
from logitsurgery.surgery.inference.gguf_loading import load_gguf
from logitsurgery.surgery.inference.rescue import check_draws
from logitsurgery.surgery.io.progress import progress, stage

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
        default = "float32" if chosen.type == "cpu" else "auto"
        return cls(chosen, DTYPES.get(dtype or default, "auto"))


@dataclass(frozen=True)
class Head:
    """Turns hidden states into the model's logits. The head stays usable after the model's body is freed."""

    module: Any
    transform: Transform
    bias: Tensor | None = None  # The model adds this bias after its head.
    rescued: RescuedHead | None = None
    screened: DenseHead | None = None  # The head as the screen sees it.

    @torch.inference_mode()
    def __call__(self, hidden: Tensor) -> Tensor:
        """[N, H] -> [N, V] fp32, with dropped tokens at -inf whatever the checkpoint's fill. No screen is used."""
        if self.screened:
            return self._finish(self.screened.product(hidden))
        return self._finish(self.module(hidden) if self.bias is None else self.module(hidden).float() + self.bias)

    @torch.inference_mode()
    def check_draws(self, hidden: Tensor, first: int) -> dict[str, Tensor]:
        """See `rescue.check_draws`. The result is empty for a head that is not rescued."""
        if self.rescued is None or self.screened is None:
            return {}
        self.rescued.borrow(self.screened)  # `generate` gives the weight back after each step.
        return check_draws(self.rescued, hidden, first)

    def _finish(self, logits: Tensor) -> Tensor:
        logits = self.transform(logits.float())
        if self.transform.banned:
            logits[:, list(self.transform.banned)] = -math.inf
        return logits


def _load(checkpoint: Checkpoint, placement: Placement) -> tuple[Any, set[str]]:
    """The model, and the names of its weights that the checkpoint lacks."""
    if isinstance(checkpoint, GgufCheckpoint):
        return load_gguf(checkpoint.gguf, placement.dtype, placement.device)
    model, info = load_model(
        checkpoint.folder,
        rescue=False,
        dtype=placement.dtype,
        device_map={"": placement.device},
        trust_remote_code=checkpoint.trust_remote_code,
        use_safetensors=True,
        output_loading_info=True,
    )
    return model, info["missing_keys"]


class _HeadReached(Exception):
    """Stops a forward pass at the head."""


@dataclass
class _StepCounter:
    """A streamer for `generate`. It is given the prompts as a matrix, and then each step's tokens as a vector."""

    advance: Callable[[int], None]

    def put(self, tokens: Tensor) -> None:
        self.advance(int(tokens.ndim == 1))

    def end(self) -> None:
        pass


class Runner:
    """A loaded model. With `rescue`, `greedy` and `Head.check_draws` use the screen at any batch size."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement, rescue: RescueSettings | None = None) -> None:
        self.name, self.device = checkpoint.name, placement.device
        checkpoint = checkpoint.with_weights()
        with self._failures(), stage(f"Loading {checkpoint.name}"):
            self.model, missing = _load(checkpoint, placement)
            if missing:
                raise CannotRun(f"transformers found no weights for {min(missing)} in {checkpoint.name}.")
            transform = measure_transform(self.model)
            if transform is None:
                raise CannotRun(f"{self.name} changes its logits after the head by more than a scale and a soft cap.")
            self.head = Head(self.model.get_output_embeddings(), transform, logits_bias(self.model))
            self.handle = rescue and rescue_with(self.model, self.name, replace(rescue, max_states=sys.maxsize))
            state = rescue_of(self.model)
            if state and state.screened and (screen := state.screened.rescue).head:
                self.head = replace(self.head, rescued=screen.head, screened=screen.current_head())

    @property
    def not_rescued_because(self) -> str | None:
        return self.handle.not_rescued_because if self.handle else None

    def _inputs(self, ids: Sequence[int]) -> dict[str, Any]:
        """An encoder-decoder is given the text on both sides. An audio encoder is not run."""
        tokens = torch.tensor([ids], device=self.device)
        if self.model.config.is_encoder_decoder and self.model.main_input_name == "input_ids":
            return {"input_ids": tokens, "decoder_input_ids": tokens, "use_cache": False}
        return {**decoder_inputs(self.model, tokens), "use_cache": False}

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except CannotRun:
            raise
        except Exception as error:  # Quantizers and model code raise anything from ImportError to KeyError.
            raise CannotRun(f"transformers can't run {self.name}: {first_line(error)}") from error

    @torch.inference_mode()
    def logits(self, ids: Sequence[int]) -> Tensor:
        """[len(ids), V] from the whole model, as a user would call it."""
        return self.model(**self._inputs(ids)).logits[0].float()

    @torch.inference_mode()
    def hidden(self, ids: Sequence[int]) -> Tensor:
        """[len(ids), H]: what the head is given. The head itself does not run."""
        seen = []

        def stop(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            seen.append(inputs[0][0])
            raise _HeadReached

        with self._failures(), self.head.module.register_forward_pre_hook(stop, prepend=True), suppress(_HeadReached):
            self.model(**self._inputs(ids))
        if not seen:
            raise CannotRun(f"{self.name} never calls its output head.")
        if not seen[0].isfinite().all():
            raise CannotRun(f"{self.name} gives NaN or infinite hidden states in {seen[0].dtype}. Try --dtype float32.")
        return seen[0]

    @torch.inference_mode()
    def greedy(
        self, prompts: Sequence[Sequence[int]], limit: int, stop_ids: Sequence[int], banned: Sequence[int] = ()
    ) -> list[list[int]]:
        """Continue a batch of prompts, each up to and including its stop token."""
        from transformers import GenerationConfig, GenerationMixin

        if not prompts:
            return []
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=self.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=self.device)
        # With a fresh config, the checkpoint's sampling settings and penalties do not apply.
        model, inputs = self.model, {"input_ids": ids, "attention_mask": mask}
        model.generation_config = GenerationConfig(
            eos_token_id=list(stop_ids) or None,
            pad_token_id=0,
            suppress_tokens=list(banned) or None,
            decoder_start_token_id=model.generation_config.decoder_start_token_id,
        )
        generate = model.generate
        if model.config.is_encoder_decoder:
            generate, width = partial(GenerationMixin.generate, model), 1  # The output opens with a start token.
            if model.main_input_name != "input_ids":
                inputs = {"encoder_outputs": decoder_inputs(model, ids)["encoder_outputs"]}
        with self._failures(), progress(f"Decoding {len(prompts)} answers", "steps", limit) as advance:
            output = generate(**inputs, max_new_tokens=limit, do_sample=False, streamer=_StepCounter(advance))
        return [_through_first(row, stop_ids.__contains__) for row in output[:, width:].tolist()]


def _through_first(tokens: list[int], is_stop: Callable[[int], bool]) -> list[int]:
    return tokens[: next((index + 1 for index, token in enumerate(tokens) if is_stop(token)), len(tokens))]
