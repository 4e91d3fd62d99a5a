"""Managed-collision modules with trained state, and what TorchRec makes of ids."""

import torch
from torchrec import JaggedTensor
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

CPU = torch.device("cpu")


def hashzch(slots=120, device=CPU, **options):
    options = {"total_num_buckets": 3, "max_probe": 6} | options
    return HashZchManagedCollisionModule(slots, device, **options).eval()


def fill_hashzch(module, ids):
    """Put each id in the first free slot that it probes, as training on a GPU would, if there is one."""
    identities, reserved = module._hash_zch_identities.data, module.get_reserved_slots_per_bucket()
    for identity, size, offset in zip(*module.input_mapper(ids), strict=True):
        probed = int(size) - max(reserved, 0)
        home, _ = torch.ops.fbgemm.zero_collision_hash(
            identity[None], identity.expand(probed, 1), max_probe=1, circular_probe=True, readonly=True
        )
        slots = offset + (home + torch.arange(module._max_probe)) % probed
        free = slots[identities[slots, 0] == -1]
        if len(free) and identity not in identities[slots]:
            identities[free[0]] = identity


def slots_of(module, ids):
    """Each id's slot by TorchRec, or -2 where it is dropped."""
    found = module({"f": JaggedTensor(ids, lengths=torch.ones_like(ids))})["f"]
    return torch.full_like(ids, -2).masked_scatter(found.lengths() > 0, found.values())
