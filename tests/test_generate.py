"""A rescued model in transformers: who gets the screen, and who does not. The stock model is the oracle."""

import asyncio
import contextlib
import inspect
import textwrap
import types

import pytest
import torch
import transformers

import logitsurgery
from logitsurgery.runtime_patch.engines.transformers.contract import TRANSFORMERS
from logitsurgery.runtime_patch.engines.transformers.requests import Request
from logitsurgery.runtime_patch.engines.transformers.rescue import rescue_of
from logitsurgery.runtime_patch.heads.audit import PROBATION_STEPS
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.kernels.sampling import GREEDY as BEST_TOKEN
from tests import breaches, tiny
from tests.checks import IDS, screen_of, stock, used_screen
from tests.screens import is_exact, top_is_exact

GREEDY = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False}
SAMPLED = {"do_sample": True, "top_k": 0, "temperature": 4.0}
STATES = 3 * torch.randn(4, tiny.HIDDEN, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def screen_always(monkeypatch):
    """On so small a head the screen would lose the timing at load."""
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "8")
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def peaked(tmp_path_factory):
    return tiny.save_peaked(tmp_path_factory.mktemp("peaked") / "model")


@pytest.fixture
def pair(peaked):
    """The stock model, a rescued one, and its handle."""
    model = stock(peaked)
    return stock(peaked), model, logitsurgery.rescue(model)


def seeded(model, inputs=IDS, **options):
    torch.manual_seed(0)
    return model.generate(inputs, **{**GREEDY, **options}, return_dict_in_generate=True).sequences


def decode_step(model):
    return model(input_ids=IDS[:, :1], cache=model(IDS).past_key_values).logits


def test_only_the_decode_steps_of_generate_use_the_screen(pair, caplog):
    original, model, handle = pair
    assert seeded(model).equal(seeded(original))
    assert (handle.screened_steps, handle.dense_steps, handle.not_rescued_because) == (15, 1, None)
    assert "prompt" in next(iter(handle.reasons)) and not caplog.messages
    for ids in (IDS, IDS[:, :1], IDS.T):
        assert model(ids).logits.equal(original(ids).logits)
    assert model.lm_head(STATES).equal(original.lm_head(STATES)) and not caplog.messages
    assert decode_step(model).equal(decode_step(original)) and handle.screened_steps == 15
    assert "allow_estimates" in caplog.text


def test_a_loop_of_ones_own_can_opt_in(pair):
    original, model, handle = pair
    weight = model.lm_head.weight
    with logitsurgery.allow_estimates(top_k=40):
        found, expected = decode_step(model), decode_step(original)
        assert not found.equal(expected) and found.topk(40).indices.equal(expected.topk(40).indices)
        assert top_is_exact(model.lm_head(STATES), STATES, weight)
        assert not is_exact(model.lm_head(STATES), STATES, weight).all()
        assert handle.screened_steps == 3
        # A text is still scored exactly, and `generate` still decides for itself.
        assert model(IDS, labels=IDS).loss.equal(original(IDS, labels=IDS).loss)
        assert seeded(model, num_beams=2).equal(seeded(original, num_beams=2)) and handle.screened_steps == 3
    assert model.lm_head(STATES).equal(original.lm_head(STATES))
    with logitsurgery.allow_estimates():
        assert model.lm_head(STATES).equal(original.lm_head(STATES)) and "no top_k" in " ".join(handle.reasons)
    with pytest.raises(logitsurgery.SurgeryError, match="top_k is 0"), logitsurgery.allow_estimates(top_k=0):
        pass


def test_a_task_that_outlives_the_block_gets_no_estimates(pair):
    original, model, _ = pair

    async def later():
        return model.lm_head(STATES)

    async def start():
        with logitsurgery.allow_estimates(top_k=20):
            task = asyncio.create_task(later())
        return await task

    assert asyncio.run(start()).equal(original.lm_head(STATES))


