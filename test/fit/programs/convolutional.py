"""usage: convolutional.py MODEL DTYPE [last] [tuned]

One of torchvision's models, on 128 random images. `last` makes them channels-last, and `tuned`
has cuDNN try its algorithms.
"""

import sys

import torch
import torchvision

torch.backends.cudnn.benchmark = "tuned" in sys.argv
layout = torch.channels_last if "last" in sys.argv else torch.contiguous_format
dtype = getattr(torch, sys.argv[2])
model = torchvision.models.get_model(sys.argv[1]).to("cuda", memory_format=layout)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
for _ in range(100):
    images = torch.rand(128, 3, 224, 224, device="cuda").contiguous(memory_format=layout)
    labels = torch.randint(1000, (128,), device="cuda")
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
