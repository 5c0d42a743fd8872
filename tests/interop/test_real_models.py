"""Published models, against what transformers makes of them with bitsandbytes on the CPU."""

import pytest
import torch
from peers import load, logits, nf4, quantized_modules, relative_error

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 210,
    "openai-community/gpt2": 48,
    "google/flan-t5-small": 128,
    "google-bert/bert-base-uncased": 73,
}

# On the CPU, bitsandbytes looks 8-bit codes up in a table with steps of this size.
TABLE_STEP = 2 / 65535


def exact_absmax(dense, path):
    module = dense.get_submodule(path)
    weights = module.weight if isinstance(module, torch.nn.Linear) else module.weight.T
    return weights.detach().reshape(-1, 64).abs().amax(dim=1).double()


def assert_scales_within_one_code(state, reference, absmax):
    """Next to zero the codes are finer than that table. There kbit's must be the nearer one."""
    spans = state.state2.absmax.repeat_interleave(256)[: len(absmax)]
    apart = (state.absmax.int() - reference.absmax.int()).abs() > 1
    exact = ((absmax - state.offset) / spans)[apart]
    ours, theirs = (s.state2.code[s.absmax[apart].long()] for s in (state, reference))
    assert (exact.abs() < 2 * TABLE_STEP).all()
    assert ((ours - exact).abs() <= (theirs - exact).abs()).all()


@pytest.mark.parametrize("name", MODELS)
def test_nf4_is_what_transformers_makes(kbit, download, tmp_path, name):
    source = download(name)
    report = kbit.json("quantize", source, tmp_path / "nf4")
    assert report["known_architecture"]
    ours = load(tmp_path / "nf4")
    theirs = load(source, quantization_config=nf4(bnb_4bit_compute_dtype=ours.dtype))
    dense = load(source)

    modules, expected = quantized_modules(ours), quantized_modules(theirs)
    assert modules.keys() == expected.keys()
    assert len(modules) == MODELS[name]
    for path, module in modules.items():
        state, reference = module.weight.quant_state, expected[path].weight.quant_state
        assert torch.equal(module.weight.data, expected[path].weight.data), path
        assert_scales_within_one_code(state, reference, exact_absmax(dense, path))
        assert (state.shape, state.dtype) == (reference.shape, reference.dtype)
        assert torch.equal(state.code, reference.code)
        torch.testing.assert_close(state.offset, reference.offset, rtol=1e-6, atol=0)
        torch.testing.assert_close(state.state2.absmax, reference.state2.absmax)
    wanted = logits(theirs)
    assert relative_error(logits(ours), wanted) < relative_error(logits(dense), wanted) / 4