def test_estimates_have_the_dense_products_gradient(saved):
    gradients = []
    for rescue in (False, True):
        model, states = logitsurgery.load_model(saved("phi"), rescue=rescue), STATES.clone().requires_grad_()
        with torch.enable_grad(), logitsurgery.allow_estimates(top_k=20):
            (model.lm_head(states) * torch.arange(tiny.VOCAB)).sum().backward()
        gradients.append([states.grad, model.lm_head.weight.grad, model.lm_head.bias.grad])
    assert used_screen(model)
    torch.testing.assert_close(*gradients)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_and_transforms_get_the_dense_product(pair):
    original, model, _ = pair
    with logitsurgery.allow_estimates(top_k=20):
        traced = torch.jit.trace(model.lm_head, -STATES, check_trace=False)
        for way in (traced, torch.compile(model.lm_head, backend="eager", fullgraph=True), torch.vmap(model.lm_head)):
            torch.testing.assert_close(way(STATES), original.lm_head(STATES))
        with torch.autocast("cpu"):
            assert model.lm_head(STATES).equal(original.lm_head(STATES))


def requests(original):
    unlikely = original(IDS).logits[0].mean(0).argsort()[:24].tolist()
    others = sorted(set(range(tiny.VOCAB)) - set(unlikely))
    return {
        "mask": {"suppress_tokens": others},
        "bad words": {"bad_words_ids": [[token] for token in others if token != tiny.STOP]},
        "bias": {"sequence_bias": [[[token], 40.0] for token in unlikely]},
        "penalty": {"repetition_penalty": 0.2, "suppress_tokens": list(range(0, tiny.VOCAB, 2))},
        "top_k": {"do_sample": True, "top_k": 150, "temperature": 30.0},
        "no cut-off": {**SAMPLED},
        "top_p": {**SAMPLED, "top_p": 0.8},
        "min_p": {**SAMPLED, "min_p": 0.05},
        "everything": {**SAMPLED, "top_k": 400, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 0.8},
        "biased sample": {
            **SAMPLED,
            "sequence_bias": [[[token], 30.0] for token in unlikely],
            "num_return_sequences": 2,
        },
    }


@pytest.mark.parametrize(
    "name",
    ["mask", "bad words", "bias", "penalty", "top_k", "no cut-off", "top_p", "min_p", "everything", "biased sample"],
)
def test_generate_gives_the_dense_heads_tokens_through_the_screen(pair, monkeypatch, name):
    original, model, _ = pair
    prompts, options = IDS.repeat(3, 1) + torch.arange(3)[:, None], {"max_new_tokens": 40, **requests(original)[name]}
    expected, next_number = seeded(original, prompts, **options), torch.rand(1)
    assert seeded(model, prompts, **options).equal(expected) and torch.rand(1) == next_number
    assert pair[2].dense_steps == 1
    monkeypatch.setattr(Request, "plan", lambda *_: Plan((BEST_TOKEN,), noise=lambda: None))
    assert not seeded(model, prompts, **options).equal(expected), "without its guard this request should go wrong"


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_in_bfloat16_a_scale_and_a_cap_are_rounded_as_the_model_does(tmp_path, family):
    original = stock(tiny.save_peaked(tmp_path, family), dtype=torch.bfloat16)
    model, prompts = logitsurgery.load_model(tmp_path, rescue=True, dtype=torch.bfloat16), IDS.repeat(8, 1)
    finals, head_output = screen_of(model).finals, []
    with original.lm_head.register_forward_hook(lambda *call: head_output.append(call[2].clone())):
        logits = original(IDS).logits
    assert finals[head_output[0].view(torch.int16).int() & 0xFFFF].equal(logits.float())
    assert seeded(model, prompts, **SAMPLED).equal(seeded(original, prompts, **SAMPLED)) and used_screen(model)


def test_a_screened_step_runs_each_edit_once_and_no_pass_of_the_sampler(pair):
    _, model, handle = pair
    options = {**SAMPLED, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}
    with torch.profiler.profile(record_shapes=True) as profile:
        seeded(model, **options)
    wide = [event.name for event in profile.events() if any(shape[-1:] == [tiny.VOCAB] for shape in event.input_shapes)]
    counts = {name: wide.count(f"aten::{name}") for name in ("sort", "topk", "multinomial", "pad")}
    # The prompt's step makes one of each. Each run of the penalty pads its scores.
    assert counts == {"sort": 1, "topk": 1, "multinomial": 1, "pad": 16} and handle.screened_steps == 15


