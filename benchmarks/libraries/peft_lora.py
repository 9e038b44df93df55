"""PEFT: LoRA of rank 8 on a Llama of 8M frozen parameters, on batches of 4 texts of 64 tokens."""

import peft
import torch
import transformers
from turns import finish, iterations

torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8000, **sizes))
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, lora_dropout=0.1)).train()
adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(adapters, lr=1e-3)

for _step in iterations():
    tokens = torch.randint(8000, (4, 64))
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
finish(*adapters)
