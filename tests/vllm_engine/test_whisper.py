"""What `LOGITSURGERY_RESCUE=1` does to a real Whisper."""

import numpy as np
import pytest
from vllm import SamplingParams

from tests.hub import downloaded
from tests.vllm_engine.engine import counting, start, tokens

pytestmark = pytest.mark.extended

PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
SETTINGS = {"max_model_len": 64, "max_num_batched_tokens": 2048, "max_num_seqs": 1}


def transcribe(llm):
    sound = np.sin(np.linspace(0, 60, 32000) ** 2).astype(np.float32)
    request = {"prompt": PROMPT, "multi_modal_data": {"audio": (sound, 16000)}}
    return tokens(llm.generate(request, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), use_tqdm=False))


def test_whisper_is_rescued_and_writes_the_stock_tokens(monkeypatch):
    model = downloaded("openai/whisper-tiny")
    with start(model, **SETTINGS) as llm:
        expected = transcribe(llm)
    monkeypatch.setenv("LOGITSURGERY_RESCUE", "1")
    with start(model, **SETTINGS) as llm, counting(llm) as counts:
        assert transcribe(llm) == expected
    assert counts == {"screened": 8}
