# SmolLM2-135M-Instruct as a rescued checkpoint, which needs no keepset and gives the model's own answers.
#
#   logitsurgery prune --config configs/smollm2.yaml
#   logitsurgery verify smollm2-rescued --config configs/smollm2.yaml --corpus heldout.jsonl
#
# To see what plain pruning would cost instead:
#
#   logitsurgery build-keepset --config configs/smollm2.yaml --corpus chats.jsonl
#   logitsurgery prune --config configs/smollm2.yaml --no-rescue --keepset smollm2-keepset.json -o smollm2-pruned
model: HuggingFaceTB/SmolLM2-135M-Instruct

build-keepset:
  size: 8192
  output: smollm2-keepset.json

prune:
  rescue: true
  output: smollm2-rescued

verify:
  min-agreement: 0.999  # Rescue should do far better than the default gate.
  report: smollm2-report.html
