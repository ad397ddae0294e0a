# A short head for Qwen3.5's own MTP drafter. The checkpoint stays as it is, and so do its answers.
# This recipe has been run only on a shrunken random copy.
#
#   logitsurgery inspect Qwen/Qwen3.5-27B
#   logitsurgery build-keepset --config configs/qwen3.5-mtp.yaml --corpus prompts.jsonl --server http://localhost:8000
#   LOGITSURGERY_DRAFT_KEEPSET=qwen3.5-draft-keepset.json vllm serve Qwen/Qwen3.5-27B \
#       --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'
model: Qwen/Qwen3.5-27B

build-keepset:
  generate: true  # The target's answers are what the drafter has to guess. --server names a running target.
  size: 32768
  draft-tokens: 3  # This prints the tokens that a step should yield, for each source.
  output: qwen3.5-draft-keepset.json
