"""The stand-in against the torch_npu wheel that TORCH_NPU_WHEEL names. `nox -s npu` runs this."""

import ast
import inspect
import os
import re
import zipfile

import pytest
import torch
from stand_in import RUNTIME, NPUGraph
from stand_in_ops import OPS

WHEEL = zipfile.ZipFile(os.environ["TORCH_NPU_WHEEL"])


def read(name):
    return WHEEL.read(f"torch_npu/{name}").decode()


def describe(argument):
    alias = argument.alias_info
    return (
        str(argument.real_type),
        argument.kwarg_only,
        argument.default_value,
        bool(alias and alias.is_write),
    )


@pytest.mark.parametrize("name", OPS)
def test_a_schema_is_part_of_the_real_one(name):
    line = re.search(rf"func: ({name}\(.*)", read("csrc/aten/npu_native_functions_by_codegen.yaml"))[1]
    real, ours = torch._C.parse_schema(line), OPS[name].default._schema
    theirs = {argument.name: argument for argument in real.arguments}
    positional = [argument.name for argument in ours.arguments if not argument.kwarg_only]
    assert positional == list(theirs)[: len(positional)]
    for argument in ours.arguments:
        assert describe(argument) == describe(theirs.pop(argument.name))
    assert all(argument.has_default_value() for argument in theirs.values())
    assert [str(x.type) for x in ours.returns] == [str(x.type) for x in real.returns]


def definitions(source):
    kinds = (ast.FunctionDef, ast.ClassDef)
    return {node.name: node for node in source.body if isinstance(node, kinds)}


def takes(node, function):
    names = {argument.arg for argument in node.args.args}
    return names >= inspect.signature(function).parameters.keys()


def test_the_runtime_has_these_names_and_parameters():
    real = {}
    for module in ("utils", "memory", "npu_config", "graphs", "__init__"):
        real |= definitions(ast.parse(read(f"npu/{module}.py")))
    (exported,) = re.findall(r"^__all__ = (\[.*?\])", read("npu/__init__.py"), re.DOTALL | re.MULTILINE)
    assert RUNTIME.keys() <= set(ast.literal_eval(exported))
    assert "get_cann_version" in definitions(ast.parse(read("npu/utils.py")))
    assert takes(definitions(real["graph"])["__init__"], RUNTIME["graph"])
    assert takes(definitions(real["NPUGraph"])["update"], NPUGraph.update)
    for name in RUNTIME.keys() - {"graph", "NPUGraph"}:
        assert takes(real[name], RUNTIME[name]), name


def test_graphs_can_update_attentions_lengths_and_hccl_is_registered():
    handler = read("npu/_npugraph_handlers/ifa_handler.py")
    for name in ("npu_fused_infer_attention_score.default", "actual_seq_lengths", "actual_seq_lengths_kv"):
        assert f'"{name}"' in handler
    assert re.search(r'register_backend\(\s*"hccl"', read("_init/registry/distributed.py"))
