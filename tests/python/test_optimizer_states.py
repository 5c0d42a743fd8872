"""8-bit state: bounded steps, older layouts, and paged memory."""

import copy
from unittest import mock

import pytest
import torch
from bitsandbytes import functional, optim
from helpers import error
from test_optimizers import KINDS, one_by_one, ones, parameters, train


@pytest.mark.parametrize("kind", [optim.Adam8bit, optim.AdEMAMix8bit])
def test_a_faint_gradient_beside_a_large_one(device, kind):
    param = torch.zeros(4096, device=device, requires_grad=True)
    optimizer = kind([param], lr=1e-3)
    for step in range(4):
        param.grad = torch.zeros_like(param)
        param.grad[::64], param.grad[1::64] = 1, 1e-4 * (step == 0)
        optimizer.step()
    assert param.abs().max().item() == pytest.approx(0.004, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("start", [0, 10000])
def test_no_gradients_make_a_long_step(device, start, dtype):
    """Rare gradients of every size. Late in training a small v also stalls on its code."""
    param = torch.zeros(4096 + 100, device=device, dtype=dtype, requires_grad=True)
    optimizer = optim.Adam8bit([param], lr=1.0)
    sizes, rates = 10 ** (-8 * torch.rand_like(param)), torch.rand_like(param) ** 2
    for step in range(60):
        before = param.detach().clone()
        param.grad = sizes * (torch.rand_like(param) < rates) * (1 + 100 * (step == 0))
        optimizer.step()
        optimizer.state[param]["step"] = start + step + 1
        assert (param - before).abs().max() < 7.3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [optim.Adam, optim.AdEMAMix, KINDS["sgd"]])
def test_a_mean_fades_no_faster_for_being_negative(device, kind, dtype):
    """The signed codebook has 1 but not -1, which once cost an unused row 0.7% in each step."""

    def moved(least):
        param = torch.zeros(4096 + 100, device=device, dtype=dtype, requires_grad=True)
        optimizer = kind([param])
        optimizer.args.optim_bits, optimizer.args.min_8bit_size = 8, least
        for step in range(40):
            param.grad = torch.full_like(param, -1.0 * (step == 0))
            optimizer.step()
        return param

    assert 0 < error(moved(1), moved(1 << 20)) < 0.008


@pytest.mark.parametrize("step", [None, one_by_one], ids=["together", "operator"])
@pytest.mark.parametrize("block", [2048, None], ids=["2048", "whole"])
@pytest.mark.parametrize("kind", [optim.AdamW8bit, optim.Lion8bit])
def test_state_from_older_versions_resumes(device, kind, block, step):
    """Each old scale serves several blocks, so the step is that from the decoded state."""
    first = kind(params := parameters(device, sizes=[2048 * 3 + 300]), lr=0.1)
    train(first, range(2))
    state, decoded = first.state[params[0]], {}
    for number in "12"[: 1 + ("state2" in state)]:
        codebook, absmax = state["qmap" + number], state.pop("absmax" + number)
        values = codebook[state["state" + number].int()] * absmax.repeat_interleave(256)[:6444]
        if block:
            codes, old = functional.quantize_blockwise(values, codebook, blocksize=block)
            state["absmax" + number], scales = old.absmax, old.absmax.repeat_interleave(block)
        else:
            scales = state["max" + number] = values.abs().max()[None]
            state["new_max" + number] = torch.zeros_like(scales)
            codes = (values[:, None] / scales - codebook).abs().argmin(1).byte()
        state["state" + number] = codes
        decoded["state" + number] = codebook[codes.int()] * scales[:6444]
    start, resumed = params[0].detach().clone(), kind(copy.deepcopy(params))
    resumed.load_state_dict(first.state_dict())
    first.state[params[0]] = {"step": 2, **decoded}
    assert error(train(resumed, [2], step) - start, train(first, [2]) - start) < 1e-4
    assert train(resumed, [3], step).isfinite().all()


def test_paged_state_is_not_read_while_kernels_run(device):
    """Under WSL2 that would be a fault."""
    optimizer = optim.PagedAdamW8bit([param := ones(device)])
    optimizer.step()
    with mock.patch.object(torch.get_device_module(device), "synchronize") as wait:
        saved = optimizer.state_dict()
        assert not wait.called
        optimizer.state[param]["state1"].is_paged = True
        optimizer.state_dict()
        wait.assert_called_once_with(param.device)
        optimizer.load_state_dict(saved)
        assert wait.call_count == 2
