"""A prompt with a picture in it, against the original checkpoint in the same engine."""

import pytest
import torch
import transformers
from PIL import Image
from vllm import SamplingParams

from tests import tiny
from tests.vllm_engine import oracle
from tests.vllm_engine.engine import rows, start
from tests.vllm_engine.zoo import edited_copy

pytestmark = pytest.mark.extended

MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}


@pytest.fixture(scope="module")
def source(zoo):
    """The tiny Gemma 3, with the tokens and the processor that pictures need."""
    plain = zoo.source("gemma3_multimodal")
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain, extra_special_tokens=MARKS)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])

    def config(settings):
        settings.update({f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in MARKS.items()})

    def tensors(stored):
        projection = next(tensor for name, tensor in stored.items() if name.endswith("mm_input_projection_weight"))
        projection.normal_(generator=torch.Generator().manual_seed(0))  # it starts as zeros
        for name in [name for name in stored if name.startswith("vision_tower.")]:  # vLLM wants the published names
            stored[name.replace("vision_tower.", "vision_tower.vision_model.")] = stored.pop(name)

    folder = edited_copy(plain, zoo.root / "pictures", config, tensors)
    images = transformers.Gemma3ImageProcessor(size={"height": 28, "width": 28})
    transformers.Gemma3Processor(images, tokenizer, tiny.CHATML, image_seq_length=4).save_pretrained(folder)
    return folder


def first_logits(folder):
    pictures = [Image.new("RGB", (28, 28), colour) for colour in ("red", "blue")]
    prompts = [{"prompt": "<start_of_image>eta", "multi_modal_data": {"image": picture}} for picture in pictures]
    with start(folder, limit_mm_per_prompt={"image": 1}) as llm:
        results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1, logprobs=-1), use_tqdm=False)
    return torch.cat([rows(result.outputs[0].logprobs) for result in results])


@pytest.fixture(scope="module")
def expected(source):
    logits = first_logits(source)
    assert oracle.relative_error(*logits) > 0.01, "the picture should matter"
    return logits


def test_picture(zoo, source, expected, kind):
    oracle.check_logits(first_logits(zoo.operate(source, kind)), expected, kind)
