"""The graph loop of generate, against transformers' own. On the CPU, a replay runs the traced
operators, which are as blind to the model's Python as a captured graph is."""

import contextlib
import gc
import itertools
import random
import weakref

import kbit.transformers
import pytest
import torch
from helpers import error, exact, linear4
from kbit._graph import capture, fuse, join, rewrite, streams, trace
from torch.nn.attention import SDPBackend, sdpa_kernel


def shuffled(graph, seed=0):
    """The launches in a random order that the streams and their waits allow."""
    launches, generator, order = streams.schedule(graph, 4), random.Random(seed), []
    queues = [[node for node in launches if launches[node].stream == s] for s in range(4)]
    while any(queues):
        done = set(order)
        ready = [q for q in queues if q and done.issuperset(launches[q[0]].waits)]
        order.append(generator.choice(ready).pop(0))
    return order


@pytest.fixture
def captured(feature, monkeypatch):
    """The targets of each graph that is captured."""
    feature("decoding")
    graphs, real = [], capture.capture

    def stand_in(graph, device):
        graphs.append([node.target for node in graph.nodes if not trace.is_view(node)])
        if device.type != "cpu":
            return real(graph, device)
        order = shuffled(graph)
        # Like a graph, it keeps the addresses and not the tensors.
        fixed = {n: n.meta["tensor"].detach() for n in graph.nodes if n.op == "placeholder"}

        @torch.inference_mode()
        def replay():
            values = dict(fixed)

            def evaluate(node, is_due=False):
                if node not in values:
                    assert is_due or node not in order, "it ran before its input"
                    for source in node.all_input_nodes:
                        evaluate(source)
                    values[node] = trace.call(node, values)

            with torch._C._DisableAutocast():
                for node in order:
                    evaluate(node, True)

        return replay

    monkeypatch.setattr(capture, "capture", stand_in)
    monkeypatch.setattr(capture, "DEVICE_TYPES", ("cpu", "cuda"))
    return graphs


def prompt(model, rows=2, length=6):
    """The second row is padded."""
    generator = torch.Generator().manual_seed(length)
    ids = torch.randint(3, model.config.vocab_size, (rows, length), generator=generator)
    mask = torch.ones_like(ids)
    mask[1:2, :2] = 0
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def generate(model, static=True, **options):
    torch.manual_seed(1)
    usual = {"max_new_tokens": 5, "pad_token_id": 0, "eos_token_id": None, **prompt(model)}
    usual.update(return_dict_in_generate=True, output_logits=True, disable_compile=True)
    return model.generate(cache_implementation="static" if static else None, **usual | options)


def check(model, tolerance=1e-4, **options):
    ours, theirs = generate(model, **options), generate(model, False, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=tolerance, rtol=tolerance)
    return ours


@pytest.mark.parametrize(
    "name", ["llama", "mistral", "qwen3", "gemma2", "phi3", "qwen3_moe", "gpt_oss"]
)
def test_architectures(models, captured, device, name):
    check(models.decoder(name, device))
    assert len(captured) == 1


@pytest.mark.parametrize("bits", [4, 8])
def test_loaded_checkpoints(models, captured, device, bits):
    model = models.quantized(device, **{f"load_in_{bits}bit": True})
    check(model, 1e-2)
    check(model, 1e-2)
    assert len(captured) == 1


@pytest.mark.parametrize("name", ["gptq-act-order", "ct-nvfp4", "ct-int4-moe", "gpt-oss-mxfp4"])
def test_packed_checkpoints(packed, captured, device, name):
    model = packed.load(name, device)
    check(model)
    check(model, **prompt(model, length=9))
    assert len(captured) == 1


@pytest.mark.parametrize("name", ["ct-fp8", "gptq-act-order", "modelopt-nvfp4"])
def test_packed_experts(packed, captured, device, tmp_path, name):
    check(packed.load(packed.with_experts(name, "qwen3_moe", tmp_path)[0], device))
    assert len(captured) == 1


