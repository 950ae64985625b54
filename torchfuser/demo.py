"""`python -m torchfuser.demo`: compiles a small model, checks it against eager, and shows its kernels."""

import os

import torch
from torch import nn

import torchfuser


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.down(nn.functional.gelu(self.up(self.norm(x))))
        return x.softmax(-1)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    torch.manual_seed(0)
    model, x = Block(96).to(device), torch.randn(64, 96, device=device)

    report = torchfuser.explain(model, x)
    for kernel in report.kernels:
        if kernel.graph == "forward":
            print(kernel.source, end="\n\n")
    print(report, end="\n\n")

    weights = torch.randn_like(x)
    results = []
    for forward in (torch.compile(model, backend="torchfuser"), model):
        output = forward(x)
        results.append([output, *torch.autograd.grad(output, list(model.parameters()), weights)])
    torch.testing.assert_close(results[0], results[1])
    where = torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter"
    print(f"The output and {len(results[0]) - 1} gradients match eager, with the kernels run on {where}.")


if __name__ == "__main__":
    main()
