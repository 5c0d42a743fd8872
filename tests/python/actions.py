"""Seeded sequences of what users do to a layer, for comparing kbit with plain bitsandbytes.

    python -m actions DEVICE FIRST_SEED COUNT

runs them here and in a child with KBIT_BNB=0, and prints the differences. Where
docs/bitsandbytes.md lists a correction, the child gets the right result in another way.
"""

import collections
import copy
import io
import logging
import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import bitsandbytes as bnb
import torch
from bitsandbytes import functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

IS_PLAIN = os.environ.get("KBIT_BNB") == "0"
LENGTH = 14
FLOATS = torch.float32, torch.float32, torch.bfloat16, torch.float16
# By norm. Each side rounds its operands and its result to the type.
ERRORS = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# bitsandbytes rounds to f16 before it rounds to int8, and does neither when it trains on a CPU.
INT8_ERROR = 3e-2
# AdamW decays before the update and not after it. 8-bit states may differ by one code.
STEP_ERRORS = {32: 2e-3, 8: 6e-2}
OPTIMIZERS = {
    "AdamW32bit": {},
    "Adam8bit": {},
    "AdamW8bit": {},
    "PagedAdamW8bit": {},
    "Lion32bit": {},
    "SGD32bit": {"momentum": 0.9},
    "SGD8bit": {"momentum": 0.9},
    "RMSprop32bit": {},
    "Adagrad32bit": {},
}


