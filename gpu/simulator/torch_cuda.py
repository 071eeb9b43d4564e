"""torch.cuda, on the host's memory."""

import contextlib
import sys
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

CARDS = {
    # Processors, and bytes of shared memory for one program, from NVIDIA's tuning guides.
    80: (108, 163 << 10),
    86: (82, 99 << 10),
    89: (128, 99 << 10),
    90: (132, 227 << 10),
    "toy": (2, 227 << 10),  # The interpreter pays for each program, even an idle one.
}
state = SimpleNamespace(card="toy", free=96 << 20, capturing=None)


def properties(device=None):
    major, minor = divmod(90 if state.card == "toy" else state.card, 10)
    processors, shared = CARDS[state.card]
    return SimpleNamespace(
        name="a simulated card",
        major=major,
        minor=minor,
        multi_processor_count=processors,
        shared_memory_per_block_optin=shared,
    )


def _wait(*_):
    assert state.capturing is None, "a capture cannot wait for the card"


class Stream:
    cuda_stream = 0x1234_5678_9ABC  # Too wide for an int, like a real one.
    synchronize = wait_stream = _wait


class Event:
    def __init__(self, enable_timing=False):
        pass

    record = synchronize = _wait

    def elapsed_time(self, end):
        return 1.0


class Graph:
    """Keeps its launches' arguments as they were, and runs none of them until it is replayed."""

    def __init__(self):
        self.work = []

    def pool(self):
        return (0, 1)

    def replay(self):
        for item in self.work:
            item()


class _Capturing(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # To skip it, torch would import it, which takes seconds.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten.mm.out:
            state.capturing.work.append(lambda: op(*args, **kwargs))
            return kwargs["out"]
        assert op.is_view or "empty" in op.__name__, f"a captured step called {op}"
        return op(*args, **kwargs)


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    state.capturing = cuda_graph
    try:
        with _Capturing():
            yield
    finally:
        state.capturing = None


def install():
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": properties,
        "get_device_capability": lambda: (properties().major, properties().minor),
        "get_device_name": lambda: properties().name,
        "mem_get_info": lambda: (state.free, state.free),
        "current_stream": lambda device=None: Stream(),
        "stream": lambda stream: contextlib.nullcontext(),
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": graph,
        **dict.fromkeys(["synchronize", "empty_cache", "reset_peak_memory_stats"], _wait),
        **dict.fromkeys(["memory_reserved", "max_memory_reserved"], lambda: 0),
    }
    # Only Octavo's modules get this torch: transformers, beside them, is to see that there is no GPU.
    cuda = SimpleNamespace(
        **{name: stand_in for name, stand_in in stand_ins.items() if getattr(torch.cuda, name)}
    )

    class Torch:
        def __getattr__(self, name):
            return getattr(torch, name)

        @staticmethod
        def empty(*size, pin_memory=False, **options):
            return torch.empty(*size, **options)

    ours = Torch()
    ours.cuda, ours.version = cuda, SimpleNamespace(cuda="*")

    from octavo_backend.cuda import backend, limits

    backend.TritonBackend.device, limits._SIDE = torch.device("cpu"), 64
    for name, module in list(sys.modules.items()):
        if name.startswith(("octavo_backend.cuda", "octavo_kv_cache.cuda")) and "torch" in vars(module):
            module.torch = ours
    state.torch = ours
    torch.distributed.is_backend_available = lambda name: name in ("gloo", "nccl")
