#!/usr/bin/env python3
"""Times eager PyTorch on the training step of `retape-vision --model cnn`, in each memory format.

The batch is already on the device, the learning rate is constant, and on a GPU convolutions may use TF32, which all
favour PyTorch. Prints one line of JSON, in which ms_per_step is that of the faster format.
"""

import argparse
import json
import statistics
from collections.abc import Callable

import torch
from gpt import decay_groups, milliseconds
from torch import nn
from torch.nn import functional

BATCH = 128
FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


def stage(channels_in: int, channels_out: int) -> list[nn.Module]:
    convolution = nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(channels_out), nn.MaxPool2d(2), nn.ReLU()]


def make_step(device: str, memory_format: torch.memory_format) -> Callable[[], None]:
    """The model is the Cnn of examples/vision/models.hpp."""
    head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 256), nn.ReLU(), nn.Dropout(0.25), nn.Linear(256, 10)]
    model = nn.Sequential(*stage(1, 32), *stage(32, 64), *head).to(device)
    for parameter in model.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.to(memory_format=memory_format)
    optimizer = torch.optim.AdamW(decay_groups(model), 1e-4, fused=True)
    images = torch.randn(BATCH, 1, 28, 28, device=device).to(memory_format=memory_format)
    labels = torch.randint(10, (BATCH,), device=device)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(model(images), labels))
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    torch.backends.cudnn.benchmark = True
    times: dict[str, float] = {}
    for name, memory_format in FORMATS.items():
        step = make_step(args.device, memory_format)
        milliseconds(step, 3, on_gpu)
        times[name] = statistics.median(milliseconds(step, 20 if on_gpu else 1, on_gpu) for _ in range(15))
    device = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(json.dumps({"device": device, "ms_per_step": min(times.values()), **times}))


if __name__ == "__main__":
    main()
