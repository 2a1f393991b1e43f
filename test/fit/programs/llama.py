"""transformers' Llama with 1.1 billion random weights, in mixed precision."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
with torch.device("cuda"):
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_key_value_heads=4, use_cache=False))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(100):
    tokens = torch.randint(32000, (4, 2048), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
