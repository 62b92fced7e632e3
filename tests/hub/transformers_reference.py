"""Prints what transformers makes of some texts. It runs in the environment that has PyTorch."""

import json
import sys

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

task, source, *texts = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(source)
kind = AutoModel if task == "embed" else AutoModelForCausalLM
model = kind.from_pretrained(source, dtype=torch.float32)
results = []
with torch.inference_mode():
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        if task == "embed":
            values = torch.nn.functional.normalize(model(ids).last_hidden_state.mean(1))[0]
        else:
            values = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        results.append({"ids": ids[0].tolist(), "values": values.tolist()})
print(json.dumps(results))
