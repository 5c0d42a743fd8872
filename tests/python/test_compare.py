"""python -m kbit compare, against the same figures worked out plainly."""

import json
import random
import shutil

import kbit.transformers
import pytest
import torch
from kbit import _compare

WORDS = [f"w{i}" for i in range(40)]


@pytest.fixture
def compare(models, tmp_path, capsys, monkeypatch):
    import tokenizers
    import transformers

    monkeypatch.setattr(kbit.transformers, "enable", lambda: None)  # it would outlast this test
    vocabulary = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    original = shutil.copytree(models.CHECKPOINTS / "bf16", tmp_path / "original")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(original)

    def run(other, text, *options):
        (tmp_path / "text").write_bytes(text)
        folders = [str(original), str(models.CHECKPOINTS / other)]
        options = ["--text", str(tmp_path / "text"), "--device", "cpu", *options]
        assert _compare.main([*folders, *options]) == 0
        return capsys.readouterr().out

    return run


def test_the_figures(compare, models):
    import transformers

    ids = random.Random(0).choices(range(len(WORDS)), k=60)
    text = "\r\n".join(WORDS[i] for i in ids).encode("utf-16")
    report = json.loads(compare("fp4", text, "--json", "--context", "16", "--tokens", "48"))
    batch = torch.tensor(ids[:48]).view(3, 16)
    load = transformers.AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        a, b = (
            load(models.CHECKPOINTS / name, device_map="cpu")(
                batch, labels=batch, output_hidden_states=True
            )
            for name in ("bf16", "fp4")
        )
    p, q = (torch.distributions.Categorical(logits=x.logits[:, :-1].double()) for x in (a, b))
    h, g = a.hidden_states[1].float(), b.hidden_states[1].float()
    expected = {
        "tokens": 45,
        "original_perplexity": a.loss.exp(),
        "quantized_perplexity": b.loss.exp(),
        "kl_divergence": torch.distributions.kl_divergence(p, q).mean(),
        "top_token_agreement": (p.mode == q.mode).float().mean(),
    }
    for name, value in expected.items():
        assert report[name] == pytest.approx(float(value), rel=0.02 if name[0] in "kt" else 1e-3)
    error = ((g - h).norm(dim=-1) / h.norm(dim=-1)).mean()
    assert report["layer_errors"] == pytest.approx([float(error)], rel=0.02)


def test_a_model_against_itself(compare):
    lines = compare("bf16", b"w1 w2 w3 w4").splitlines()
    assert lines[1].endswith("(+0.0%)") and lines[3].endswith("100.0%")
    assert lines[-1].split() == ["0", "0.00%"]


@pytest.mark.parametrize(
    ("other", "text", "message"),
    [
        ("fp4", b"w1", "fewer than two tokens"),
        ("fp4", b"caf\xe9 w1", "not UTF-8"),
        ("absent", b"w1 w2", "no model folder"),
    ],
)
def test_bad_input(compare, other, text, message):
    with pytest.raises(SystemExit, match=message):
        compare(other, text)
