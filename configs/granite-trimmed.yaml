# granite-4.0-350m with a vocabulary of 75,264 tokens, as a smaller model that needs no plugin.
#
#   logitsurgery build-keepset --config configs/granite-trimmed.yaml --corpus chats.jsonl --corpus code/
#   logitsurgery prune --config configs/granite-trimmed.yaml
#   logitsurgery verify granite-small --config configs/granite-trimmed.yaml --corpus heldout.jsonl
#
# The same keepset trims the model's GGUF file:
#
#   logitsurgery prune granite-q4_k_m.gguf --config configs/granite-trimmed.yaml -o granite-small.gguf
model: ibm-granite/granite-4.0-350m

build-keepset:
  size: 75264
  trim: true
  output: granite-keepset.json

prune:
  trim: true
  keepset: granite-keepset.json
  output: granite-small

verify:
  update-card: true
