"""What each of two processes does with parameters under FSDP2. tiny_models.py starts it."""

import copy
import functools

import torch
import torch.distributed.checkpoint as dcp
from bitsandbytes import optim
from torch.distributed.checkpoint import state_dict

try:
    from torch.distributed.fsdp import fully_shard
except ImportError:  # Before PyTorch 2.6.
    from torch.distributed._composable.fsdp import fully_shard

KINDS = {
    "adamw8": functools.partial(optim.AdamW8bit, lr=0.1),
    "paged": functools.partial(optim.PagedAdamW8bit, lr=0.1),
    "ademamix8": functools.partial(optim.AdEMAMix8bit, lr=0.1),
    "amsgrad": functools.partial(optim.AdamW, lr=0.1, amsgrad=True),
    "lamb8": functools.partial(optim.LAMB8bit, lr=0.1),
}
# Shards of whole blocks; uneven ones that cut a block and fall below min_8bit_size; an empty one.
SHAPES = [(32, 256), (43, 96), (4099,), (1, 4096), (5, 3)]
STEPS, SAVED_AFTER = 4, 2


def mesh_of(device, ranks=(0, 1)):
    return torch.distributed.device_mesh.DeviceMesh(torch.device(device).type, list(ranks))


def tensors(device, mesh=None):
    generator = torch.Generator().manual_seed(0)
    model = torch.nn.Module()
    for index, shape in enumerate(SHAPES):
        values = torch.randn(shape, generator=generator) / (2 + torch.arange(shape[-1]) % 3)
        model.register_parameter(f"p{index}", torch.nn.Parameter(values.to(device)))
    if mesh:
        fully_shard(model, mesh=mesh)
    return model


def whole(model):
    parts = [getattr(param, "full_tensor", param.clone)() for param in model.parameters()]
    return [part.detach().cpu() for part in parts]


def train(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(1 + step)
        for param in model.parameters():
            grad = torch.randn(param.shape, generator=generator).to(param.device)
            if mesh := getattr(param, "device_mesh", None):
                grad = type(param).from_local(grad, mesh).redistribute(mesh, param.placements)
            param.grad = grad
        optimizer.step()
        optimizer.zero_grad()
    return whole(model)


def checkpoint(model, optimizer, **options):
    options = state_dict.StateDictOptions(**options)
    weights, state = state_dict.get_state_dict(model, optimizer, options=options)
    return {"model_state_dict": weights, "optim_state_dict": state}


def resume(kind, model, folder, group=None, **options):
    optimizer = kind(model.parameters())
    dcp.load(
        saved := checkpoint(model, optimizer, **options), checkpoint_id=folder, process_group=group
    )
    options = state_dict.StateDictOptions(**options)
    state_dict.set_state_dict(model, optimizer, **saved, options=options)
    return train(model, optimizer, range(SAVED_AFTER, STEPS))


def run(device, folder, rank):
    """For each optimizer: the result, and those of resuming on two ranks, on one, unsharded, and
    sharded once more."""
    results, mesh = {}, mesh_of(device)
    singles = [torch.distributed.new_group([each]) for each in (0, 1)]
    alone = type(mesh).from_group(singles[rank], mesh.device_type)
    for name, kind in KINDS.items():
        model = tensors(device, mesh)
        optimizer = kind(model.parameters())
        train(model, optimizer, range(SAVED_AFTER))
        options = {"flatten_optimizer_state_dict": name == "paged"}
        dcp.save(checkpoint(model, optimizer, **options), checkpoint_id=folder / name)
        gathered, plain = checkpoint(model, optimizer, full_state_dict=True), tensors(device)
        state_dict.set_state_dict(plain, unsharded := kind(plain.parameters()), **gathered)
        train(plain, unsharded, [SAVED_AFTER])
        again, full = tensors(device, mesh), state_dict.StateDictOptions(full_state_dict=True)
        resharded, saved = kind(again.parameters()), copy.deepcopy(checkpoint(plain, unsharded))
        state_dict.set_state_dict(again, resharded, **saved, options=full)
        results[name] = {
            "unsharded": train(plain, unsharded, range(SAVED_AFTER + 1, STEPS)),
            "resharded": train(again, resharded, range(SAVED_AFTER + 1, STEPS)),
            "widths": [state["state1"].dtype for state in optimizer.state.values()],
            "through": train(model, optimizer, range(SAVED_AFTER, STEPS)),
            "two": resume(kind, tensors(device, mesh), folder / name, **options),
            "one": resume(kind, tensors(device, alone), folder / name, singles[rank], **options),
        }
    return results
