"""Rescue in SGLang. The engine's head stays in place, and `LogitsProcessor._compute_lm_head` tries the screen first."""

import functools
from typing import Any

from torch import Tensor

from logitsurgery.runtime_patch.engines.common.foreign_code import CodePath, Stage, stages_down_to
from logitsurgery.runtime_patch.engines.common.hooks import ORIGINALS, Original
from logitsurgery.runtime_patch.engines.common.layers import is_unquantized, tokens_of
from logitsurgery.runtime_patch.engines.common.metrics import report_rescue
from logitsurgery.runtime_patch.engines.common.rescue import fast_logits, is_screen_of, require
from logitsurgery.runtime_patch.engines.common.state import HeadState, state_of
from logitsurgery.runtime_patch.engines.common.updates import follow
from logitsurgery.runtime_patch.engines.sglang import contract, limits, updates
from logitsurgery.runtime_patch.engines.sglang.contract import SGLANG
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.heads.transform import Transform

_HEAD_NAMES = ("lm_head", "output", "embed_out", "output_layer", "head", "embed_tokens", "wte")  # By preference.
_FOR_DRAFTER = " Only its drafter uses the screen, because SGLang verifies drafts with the dense product."
_ADAPTER = Dense(Reason.ADAPTER)


def attach(state: HeadState, model: Any, model_config: Any, is_drafter: bool) -> None:
    """Build the model's screen. Raises NoGain for a release, a setting or a class that rescue can't serve."""
    from sglang.srt.runtime_context import get_parallel, get_spec

    assert state.choice.rescue is not None
    require(SGLANG, contract.RESCUE)
    if not get_parallel().pp_group.is_last_rank:
        return
    limits.check_rescue(model, model_config, is_drafter)
    processors = limits.processors_of(model, model_config.vocab_size)
    transform, head = _transform_of(model, processors), _find_head(model, model_config.vocab_size)
    speculates = get_spec().speculative_algorithm is not None
    if not speculates and (dense := CodePath(SGLANG.packages, head_stages).foreign_code(model)):
        raise NoGain(dense)
    updates.watch(model)
    state.rescue = Rescue(
        state.choice.name,
        functools.partial(_dense_head, model, processors[0], head, transform),
        state.choice.rescue,
        runs_in_graph=speculates,  # A target's head is taken out of the decode graph.
        untested=None if speculates else SGLANG.untested(),
        note=_FOR_DRAFTER if speculates and not is_drafter else "",
    )
    follow(state.rescue)
    report_rescue(state.rescue, is_drafter or speculates)
    state.bind(model, *processors)


def head_stages(model: Any) -> list[Stage]:
    """The modules that logits return through: each logits processor, and every module above it."""
    from sglang.srt.layers.logits_processor import LogitsProcessor

    processors = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
    return [stage for processor in processors for stage in stages_down_to(model, processor, "forward")]


def _transform_of(model: Any, processors: list[Any]) -> Transform:
    from sglang.srt.layers.logits_processor import LogitsProcessor

    if not processors or any(type(processor) is not LogitsProcessor for processor in processors):
        raise NoGain(f"SGLang's {type(model).__name__} computes its logits in a way of its own")
    if len({(processor.logit_scale, processor.final_logit_softcapping) for processor in processors}) > 1:
        raise NoGain("it has several logits processors that differ")
    first = processors[0]
    scale = 1.0 if first.logit_scale is None else float(first.logit_scale)
    padding = range(first.valid_vocab_size or first.vocab_size, first.vocab_size)
    return Transform(scale, first.final_logit_softcapping or None, tuple(padding))


def _find_head(model: Any, vocab: int) -> Any:
    """The module whose rows the model multiplies by. A tied model has only an embedding."""
    from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

    modules = dict(model.named_modules(remove_duplicate=False))
    for leaf in _HEAD_NAMES:
        for path, module in modules.items():
            rows = getattr(module, "org_vocab_size", None) or getattr(module, "num_embeddings", 0)
            is_certain = leaf in ("lm_head", "embed_tokens", "wte") or isinstance(module, ParallelLMHead)
            if path.rpartition(".")[2] == leaf and rows >= vocab and is_certain:
                return module
    raise NoGain(f"SGLang's {type(model).__name__} has no head of the usual kind")


def _dense_head(model: Any, processor: Any, head: Any, transform: Transform) -> DenseHead:
    if _transform_of(model, [processor]) != transform:
        raise NoGain("its logits' scale or soft cap has changed")
    if not is_unquantized(head):
        raise NoGain("its head is quantized or packed")

    def product(states: Tensor) -> Tensor:
        return ORIGINALS[contract.COMPUTE_LM_HEAD](processor, states, head)

    def finish(logits: Tensor) -> Tensor:
        """Apply the scale and the soft cap as SGLang does: the scale in the logits' dtype, the cap in fp32."""
        return Transform(cap=transform.cap)(logits.mul_(transform.scale).float())

    return DenseHead(head.weight, None, product, transform, tokens_of(head, processor.vocab_size), finish=finish)


def logits_for(state: HeadState, lm_head: Any, states: Tensor, bias: Tensor | None) -> Tensor | None:
    """This rank's logits from a drafter's pruned head or from a screen. With None, SGLang computes them itself."""
    rescue = state.rescue
    if hasattr(lm_head, "apply_lora"):  # LoRA's wrapper shares the weight that the screen was built from.
        return rescue(states, _ADAPTER) if rescue else None
    is_unused = state.drafter and rescue and rescue.head and not (rescue.counts.screened or rescue.may_have_changed)
    if rescue and is_unused and not is_screen_of(rescue, lm_head, bias):
        rescue.release("its drafter has a head of its own, and SGLang verifies drafts with the dense product")
    return fast_logits(state, rescue, lm_head, states, bias)


def compute_lm_head(
    original: Original,
    processor: Any,
    hidden_states: Tensor,
    lm_head: Any,
    embedding_bias: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    state = state_of(processor)
    logits = logits_for(state, lm_head, hidden_states, embedding_bias) if state else None
    return original(processor, hidden_states, lm_head, embedding_bias, **kwargs) if logits is None else logits