@pytest.mark.parametrize("is_native", [True, False])
def test_a_step_has_few_launches(models, captured, device, monkeypatch, is_native):
    """q, k and v are one launch, and so are gate and up, where the device has such a kernel."""
    monkeypatch.setattr(kbit._matmul.Multi, "is_native", lambda _: is_native)
    generate(models.decoder("llama", device, torch.bfloat16))
    names = [getattr(target, "__name__", target) for target in captured[0]]
    assert (names.count("rms_norm.default"), names.count("attend")) == (5, 2)
    assert (
        names.count("with_constant_weights") == (8 if is_native else 14)
        and "rsqrt.default" not in names
    )


@pytest.mark.parametrize("changes", ["input", "bias", None])
def test_products_are_joined_only_if_nothing_writes_their_operands(changes):
    layers, x = [linear4("cpu") for _ in range(2)], torch.randn(1, 96)
    results = torch.zeros(2, 1, 272)

    def step():
        results[0] = layers[0](x)
        {"input": x, "bias": layers[1].bias, None: results[0]}[changes].neg_()
        results[1] = layers[1](x)

    graph = trace.trace(step, torch.device("cpu"))
    rewrite.rewrite(graph)
    trace.run(graph)
    assert error(results[1], exact(layers[1], x)) < 1e-5
    assert any(join.multiply_together in node.args for node in graph.nodes) == (changes is None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", ["chosen", "math"])
def test_attention(device, dtype, backend):
    q, k, v = (torch.randn(2, *sizes, 64, device=device) for sizes in ((6, 1), (2, 256), (2, 256)))
    bias = torch.zeros(2, 1, 1, 256, device=device)
    bias[1, ..., 40:] = -torch.inf
    operands = [each.to(dtype) for each in (q, k, v, bias)]
    wide = [each.double() for each in operands]
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, scale=0.2, enable_gqa=True)
    # Without cuDNN, as on GPUs before Hopper.
    with sdpa_kernel(SDPBackend.MATH) if backend == "math" else contextlib.nullcontext():
        result = rewrite.attend(*operands, 0.2)
    assert (result - expected).norm() <= max(torch.finfo(dtype).eps, 1e-6) * expected.norm()


def test_calls_share_a_graph(models, captured, device):
    model = models.decoder("llama", device)
    with torch.inference_mode():
        greedy = check(model)
    sampling = {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}
    sampled = check(model, output_scores=True, **sampling)
    assert not torch.equal(sampled.sequences, greedy.sequences) and len(sampled.scores) == 5
    check(model, max_new_tokens=1)
    check(model, **prompt(model, length=1) | {"attention_mask": None})
    check(model, **prompt(model, 1, 9), num_return_sequences=2, do_sample=True)
    embedded = model.get_input_embeddings()(prompt(model)["input_ids"])
    check(model, input_ids=None, inputs_embeds=embedded)
    assert len(captured) == 1
    check(model, **prompt(model, 3))
    check(model, **prompt(model, 3, 254))
    assert len(captured) == 3


def test_stopping_and_streaming(models, captured, device):
    model = models.decoder("llama", device)
    ends = generate(model).sequences[[0, 1], [7, 8]].tolist()

    class Log(list):
        put = list.append

        def end(self):
            self.append(torch.tensor(-1))

        def __call__(self, input_ids, scores):
            self.append(input_ids.cpu())
            return torch.zeros_like(input_ids[:, 0], dtype=torch.bool)

    logs = Log(), Log()
    for static, log in zip((True, False), logs, strict=True):
        result = generate(model, static, eos_token_id=ends, streamer=log, stopping_criteria=[log])
        assert result.sequences.shape[1] <= 9 and result.sequences[0, -1] == 0
    torch.testing.assert_close(*map(list, logs))
    assert len(captured) == 1


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_returned_cache_is_the_callers(models, captured, device, name):
    model = models.decoder(name, device)
    ours = generate(model).past_key_values
    generate(model, **prompt(model, length=4))
    with model.register_forward_hook(lambda *_: None):
        theirs = generate(model).past_key_values
    assert type(ours) is type(theirs) and ours.get_seq_length() == theirs.get_seq_length()
    for mine, other in zip(ours.layers, theirs.layers, strict=True):
        torch.testing.assert_close((mine.keys, mine.values), (other.keys, other.values))