class World:
    """A layer, and beside it a trained parameter. Each action gives tensors to compare."""

    def __init__(self, seed, device):
        self.random, self.devices = random.Random(seed), sorted({"cpu", device})
        self.generator = torch.Generator().manual_seed(seed)
        self.device, self.choices, self.optimizer = device, [], None

    def pick(self, *options):
        self.choices.append(self.random.choice(options))
        return self.choices[-1]

    def noise(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype)

    def rounds_to(self, dtype):
        self.error = max(self.error, ERRORS.get(dtype, 0))

    def build(self):
        self.k, self.n = self.pick((64, 32), (128, 192), (96, 48), (72, 40), (256, 256))
        self.dtype, self.bits = self.pick(*FLOATS), self.pick(4, 4, 4, 8)
        self.error = ERRORS[self.dtype] if self.bits == 4 else INT8_ERROR
        has_bias, self.is_offloaded = self.pick(False, True), False
        if self.bits == 8:
            options = {"has_fp16_weights": False, "threshold": self.pick(0.0, 6.0)}
            self.make = lambda: bnb.nn.Linear8bitLt(self.k, self.n, has_bias, **options)
        else:
            compute, nested = self.pick(None, *FLOATS), self.pick(False, True)
            layout = self.pick("nf4", "fp4"), self.pick(torch.uint8, torch.bfloat16, torch.float32)
            self.rounds_to(compute)
            self.make = lambda: bnb.nn.Linear4bit(
                self.k, self.n, has_bias, compute, nested, *layout
            )
        self.model = self.new_model()

    def new_model(self):
        layer = self.make()
        for param in layer.parameters():
            param.data = self.noise(*param.shape, dtype=self.dtype).cpu() / 8
        if self.bits == 4:
            layer.support_avx512bf16_for_cpu = False
            layer.weight.blocksize = self.pick(64, 64, 128, 512)
        model = torch.nn.Sequential(layer).to(self.device)
        if self.bits == 4:
            self.draw_stored_values(layer)
        return model

    def draw_stored_values(self, layer):
        """Encoders differ on and near a midpoint, so both sides get the same codes and scales."""
        state = layer.weight.quant_state
        for part in (layer.weight.data.view(torch.uint8), state.absmax)[: 1 + state.nested]:
            part.copy_(torch.randint(256, part.shape, generator=self.generator))
        scales = state.state2.absmax if state.nested else state.absmax
        scales.copy_(self.noise(*scales.shape).abs() / 8)
        if state.nested:
            state.offset.fill_(0.25)

    @property
    def layer(self):
        return self.model[0]

    def input(self):
        rows = self.pick((1,), (3,), (2, 9), (40,), (2, 150))
        x = self.noise(*rows, self.k, dtype=self.dtype)
        x[..., 1] *= self.pick(1, 1, 9)
        view = self.pick("dense", "dense", "transposed", "gaps", "shifted")
        if IS_PLAIN and x.is_cuda:
            return x
        if view == "transposed":
            return x.mT.contiguous().mT
        if view == "gaps":
            return torch.cat([x, x], -1)[..., : self.k]
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x) if view == "shifted" else x

    def run(self):
        modes = {"grad": torch.enable_grad, "none": torch.no_grad, "infer": torch.inference_mode}
        x, mode = self.input(), modes[self.pick(*modes)]
        self.model.train(self.pick(False, True))
        with mode():
            return [self.model(x)]

    def autocast(self):
        x = self.input()
        with torch.autocast(self.device, torch.bfloat16):
            y = self.model(x)
        return [y.float()], max(self.error, ERRORS[torch.bfloat16])

    def differentiate(self):
        x, way = self.input().requires_grad_(), self.pick("plain", "checkpoint", "twice", "batched")
        y = checkpoint(self.model, x, use_reentrant=False) if way == "checkpoint" else self.model(x)
        dy, bias = self.noise(*y.shape, dtype=y.dtype), self.layer.bias
        if way == "batched":
            return torch.autograd.grad(y, x, torch.stack([dy, -dy]), is_grads_batched=True)
        if way == "twice":
            (dx,) = torch.autograd.grad(y, x, dy.requires_grad_(), create_graph=True)
            return torch.autograd.grad(dx, dy, x.detach())
        return torch.autograd.grad(y, [x] if bias is None or self.is_offloaded else [x, bias], dy)

    def differentiate_forward(self):
        x = self.input().contiguous().clone()
        v, way = self.noise(*x.shape, dtype=x.dtype), self.pick("dual", "func")
        y = self.model(x)
        if self.is_offloaded:
            return [y]
        if IS_PLAIN:
            return y, (v.float() @ self.decoded().float().T).to(y.dtype)
        if way == "func":
            return torch.func.jvp(self.model, (x,), (v,))
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(self.model(forward_ad.make_dual(x, v)))

    def decoded(self):
        weight = self.layer.weight
        if self.bits == 4:
            return F.dequantize_4bit(
                weight.data, getattr(weight, "quant_state", self.layer.quant_state)
            )
        scales = self.layer.state.SCB if weight.SCB is None else weight.SCB
        return F.int8_vectorwise_dequant(weight.data, scales)

    def decode(self):
        return [] if self.is_offloaded else [self.decoded()]

    def move(self):
        device = self.pick(*self.devices)
        if self.is_offloaded:
            return
        self.device, self.optimizer = device, self.optimizer if device == self.device else None
        self.model.to(device)
        if IS_PLAIN and self.bits == 4:
            getattr(self.layer.weight, "quant_state", self.layer.quant_state).to(device)
        if IS_PLAIN and self.bits == 8:
            self.layer.to(device)
            if getattr(weight := self.layer.weight, "SCB", None) is not None:
                weight.CB, weight.SCB = weight.data, weight.SCB.to(device)

    def cast(self):
        dtype = self.pick(*FLOATS)
        if self.is_offloaded:
            return
        self.dtype, codes = dtype, self.layer.weight.data
        self.rounds_to(dtype)
        self.model.to(dtype)
        if IS_PLAIN:
            self.layer.weight.data = codes

    def offload(self):
        if self.bits == 4 and not self.is_offloaded:
            self.is_offloaded = True
            if self.layer.bias is not None:
                # bitsandbytes may have cast it in inference mode, which accelerate cannot undo.
                self.layer.bias = torch.nn.Parameter(self.layer.bias.detach().clone())
            if not IS_PLAIN:
                import accelerate

                accelerate.cpu_offload(self.model, torch.device(self.device))

    def copy(self):
        way = self.pick("deepcopy", "pickle")
        if self.is_offloaded:
            return
        if way == "deepcopy":
            self.model = copy.deepcopy(self.model)
        else:
            self.model = saved_and_loaded(self.model, weights_only=False)
        if IS_PLAIN and hasattr(self.layer.weight, "quant_state"):
            self.layer.quant_state = self.layer.weight.quant_state

    def load(self):
        source, strict = self.new_model(), self.pick(False, True)
        # A deep copy of an unpickled int8 layer has lost its weight's attributes, on both sides.
        if self.is_offloaded or (self.bits == 8 and not hasattr(self.layer.weight, "CB")):
            return
        saved = saved_and_loaded(source.state_dict(), weights_only=True)
        if not IS_PLAIN:
            self.model.load_state_dict(saved, strict)
            return
        bias = self.layer.bias
        if bias is not None:
            bias.data.copy_(saved["0.bias"])
        self.layer.weight.data = source[0].weight.data
        vars(self.layer.weight).update(vars(source[0].weight))
        if self.bits == 4:
            self.layer.quant_state = self.layer.weight.quant_state

    def mutate(self):
        part = self.pick("codes", "absmax", "nested absmax", "offset", "nested map")
        way = self.pick("in place", "data", "attribute")
        if self.bits == 8 or self.is_offloaded:
            return
        bnb.nn.modules.fix_4bit_weight_quant_state_from_module(self.layer)
        state = self.layer.weight.quant_state
        places = {"codes": (self.layer.weight, "data"), "absmax": (state, "absmax")}
        if state.nested:
            places["nested absmax"], places["offset"] = (state.state2, "absmax"), (state, "offset")
            places["nested map"] = state.state2, "code"
        owner, name = places.get(part, places["absmax"])
        old = getattr(owner, name)
        if part == "codes":
            new = old.view(torch.uint8).flip(0).view(old.dtype)
        else:
            new = old.flip(0) if old.dtype == torch.uint8 else old * 0.75
        if way == "in place":
            old.copy_(new)
        elif way == "data" and part != "codes":
            old.data = new
        else:
            setattr(owner, name, new)

    def step(self):
        if not self.optimizer:
            name = self.pick(*OPTIMIZERS)
            self.start = self.noise(self.pick(300, 4096, 5000), dtype=self.pick(*FLOATS)) / 8
            self.param = self.start.clone().requires_grad_()
            self.make_optimizer = lambda: getattr(bnb.optim, name)(
                [self.param], lr=0.05, **OPTIMIZERS[name]
            )
            self.optimizer, self.schedule_ = self.make_optimizer(), None
            self.step_error = STEP_ERRORS[8 if "8bit" in name else 32]
        # Gradients stay clear of zero, where a sign or an 8-bit state would amplify a rounding.
        noise = self.noise(*self.param.shape)
        self.param.grad = (noise.sign() + noise / 4).to(self.param.dtype)
        self.optimizer.step()
        moved = self.param.detach().clone()
        self.param.data.copy_(self.start)
        if self.param.dtype != torch.float32:
            return [moved], max(self.step_error, ERRORS[self.param.dtype])
        change = moved - self.start
        return [change if self.optimizer.param_groups[0]["lr"] > 1e-3 else moved], self.step_error

    def schedule(self):
        if self.optimizer:
            schedulers = torch.optim.lr_scheduler
            self.schedule_ = (
                self.schedule_
                or self.pick(
                    lambda: schedulers.LinearLR(self.optimizer, 1.0, 0.0, 3),
                    lambda: schedulers.CosineAnnealingLR(self.optimizer, 2),
                )()
            )
            self.schedule_.step()

    def resume(self):
        if self.optimizer:
            saved = saved_and_loaded(self.optimizer.state_dict(), weights_only=True)
            self.optimizer, self.schedule_ = self.make_optimizer(), None
            self.optimizer.load_state_dict(saved)


