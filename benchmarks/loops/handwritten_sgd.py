"""A network of bare tensors, with momentum written by hand and no optimizer. The size is the number of layers."""

import torch
from turns import SIZE, finish, iterations

torch.manual_seed(0)
layers = [((torch.randn(32, 32) / 6).requires_grad_(), torch.zeros(32, requires_grad=True)) for _ in range(3 * SIZE)]
parameters = [tensor for layer in layers for tensor in layer]
velocities = [torch.zeros_like(parameter) for parameter in parameters]

for _step in iterations():
    x = inputs = torch.randn(32, 32)
    for weight, bias in layers:
        x = torch.tanh(x @ weight + bias)
    ((x - inputs.sin()) ** 2).mean().backward()
    with torch.no_grad():
        for parameter, velocity in zip(parameters, velocities, strict=True):
            velocity.mul_(0.9).add_(parameter.grad)
            parameter -= 0.01 * velocity
            parameter.grad = None
finish(*parameters)
