task: facts
dataset_path: json
dataset_kwargs:
  data_files:
    test: facts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "{{stem}}"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