def test_a_streamer_and_a_stopping_criterion_may_call_the_model(pair):
    def generate(model):
        seen = []

        def look(tokens):
            seen.append((tokens.tolist(), model(IDS[:, :1]).logits.tolist()))

        def stop(tokens, _scores, **_):
            look(tokens)
            return torch.tensor([tokens.shape[1] >= 15])

        streamer = types.SimpleNamespace(put=look, end=lambda: seen.append("end"))
        return seeded(model, **SAMPLED, streamer=streamer, stopping_criteria=[stop]).tolist(), seen

    original, model, handle = pair
    assert generate(model) == generate(original) and handle.screened_steps == 7


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        (None, None, None),
        (
            "torch.multinomial(probs, num_samples=1)",
            "torch.multinomial(probs.flip(1), 1).neg().add(1023)",
            "calls flip",
        ),
        ("probs = nn.functional.softmax(", "torch.rand(1); probs = nn.functional.softmax(", "another answer"),
    ],
    ids=["unchanged", "another use of the scores", "other noise"],
)
def test_a_newer_release_is_served_on_probation(peaked, monkeypatch, caplog, old, new, finding):
    mixin, utils = transformers.GenerationMixin, transformers.generation.utils
    source, namespace = textwrap.dedent(inspect.getsource(mixin._sample)), {}
    assert old is None or old in source
    exec(source.replace(old or "", new or ""), vars(utils), namespace)
    monkeypatch.setattr(mixin, "_sample", namespace["_sample"])
    monkeypatch.setattr(type(TRANSFORMERS), "version", "5.99.0")
    model, options = (
        stock(peaked),
        {**SAMPLED, "max_new_tokens": PROBATION_STEPS + 20, "min_new_tokens": None, "eos_token_id": None},
    )
    expected, handle = seeded(model, **options), logitsurgery.rescue(model)
    assert seeded(model, **options).equal(expected)
    if finding:
        assert finding in handle.not_rescued_because and len(caplog.messages) == 1
    else:
        assert handle.not_rescued_because is None and handle.screened_steps == PROBATION_STEPS + 19
        assert rescue_of(model).screened.rescue.audit.steps == PROBATION_STEPS


class Shift(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.roll(1, 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"logits_processor": transformers.LogitsProcessorList([Shift()])}, "Shift"),
        ({"guidance_scale": 3.0, "negative_prompt_ids": IDS[:, :2]}, "Guidance"),
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"prefix_allowed_tokens_fn": lambda *_: [400, 500, 600]}, "PrefixConstrained"),
        ({"do_sample": True, "typical_p": 0.5}, "Typical"),
        ({"output_scores": True}, "output_scores"),
        ({"output_logits": True}, "output_logits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_request_is_dense_and_has_its_reason(pair, options, reason):
    original, model, handle = pair
    assert seeded(model, **options).equal(seeded(original, **options))
    assert handle.screened_steps == 0 and reason in " ".join(handle.reasons)


def test_a_drafter_and_continuous_batching_are_dense(pair, caplog):
    original, model, handle = pair
    assert seeded(original, assistant_model=model).equal(seeded(original))
    config = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    small = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=64)
    model.generate_batch(IDS.tolist(), generation_config=config, continuous_batching_config=small)
    assert handle.screened_steps == 0 and "a drafter's logits" in caplog.text


def test_bigbird_keeps_its_sparse_attention():
    shape = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BigBirdForCausalLM(transformers.BigBirdConfig(vocab_size=1024, is_decoder=True, **shape))
    assert "BigBird" in logitsurgery.rescue(model).not_rescued_because
    assert model.bert.attention_type == "block_sparse"


def test_a_changed_generate_loop_gets_the_dense_product(peaked):
    with breaches.renamed(transformers.GenerationMixin, "_update_model_kwargs_for_generation"):
        model = stock(peaked)
        handle = logitsurgery.rescue(model)
    assert seeded(model).equal(seeded(stock(peaked))) and handle.screened_steps == 0
    assert "_for_generation is gone" in " ".join(handle.reasons)


