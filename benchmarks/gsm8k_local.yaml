# GSM8K from a local file, zero-shot and with short answers, for `logitsurgery evaluate --tasks`.
# Run it in a folder that holds gsm8k.jsonl, whose records have a `question` and an `answer`.
task: gsm8k_local
dataset_path: json
dataset_kwargs:
  data_files:
    test: gsm8k.jsonl
test_split: test
output_type: generate_until
num_fewshot: 0
doc_to_text: "{{question}}\nWork it out in a few short lines, and end with the number."
doc_to_target: "{{answer.split('#### ')[-1]}}"
generation_kwargs:
  until: ["Question:"]
  do_sample: false
  max_gen_toks: 192
filter_list:
  - name: last-number
    filter:
      - function: regex
        group_select: -1
        regex_pattern: "-?[0-9][0-9,]*(?:\\.[0-9]+)?"
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    regexes_to_ignore: [",", "\\.0+$"]
