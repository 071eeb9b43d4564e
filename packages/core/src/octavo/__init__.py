"""Octavo: a fast, exact and readable inference engine for language models."""

from octavo_protocol.siblings import check_siblings

check_siblings("octavo-core")  # Before an import can fail less clearly.

from octavo.api.async_llm import AsyncLLM
from octavo.api.beams import Beam
from octavo.api.completion import Choice, Completion, ToolCall
from octavo.api.llm import LLM
from octavo.api.pooling import Classification
from octavo.api.table import BatchGenerator
from octavo_protocol import Delta, ErrorCode, Metrics, OctavoError, SamplingParams, StructuredOutputs

__all__ = [
    "LLM",
    "AsyncLLM",
    "BatchGenerator",
    "Beam",
    "Choice",
    "Classification",
    "Completion",
    "Delta",
    "ErrorCode",
    "Metrics",
    "OctavoError",
    "SamplingParams",
    "StructuredOutputs",
    "ToolCall",
]