# If one of these fails, the sequence can go on.
LOOKS = ["run", "autocast", "differentiate", "differentiate_forward", "decode"]
CHANGES = ["move", "cast", "copy", "load", "mutate", "mutate", "step", "step", "schedule", "resume"]
ACTIONS = 2 * (LOOKS + ["run", "differentiate"] + CHANGES) + ["build", "offload"]


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def play(seed, device):
    """For each action: its description, its tensors or its error, and their tolerance."""
    world, record = World(seed, device), []
    for index, name in enumerate(["build", *world.random.choices(ACTIONS, k=LENGTH), "run"]):
        # An action that fails on one side only must not shift what the later ones draw.
        world.random.seed(f"{seed} {index}")
        world.generator.manual_seed(seed * 100 + index)
        world.choices = []
        try:
            result = getattr(world, name)() or []
            has_own = len(result) == 2 and isinstance(result[1], float)
            tensors, error = result if has_own else (result, world.error)
            outcome = [tensor.detach().cpu().clone() for tensor in tensors]
        except Exception as failure:
            outcome, error = f"{type(failure).__name__}: {failure}"[:200], 0.0
        record.append(
            (f"{name} {[it for it in world.choices if not callable(it)]}", outcome, error)
        )
        if isinstance(outcome, str) and name not in LOOKS:
            break
    return record


