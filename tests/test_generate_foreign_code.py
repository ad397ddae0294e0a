"""Code that is not transformers' own, between the head and the sampler of `generate`, gets stock's logits."""
# ruff: noqa: F811

import logging
import types

import pytest
import torch
import transformers

from tests.test_generate import pair, peaked, screen_always, seeded  # noqa: F401


def keep_the_last_tokens(logits):
    logits[..., :1000] = -torch.inf
    return logits


def masking(forward):
    def masked(*args, **kwargs):
        output = forward(*args, **kwargs)
        keep_the_last_tokens(getattr(output, "logits", output))
        return output

    return masked


def subclass(model, _):
    class Masked(type(model)):
        def forward(self, input_ids=None, attention_mask=None, **options):
            return masking(super().forward)(input_ids=input_ids, attention_mask=attention_mask, **options)

    model.__class__ = Masked


def after_the_step(model, _):
    def update(self, outputs, *args, **kwargs):
        keep_the_last_tokens(outputs.logits)
        return type(self)._update_model_kwargs_for_generation(self, outputs, *args, **kwargs)

    model._update_model_kwargs_for_generation = types.MethodType(update, model)


def patch_a_processor(_, patch):
    patch.setattr(transformers.MinNewTokensLengthLogitsProcessor, "__call__", lambda _, ids, scores: scores.roll(1, 1))


def look_ahead(model, _):
    def prepare(self, input_ids, attention_mask=None, **options):
        assert self(input_ids[:, -1:]).logits.shape[0] == len(input_ids)
        return type(self).prepare_inputs_for_generation(self, input_ids, attention_mask=attention_mask, **options)

    model.prepare_inputs_for_generation = types.MethodType(prepare, model)


FOREIGN_CODE = {
    "head hook": lambda model, _: model.lm_head.register_forward_hook(lambda *call: keep_the_last_tokens(call[2])),
    "model hook": lambda model, _: model.register_forward_hook(lambda *call: masking(lambda: call[2])()),
    "head forward": lambda model, _: setattr(model.lm_head, "forward", masking(model.lm_head.forward)),
    "head input": lambda model, _: model.lm_head.register_forward_pre_hook(lambda _, args: -args[0]),
    "subclass": subclass,
    "after the step": after_the_step,
    "processor": patch_a_processor,
    "before the step": look_ahead,
    "argmax": lambda _, patch: patch.setattr(torch, "argmax", lambda scores, dim: scores.argmin(dim)),
}


@pytest.mark.parametrize("name", FOREIGN_CODE)
def test_other_code_on_the_path_meets_no_estimate(pair, monkeypatch, caplog, name):
    *models, handle = pair
    for model in models:
        FOREIGN_CODE[name](model, monkeypatch)
    assert torch.equal(*(seeded(model, torch.arange(10, 58).view(8, 6)) for model in models))
    assert handle.screened_steps == 0 and any(record.levelno == logging.WARNING for record in caplog.records)


def test_a_function_mode_may_change_the_draw(pair):
    class Worst(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            return (torch.argmin if function is torch.argmax else function)(*args, **(kwargs or {}))

    original, model, handle = pair
    with Worst():
        assert seeded(model).equal(seeded(original)) and handle.screened_steps == 0
    with torch.device("cpu"):
        assert seeded(model).equal(seeded(original)) and handle.screened_steps == 15


def test_a_logit_lens_is_exact_and_generate_still_gains(pair):
    original, model, handle = pair

    def lens(_layer, _inputs, states):
        assert model.lm_head(states).equal(original.lm_head(states))

    model.model.layers[0].register_forward_hook(lens)
    assert seeded(model).equal(seeded(original)) and handle.screened_steps == 15
