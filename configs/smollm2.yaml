# SmolLM2-135M-Instruct with a rescued head: 8,192 exact rows, and an int4 screen for the rest.
#
#   logitsurgery build-keepset --config configs/smollm2.yaml --corpus chats.jsonl
#   logitsurgery prune --config configs/smollm2.yaml
#   logitsurgery verify smollm2-rescued --config configs/smollm2.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct

build-keepset:
  size: 8192
  output: smollm2-keepset.json

prune:
  keepset: smollm2-keepset.json
  rescue: true  # plain pruning at this size changes many answers; --no-rescue shows how many
  output: smollm2-rescued

verify:
  min-agreement: 0.999  # rescue should do far better than the default gate
  report: smollm2-report.html
