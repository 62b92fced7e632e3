"""The memory that a placement leaves free, because projections cover only llama.cpp's buffers."""

from collections.abc import Mapping, Sequence

from app.core.devices import HOST, bytes_by_device
from app.core.loading import MemoryUse

# For the worker process.
_HOST_MARGIN = 2**29
# A worker's GPU runtime takes a context, library workspaces and ggml's pools.
_ASSUMED_RUNTIME = 2**30
# Any more than this was another process allocating during the load. A pool alone reaches 2.8 GB
# on a card that dequantises a large output matrix.
_LARGEST_RUNTIME = 2**32
# For pools that outgrow the warm-up, and for a desktop that shares the card.
_GPU_HEADROOM = 2**29
UNMEASURED_MARGIN = _ASSUMED_RUNTIME + _GPU_HEADROOM


class Margins:
    """How much to leave free on each device. A GPU runtime's share is assumed until measured."""

    def __init__(self) -> None:
        # By device, then by model, so that a model's next load replaces a disturbed measurement.
        self._runtimes: dict[str, dict[str, int]] = {}

    def of(self, device: str, size: int, workers: int = 1) -> int:
        """What to leave free on a device of this size, for that many new workers."""
        if device == HOST:
            return workers * min(_HOST_MARGIN, size // 8)
        assumed = min(_ASSUMED_RUNTIME, size // 6)
        runtime = max(self._runtimes.get(device, {}).values(), default=assumed)
        return workers * runtime + min(_GPU_HEADROOM, size // 12)

    def least_runtime(self, device: str) -> int:
        """What any worker's exit frees on this device beyond its buffers, as far as is known."""
        return min(self._runtimes.get(device, {}).values(), default=0)

    def measure(
        self,
        model: str,
        buffers: Sequence[MemoryUse],
        before: Mapping[str, int],
        after: Mapping[str, int],
    ) -> tuple[MemoryUse, ...]:
        """What a load took beyond llama.cpp's buffers, from each GPU's use before and after it."""
        uses = []
        for gpu, allocated in bytes_by_device(buffers).items():
            if gpu in before and gpu in after:
                runtime = after[gpu] - before[gpu] - allocated
                if 0 <= runtime <= _LARGEST_RUNTIME:
                    self._runtimes.setdefault(gpu, {})[model] = runtime
                    uses.append(MemoryUse(gpu, "runtime", runtime))
        return tuple(uses)
