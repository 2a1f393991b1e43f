"""An ordinary program with transformers. It prints where it ran, and its losses over all data."""

import json

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 12))]
arguments = TrainingArguments(
    per_device_train_batch_size=8 // max(torch.cuda.device_count(), 1),
    num_train_epochs=4,
    learning_rate=0.01,
    logging_steps=1,
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train()
if trainer.is_world_process_zero():
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(json.dumps([model.device.type, max(arguments.world_size, arguments.n_gpu), losses]))