def test_a_device_map_gains_and_an_offloaded_head_says_why_not(peaked, tmp_path):
    handles = {}
    for offloaded, kept in (("model", "lm_head"), ("lm_head", "model")):
        model = stock(peaked, device_map={offloaded: "disk", kept: "cpu"}, offload_folder=tmp_path / offloaded)
        handles[offloaded] = logitsurgery.rescue(model)
        assert seeded(model).equal(seeded(stock(peaked)))
    assert handles["model"].screened_steps == 15 and "offloaded" in handles["lm_head"].not_rescued_because


def test_a_pipeline_or_a_trainer_stands_for_its_model(peaked, tmp_path):
    pipe = transformers.pipeline("text-generation", peaked)
    expected, handle = pipe("eta", **GREEDY), logitsurgery.rescue(pipe)
    assert pipe("eta", **GREEDY) == expected and handle.screened_steps == 15
    trainer = transformers.Trainer(pipe.model, transformers.TrainingArguments(tmp_path, use_cpu=True))
    assert logitsurgery.rescue(trainer).screened_steps == 15


def test_a_model_in_place_of_a_path_and_the_other_way_round(pair, peaked):
    commands = (logitsurgery.inspect, logitsurgery.prune, logitsurgery.verify, logitsurgery.compare, logitsurgery.bench)
    for command in (
        *commands,
        logitsurgery.load_model,
        lambda model: logitsurgery.build_keepset(model, keep_scripts="Latin"),
    ):
        with pytest.raises(logitsurgery.SurgeryError, match=r"logitsurgery\.rescue\(model\)"):
            command(pair[0])
    with pytest.raises(logitsurgery.SurgeryError, match="load_model"):
        logitsurgery.rescue(peaked)
    with pytest.raises(logitsurgery.SurgeryError, match="no transformers model with an output head"):
        logitsurgery.rescue(pair[0].model)


def test_estimates_stay_inside_their_block(pair):
    original, model, _ = pair

    def stream():
        with logitsurgery.allow_estimates(top_k=20):
            yield model.lm_head(STATES)
            yield model.lm_head(STATES)

    async def in_a_thread():
        with logitsurgery.allow_estimates(top_k=20):
            return model.lm_head(STATES), await asyncio.to_thread(model.lm_head, STATES)

    exact = original.lm_head(STATES)
    for inside in stream():
        assert not inside.equal(exact) and model.lm_head(STATES).equal(exact)
    inside, elsewhere = asyncio.run(in_a_thread())
    assert not inside.equal(exact) and elsewhere.equal(exact)
    with contextlib.ExitStack() as stack:
        stack.enter_context(logitsurgery.allow_estimates(top_k=20))
        assert not model.lm_head(STATES).equal(exact)
        assert model.forward(IDS, labels=IDS).loss == original(IDS, labels=IDS).loss


@pytest.mark.parametrize("limit", [{"min_new_tokens": 5}, {"min_length": IDS.shape[1] + 5}])
def test_an_answer_may_stop_as_soon_as_it_is_long_enough(pair, limit):
    original, model, handle = pair
    options = {"min_new_tokens": None, **limit, "eos_token_id": list(range(40, tiny.VOCAB)), "suppress_tokens": [3]}
    tokens = seeded(model, **options)
    assert tokens.equal(seeded(original, **options)) and 5 <= handle.screened_steps < 15


def test_a_processor_may_change_between_steps(pair):
    def generate(model):
        suppress = transformers.SuppressTokensLogitsProcessor([0])

        def suppress_the_best(ids, scores, **_):
            suppress.suppress_tokens = original(ids).logits[0, -1].topk(300).indices
            return torch.zeros(1, dtype=torch.bool)

        return seeded(model, logits_processor=[suppress], stopping_criteria=[suppress_the_best])

    original, model, handle = pair
    assert generate(model).equal(generate(original)) and handle.screened_steps == 15
