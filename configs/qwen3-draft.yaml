# Qwen3-0.6B as a draft model for a larger Qwen3. The target checks every drafted token, so a dropped token costs a
# rejected draft, and never a wrong answer. This recipe has been run only on a shrunken random copy.
#
#   logitsurgery build-keepset --config configs/qwen3-draft.yaml --corpus target-answers.jsonl
#   logitsurgery prune --config configs/qwen3-draft.yaml
#   vllm serve Qwen/Qwen3-8B --speculative-config \
#       '{"method": "draft_model", "model": "qwen3-draft", "num_speculative_tokens": 4}'
model: Qwen/Qwen3-0.6B

build-keepset:
  size: 32768  # count the target's answers: they are what the draft has to guess
  output: qwen3-draft-keepset.json

prune:
  keepset: qwen3-draft-keepset.json
  output: qwen3-draft

verify:
  # Only the acceptance rate is at stake, so the gates are loose.
  min-agreement: 0.95
  max-lost-mass: 0.05
  max-copy-misses: 1
