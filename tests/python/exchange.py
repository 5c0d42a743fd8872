"""Saved layers and optimizers. Run as a script, it is plain bitsandbytes' side of the exchange."""

import sys

import bitsandbytes as bnb
import torch
from helpers import linear4, linear8


def take_step(optimizer, seed):
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.randn(8292, generator=torch.Generator().manual_seed(seed)).to(param)
    before = param.detach().clone()
    optimizer.step()
    return param.detach() - before


def create(device):
    layers = torch.nn.ModuleList([linear4(device, 128, 64), linear8(device, 128)])
    for layer in layers:
        layer(torch.randn(2, 128, device=device))
    param = torch.randn(8292, device=device, requires_grad=True)
    optimizer = bnb.optim.Adam8bit([param], lr=0.1)
    take_step(optimizer, 1)
    return layers, param, optimizer.state_dict()


def use(path):
    layers, param, state = torch.load(path, weights_only=False)
    x = torch.randn(4, 128, generator=torch.Generator().manual_seed(2)).to(param.device)
    optimizer = bnb.optim.Adam8bit([param])
    optimizer.load_state_dict(state)
    return *(layer(x) for layer in layers), take_step(optimizer, 3)


if __name__ == "__main__":
    folder, device = sys.argv[1:]
    assert "kbit.bnb.operators" not in sys.modules
    torch.save(create(device), f"{folder}/from-plain")
    results = {name: use(f"{folder}/{name}") for name in ("from-plain", "from-kbit")}
    torch.save(results, f"{folder}/results")
