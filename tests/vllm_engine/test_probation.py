"""A copy of vLLM under a newer number is served on probation. If it samples in another way, rescue ends."""

import os
import shutil
from pathlib import Path

import pytest
import vllm

from logitsurgery.runtime_patch.engines.common.state import state_of
from logitsurgery.runtime_patch.heads import audit
from tests import breaches
from tests.vllm_engine import IS_OLD, elsewhere
from tests.vllm_engine.engine import start
from tests.vllm_engine.kinds import RESCUE, TINY_PROMPTS, ask, params_of

pytestmark = pytest.mark.skipif(IS_OLD, reason="a later release has only the V2 runner")
STEPS = 12
# A file of the V2 sampler, a piece of its text, and what the newer release has there.
CHANGES = {
    "noise": ("gumbel.py", "_murmur3_fmix32(h ^ 16)", "_murmur3_fmix32(h ^ 20)"),
    "cut-off": ("states.py", "self.top_k.np[req_idx] = top_k", "self.top_k.np[req_idx] = max(1, top_k // 4)"),
}


def serve(source):
    """Returns the warnings, the audited and the screened steps, and whether the answers were this engine's own."""
    audit.PROBATION_STEPS, vllm.__version__ = STEPS, "0.37.0"
    params = params_of({"temperature": 2, "top_k": 40}, steps=STEPS + 6)
    with breaches.warnings() as lines, start(source, **RESCUE) as llm:
        rescue = llm.apply_model(lambda model: state_of(model).rescue)[0]
        found = ask(llm, TINY_PROMPTS, params)
        steps, warnings = (rescue.audit.steps, rescue.counts.screened), list(lines)
        rescue.release("the engine's own answers are next")
        return warnings, steps, found == ask(llm, TINY_PROMPTS, params)


def serve_copy(folder, source, change):
    """Python finds the copy first. It is made of links, but for the file that changes."""
    installed = Path(vllm.__file__).parent
    shutil.copytree(installed, folder / "vllm", copy_function=os.symlink)
    if change:
        name, old, new = CHANGES[change]
        file = folder / "vllm/v1/worker/gpu/sample" / name
        text = file.read_text()
        assert text.count(old) == 1
        file.unlink()
        file.write_text(text.replace(old, new))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return elsewhere.call(serve, source)


def test_a_release_that_samples_alike_is_served(zoo, tmp_path):
    assert serve_copy(tmp_path, zoo.peaked("qwen3_untied"), None) == ([], (STEPS, STEPS + 6), True)


@pytest.mark.parametrize("change", CHANGES)
def test_a_release_that_samples_otherwise_ends_rescue_with_one_line(zoo, tmp_path, change):
    (line,), (audited, screened), has_own_answers = serve_copy(tmp_path, zoo.peaked("qwen3_untied"), change)
    assert "on probation for vLLM 0.37.0" in line and audited == screened < STEPS and has_own_answers
