"""Every engine setting, declared once. Keywords, flags, variables and YAML keys all come from these fields."""

from typing import Annotated, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field, FilePath, NonNegativeInt, PositiveInt


class EngineSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    device: str = "auto"
    """auto, cpu, reference (plain torch), or a plugin's name."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Of the weights and the KV cache: auto (the checkpoint's), bfloat16, float16 or float32."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    chat_template: FilePath | None = None
    """A Jinja file that replaces the model's chat template."""
    load_format: Literal["auto", "random"] = "auto"
    """auto, or random to make up weights from config.json, for benchmarks."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Default: the cores that this process may really use."""
    kv_cache_size: Annotated[ByteSize, Field(gt=0)] | None = None
    """Bytes, such as 512MiB. Default: from the free memory."""
    max_context: Annotated[int, Field(ge=2)] | None = None
    """Most tokens of prompt and answer together. Default: the model's, or what the cache holds."""
    max_batch_tokens: PositiveInt | None = None
    """Most tokens in one step. Default: the device's choice."""
    max_running: PositiveInt | None = None
    """Most answers in progress at once. Default: the device's choice."""
    max_queued: NonNegativeInt | None = None
    """Most answers waiting beyond max_running; more are refused. Default: 4096 in a server, else no limit."""
    scheduler: str = "priority"
    """priority (first come among equals), fcfs, or a plugin's name."""
    kv_store: str = "paged"
    """paged, or a plugin's name."""
