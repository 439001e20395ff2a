"""The host in a card's place, for the Triton language's interpreter, which has no bfloat16."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal"}


class HostDevice:
    device = torch.device("cpu")

    def __init__(self, dtype=torch.float32, free=2**20):
        self.dtype, self.free = dtype, free
        self.uploads = self.replays = 0

    def free_bytes(self):
        return self.free

    def total_bytes(self):
        return 2**21

    def held_bytes(self):
        return 2**19

    def peak_bytes(self, run):
        run()
        return 1000

    def upload(self, array, target):
        self.uploads += 1
        target.copy_(torch.from_numpy(array))

    def capture(self, run):
        """Like a graph, the replay knows only the tensors that `run` held when it was captured."""

        def replay():
            self.replays += 1
            run()

        return replay


class Waits(TorchDispatchMode):
    """Notes the operations that would make the host wait for a card."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in _WAITING:
            self.seen.append(func)
        return func(*args, **(kwargs or {}))