def difference(ours, theirs, error):
    if isinstance(ours, str):
        return ours
    for mine, other in zip(ours, theirs, strict=True):
        if (mine.shape, mine.dtype) != (other.shape, other.dtype):
            return f"{mine.shape} of {mine.dtype}, not {other.shape} of {other.dtype}"
        gap = float((mine.double() - other.double()).norm() / other.double().norm())
        if not gap <= error and not torch.equal(mine, other):
            return f"an error of {gap:.2g}, over {error:.2g}"
    return None


def compare(device, first, count):
    """The differences, and a count of outcomes."""
    seeds, differences, tally = range(first, first + count), [], collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plain")
        command = [sys.executable, "-W", "ignore", __file__, device, str(first), str(count), path]
        variables = os.environ | {"KBIT_BNB": "0", "TORCHDYNAMO_DISABLE": "1"}
        with subprocess.Popen(command, env=variables) as child:
            ours = [play(seed, device) for seed in seeds]
        assert child.returncode == 0
        theirs = torch.load(path, weights_only=True)
    for seed, mine, other in zip(seeds, ours, theirs, strict=True):
        for index, ((action, outcome, error), (_, expected, _)) in enumerate(
            zip(mine, other, strict=False)
        ):
            if isinstance(expected, str):
                side = "both fail" if isinstance(outcome, str) else "only bitsandbytes fails"
                tally[f"{side}: {action.split()[0]}: {expected[:80]}"] += 1
            elif found := difference(outcome, expected, error):
                history = "; ".join(entry[0] for entry in mine[: index + 1])
                differences.append(f"seed {seed}: {found}, after {history}")
                break
            else:
                tally["compared" if expected else "done"] += 1
    return differences, tally


def decode_as_one_row():
    """bitsandbytes' AVX-512 decoder takes the wrong scales if a block spans two rows."""
    decode = torch.ops.bitsandbytes.dequantize_4bit.default

    def by_one_row(codes, absmax, block, type, shape, dtype):
        count = math.prod(shape)
        if not codes.is_cpu or shape[-1] % block == 0:
            return decode(codes, absmax, block, type, shape, dtype)
        codes = torch.nn.functional.pad(codes.flatten().view(torch.uint8), (0, -count % block // 2))
        row = decode(codes, absmax, block, type, (1, 2 * len(codes)), dtype)
        return row[0, :count].view(shape)

    torch.ops.bitsandbytes.dequantize_4bit.default = by_one_row


if __name__ == "__main__":
    device, first, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    if IS_PLAIN:
        decode_as_one_row()
        torch.save([play(seed, device) for seed in range(first, first + count)], sys.argv[4])
    else:
        differences, tally = compare(device, first, count)
        print(*(f"{number:7} {what}" for what, number in tally.most_common()), sep="\n")
        print(f"{len(differences)} differences", *differences, sep="\n")
        sys.exit(bool(differences))
