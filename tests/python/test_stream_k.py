"""Products too large for kbit check, whose last wave of tiles is shared among a GPU's blocks."""

import pytest
import torch
from helpers import ERRORS, decoded, error, linear4
from kbit.bnb.linear4 import multiply
from kbit.torch import _routes
from kbit.torch._term import Term

DTYPES = [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("rank", [0, 16])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("waves", [0.3, 1.1, 2.1])
def test_shared_tiles_give_the_same_right_sums_each_time(gpu, waves, dtype, backward, rank):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with bf16")
    m, length = 45, 8192
    width = 128 * int(waves * torch.cuda.get_device_properties(0).multi_processor_count)
    with torch.device(gpu):
        layer = linear4(gpu, *((width, length) if backward else (length, width)), dtype)
        x, low = torch.randn(m, length, dtype=dtype), torch.randn(m, rank, dtype=dtype)
        adapter = torch.randn(*((rank, width) if backward else (width, rank)), dtype=dtype) / 8
    weight, state = layer.weight.data, layer.weight.quant_state
    matrices = [decoded(layer), adapter.double()]
    first, second = matrices if backward else (each.T for each in matrices)
    term = Term(low, adapter) if rank else None
    with _routes.forced(by_vendor=False):
        # Each call finds the last one's sums and marks in its workspace, and they would be wrong.
        results = [multiply(x * sign, weight, state, None, backward, term) for sign in (1, -1) * 10]
    for sign, result in zip((1, -1), results, strict=False):
        expected = sign * x.double() @ first + low.double() @ second
        assert error(result, expected) <= ERRORS[dtype]
    assert all(map(torch.equal, results, results[2:]))