def test_a_changed_model_never_replays_a_stale_graph(models, captured, device):
    model = models.adapted(models.decoder("llama", device)).eval()
    layer, seen = model.base_model.model.model.layers[0], []

    def differs(captures, **options):
        before = len(captured)
        seen.append(torch.stack(check(model, **options).logits))
        assert len(seen) == 1 or not torch.allclose(seen[-1], seen[-2], atol=1e-3)
        assert len(captured) - before == captures

    differs(1)
    layer.mlp.up_proj.lora_B["default"].weight.data.mul_(-3)
    differs(0)
    layer.mlp.up_proj.scaling["default"] = 9.0
    differs(1)
    with model.disable_adapter():
        differs(1)
    model.add_adapter("other", model.peft_config["default"])
    model.set_adapter("other")
    differs(1)
    layer.input_layernorm.weight.data = layer.input_layernorm.weight.data * 2
    differs(1)
    state = layer.mlp.down_proj.base_layer.weight.quant_state
    state.absmax = state.absmax.flip(0)
    differs(1)
    state.state2.code.mul_(0.5)
    differs(1)


@pytest.mark.parametrize("fault", ["hook", "item", "counter", "unseen", "dropout", "beams"])
def test_what_a_graph_cannot_do_takes_transformers_loop(models, captured, device, fault):
    model = models.decoder("llama", device)
    mlp = model.model.layers[0].mlp

    class Odd(torch.nn.Module):
        calls = 0

        def forward(self, x):
            if fault == "counter":
                self.calls += 1
            if fault == "unseen":
                return kbit.matmul(x, identity)
            if fault == "dropout":
                return torch.nn.functional.dropout(x, 0.5)
            return x * 2 if fault == "item" and x.sum() > 0 else x

    identity, mlp.act_fn = torch.eye(mlp.intermediate_size, device=device), Odd()
    if fault == "hook":
        mlp.register_forward_hook(lambda *_: None)
    if fault == "dropout":
        generate(model)
    else:
        check(model, num_beams=2 if fault == "beams" else 1)
    assert not captured


def test_a_dense_model_is_left_alone(models, captured):
    check(models.moe("qwen3_moe").eval())
    assert not captured


def test_compiled_regions(models, captured, device, monkeypatch):
    from transformers import CompileConfig

    if device == "cpu":
        monkeypatch.setattr(fuse, "compile_region", lambda module: module)
    model = models.adapted(models.decoder("llama", device)).eval()
    ours = generate(model, compile_config=CompileConfig(), disable_compile=False)
    torch.testing.assert_close(ours.logits, generate(model, False).logits, atol=1e-4, rtol=1e-4)
    assert captured[0].count(fuse._call) >= 8


def test_a_graph_keeps_no_weights(models, captured, gpu):
    model = models.decoder("llama", gpu)
    before = check(model).sequences
    storage = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    model.cpu()
    assert storage() is None and model not in kbit.transformers._decoding._recorded
    assert torch.equal(check(model.to(gpu)).sequences, before) and len(captured) == 2
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("seed", range(20))
def test_streams_order_every_conflict(seed):
    generator = random.Random(seed)
    tensors = [torch.zeros(4) for _ in range(3)]

    def program():
        for _ in range(30):
            a, b = generator.choices(tensors, k=2)
            tensors.append(generator.choice([a.add, a.add_, a.view_as, a.copy_])(b))

    graph = trace.trace(program, torch.device("cpu"))
    launches = streams.schedule(graph, 4)
    order = {node: place for place, node in enumerate(shuffled(graph, seed))}
    for first, second in itertools.combinations(launches, 2):
        written = first.meta["memory"] & trace.reads(second)
        if written or second.meta["writes"] & trace.reads(first):
            assert order[first] < order[second] and launches[second].follows(launches[first])
    assert len({launch.stream for launch in launches.values()}) > 1
