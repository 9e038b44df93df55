"""`firstfault.clip_grad_norm_` against PyTorch's, on one thread."""

import time
from collections.abc import Sequence

import torch
from timing import Targets, Times, alternate

import firstfault
from firstfault import _native


def resnet50_shapes() -> list[tuple[int, ...]]:
    """161 tensors with 25.6M values."""
    convolutions, inputs = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, inputs, 1, 1))
        for _ in range(blocks):
            convolutions += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    return [form for shape in convolutions for form in (shape, shape[:1], shape[:1])] + [(1000, 2048), (1000,)]


def measure(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, *, clips: bool, calls: int = 1) -> Times:
    parameters = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    limit = float(firstfault.clip_grad_norm_(parameters, float("inf"))) * (1 if clips else 2)

    def next_limit() -> float:
        nonlocal limit
        limit *= 0.98 if clips else 1  # each call finds gradients as large as the last limit
        return limit

    sides = {
        "firstfault": lambda: firstfault.clip_grad_norm_(parameters, next_limit()),
        "torch": lambda: torch.nn.utils.clip_grad_norm_(parameters, next_limit()),
    }
    return alternate(sides, calls=calls, clock=time.thread_time)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"clip_grad_norm_, one thread, {_native.active_isa()}")
    targets = Targets()
    cases = [
        ("26M float32 values", resnet50_shapes(), torch.float32, 1),
        ("26M bfloat16 values", resnet50_shapes(), torch.bfloat16, 1),
        ("100 tensors of 256 values", [(256,)] * 100, torch.float32, 5),
    ]
    for index, (name, shapes, dtype, calls) in enumerate(cases):
        for clips in (False, True):
            times = measure(shapes, dtype, clips=clips, calls=calls)
            label = f"{name}, {'clipped' if clips else 'within the limit'}"
            ours, theirs, ratio = times.median("firstfault"), times.median("torch"), times.ratio("torch", "firstfault")
            targets.show(label, f"{ours * 1e3:.2f} ms; PyTorch {theirs * 1e3:.2f} ms ({ratio:.2f}x)")
            if index == 0:
                targets.at_least(f"{label}, against PyTorch", ratio, 1 if clips else 2)
    targets.finish()


if __name__ == "__main__":
    main()
