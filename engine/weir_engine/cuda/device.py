"""Everything that the runner asks of `torch.cuda`."""

from collections.abc import Callable

import torch
from torch import Tensor

from weir_engine.cuda.fp8 import Scaling, scalings_of_card
from weir_engine.runner import Ints
from weir_protocol.errors import WeirError


class CudaDevice:
    dtype = torch.bfloat16
    # The kinds of FP8 weights that it can multiply in FP8.
    fp8_scalings: frozenset[Scaling] = frozenset()

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        name = torch.cuda.get_device_name()
        self.name = f"{self.device} ({name})"
        if torch.cuda.get_device_capability() < (8, 0):
            raise WeirError(f"the {name} has no bfloat16, which needs compute capability 8.0", "device")
        self.fp8_scalings = scalings_of_card(torch.cuda.get_device_capability(), torch.version.cuda or "0")
        self._stream = torch.cuda.Stream()
        # Graphs share their scratch memory: they run one at a time, and none leaves a result in it.
        self._pool = torch.cuda.graph_pool_handle()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info()[1]

    def held_bytes(self) -> int:
        """What this process has taken, whatever others do on the same GPU."""
        return torch.cuda.memory_reserved()

    def peak_bytes(self, run: Callable[[], object]) -> int:
        """The most memory that `run` holds at once."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before

    def upload(self, array: Ints, target: Tensor) -> None:
        """Queue a copy behind the running step, which may still be reading `target`.

        torch does not hand a pinned block out again until the copy from it is done.
        """
        target.copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)

    def capture(self, run: Callable[[], object]) -> Callable[[], object] | None:
        """Capture `run` as a CUDA graph and return its replay, or None if `run` syncs with the host."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # Compiling a kernel and allocating this stream's cuBLAS workspace cannot be captured.
            run()
            synchronizes = _synchronizes(run)
        torch.cuda.synchronize()
        if synchronizes:
            return None
        graph = torch.cuda.CUDAGraph()
        try:
            # The server's other threads may call CUDA meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                run()
        except RuntimeError as error:
            raise WeirError(
                f"set it to false, since capturing a step failed: {error}", "cuda_graphs"
            ) from error
        return graph.replay


def _synchronizes(run: Callable[[], object]) -> bool:
    """Whether `run` syncs with the host. Checked first, since a failed capture corrupts torch's allocator."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return False
