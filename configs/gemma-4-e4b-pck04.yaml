# Gemma-4 E4B as PCK-04 did it: 32,768 rows in int4, on the int4 body. PCK-04's users lost 4 to 5 points on MMLU-Pro
# and GSM8K at this size, so read what verify says. This recipe has been run only on a shrunken random copy.
#
#   logitsurgery build-keepset --config configs/gemma-4-e4b-pck04.yaml --corpus chats.jsonl
#   logitsurgery prune --config configs/gemma-4-e4b-pck04.yaml --calibration chats.jsonl
#   logitsurgery verify gemma-4-e4b-pruned --config configs/gemma-4-e4b-pck04.yaml
model: google/gemma-4-E4B-it-qat-w4a16-ct

build-keepset:
  size: 32768
  output: gemma-4-e4b-keepset.json

prune:
  keepset: gemma-4-e4b-keepset.json
  quantize: w4a16  # the body is compressed-tensors, so the head can be too
  group-size: 32  # as the body's
  output: gemma-4-e4b-pruned

verify:
  report: gemma-4-e4b-report.html
