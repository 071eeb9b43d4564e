"""A `torch_npu` for the CPU. Its graphs replay the recorded ops on the recorded tensors, and no Python."""

import contextlib
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

from stand_in_ops import OPS, limit
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NEED_THE_HOST = {"_local_scalar_dense", "lift_fresh", "nonzero", "_unique2"}


class NPUGraph:
    replays = 0

    def __init__(self):
        self.records, self.updatable = [], False

    def update(self, cpu_update_input):
        limit(self.updatable, "update needs auto_dispatch_capture")
        (lengths,) = cpu_update_input
        for function, _, keywords, _ in self.records:
            if "fused_infer_attention" in function.__name__:
                keywords.update({name: list(lengths[name]) for name in lengths.keys() & keywords.keys()})

    def replay(self):
        NPUGraph.replays += 1
        for function, arguments, keywords, result in self.records:
            fresh = function(*arguments, **keywords)
            for kept, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if kept is not None and kept is not new:
                    kept.copy_(new)


class Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph, self.overwritten = graph, []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        limit(function.overloadpacket.__name__ not in NEED_THE_HOST, f"{function} cannot be captured")
        for given, formal in zip(arguments, function._schema.arguments, strict=False):
            if formal.alias_info and formal.alias_info.is_write:
                self.overwritten.append((given, given.clone()))
        result = function(*arguments, **keywords or {})
        if not function.is_view:
            self.graph.records.append((function, arguments, dict(keywords or {}), result))
        return result


@contextlib.contextmanager
def graph(npu_graph, auto_dispatch_capture=False, capture_error_mode="global"):
    limit(capture_error_mode in ("global", "thread_local", "relaxed"), "a capture mode")
    npu_graph.updatable = auto_dispatch_capture
    with Recorder(npu_graph) as recorder:
        yield
    for tensor, before in reversed(recorder.overwritten):  # A capture runs nothing.
        tensor.copy_(before)


RUNTIME = {
    "NPUGraph": NPUGraph,
    "graph": graph,
    "current_device": lambda: 0,
    "current_stream": lambda: SimpleNamespace(synchronize=lambda: None),
    "device_count": lambda: 1,
    "empty_cache": lambda: None,
    "get_device_name": lambda: "stand-in",
    "is_available": lambda: True,
    "mem_get_info": lambda device=None: (1 << 28, 1 << 29),
    "set_compile_mode": lambda jit_compile=False: None,
    "set_device": lambda device: None,
}


def new_module():
    module = ModuleType("torch_npu")
    npu = SimpleNamespace(**RUNTIME, utils=SimpleNamespace(get_cann_version=lambda: "none"))
    vars(module).update(OPS, npu=npu, __version__="0", __spec__=ModuleSpec("torch_npu", None))
    return module
