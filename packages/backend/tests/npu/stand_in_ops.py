"""torch_npu's ops on the CPU, as its documentation defines them for Atlas A2 and A3, with their limits.

Only what the backend uses is here. Each schema is a part of the real one: see check_wheel.py.
"""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
LIBRARY = torch.library.Library("npu_stand_in", "DEF")
OPS = {}


class BeyondLimits(RuntimeError):
    pass


def limit(holds, what):
    if not holds:
        raise BeyondLimits(what)


def op(signature):
    def define(function):
        LIBRARY.define(function.__name__ + signature)
        LIBRARY.impl(function.__name__, function, "CPU")
        OPS[function.__name__] = getattr(torch.ops.npu_stand_in, function.__name__)

    return define


def _rms(x, gamma, epsilon):
    limit(x.dtype in FLOATS and gamma.dtype == x.dtype, "gamma has the dtype of x, a float")
    limit(gamma.shape == x.shape[x.ndim - gamma.ndim :], "gamma has the last dimensions of x")
    rstd = (x.float().square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


@op("(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_rms_norm(x, gamma, epsilon=1e-6):
    limit(2 <= x.ndim <= 8, "2 to 8 dimensions")
    return _rms(x, gamma, epsilon)


@op("(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)")
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    limit(x1.numel() and (x1.shape, x1.dtype) == (x2.shape, x2.dtype), "x1 and x2 are alike and not empty")
    return *_rms(x1 + x2, gamma, epsilon), x1 + x2


@op("(Tensor self, int dim=-1) -> Tensor")
def npu_swiglu(x, dim=-1):
    limit(x.dtype in FLOATS and x.shape[dim] % 2 == 0, "floats that split in two")
    a, b = x.float().chunk(2, dim)
    return (a * a.sigmoid() * b).to(x.dtype)


@op("(Tensor self, Tensor r1, Tensor r2) -> Tensor")
def npu_rotary_mul(x, r1, r2):
    limit(x.ndim == 4 and x.dtype in FLOATS and r1.dtype == r2.dtype == x.dtype, "4 dimensions of one float")
    batch, tokens, heads, size = x.shape
    limit(r1.shape == r2.shape == (1, tokens, 1, size), "1S1D for BSND")
    limit(size < 896 and size % 2 == 0 and max(batch, heads) < 1000, "D is even and < 896; B, N < 1000")
    limit(max(r1.abs().max(), r2.abs().max()) <= 1, "r1 and r2 are within [-1, 1]")
    first, second = x.float().chunk(2, -1)
    return (r1 * x.float() + r2 * torch.cat([-second, first], -1)).to(x.dtype)


@op(
    "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, *, "
    "str? cache_mode='PA_NZ') -> ()"
)
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, *, cache_mode="PA_NZ"):
    tensors = (key, value, key_cache, value_cache)
    limit(cache_mode in (None, "Norm"), "the default mode is for the NZ layout")
    limit(all(x.is_contiguous() for x in (*tensors, slots)), "contiguous inputs")
    limit(len({x.dtype for x in tensors}) == 1, "one dtype")
    limit(slots.dtype in (torch.int32, torch.int64) and slots.shape == key.shape[:1], "a slot for each token")
    limit(len(slots.unique()) == len(slots), "no slot twice")
    for new, cache in ((key, key_cache), (value, value_cache)):
        limit(cache.ndim == 4 and new.shape[1:] == cache.shape[2:], "[blocks, block size, heads, size]")
        limit(0 <= slots.min() <= slots.max() < len(cache) * cache.shape[1], "slots inside the cache")
        cache.flatten(0, 1)[slots] = new


@op(
    "(Tensor query, Tensor key, Tensor value, *, Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, "
    "SymInt[]? actual_seq_lengths_kv=None, Tensor? block_table=None, int num_heads=1, float scale=1.0, "
    "int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout='BSH', "
    "int num_key_value_heads=0, int sparse_mode=0, int block_size=0) -> (Tensor, Tensor)"
)
def npu_fused_infer_attention_score(query, key, value, *, block_table, actual_seq_lengths_kv, **how):
    lengths, mask, mode = actual_seq_lengths_kv, how.get("atten_mask"), how.get("sparse_mode", 0)
    heads, size, block_size = how.get("num_heads", 1), query.shape[-1], how["block_size"]
    kv_heads, packed = how.get("num_key_value_heads") or heads, how["input_layout"] == "TND"
    limit(query.dtype in HALVES and key.dtype == value.dtype == query.dtype, "float16 or bfloat16")
    limit(all(x is None or x.is_contiguous() for x in (query, key, value, mask)), "contiguous inputs")
    limit(query.shape[-2] == heads <= 256, "N is num_heads, and at most 256")
    limit(heads % kv_heads == 0 and heads // kv_heads <= 64, "groups of up to 64 heads")
    limit(block_size in (128, 256, 384, 512), "blocks of 128 to 512, in steps of 128")
    limit(key.shape == value.shape == (len(key), block_size, kv_heads * size), "(blocknum, blocksize, H)")
    limit(key.numel() < 2**31 and key.shape[2] <= 65535 and max(lengths) <= 262144, "the cache's sizes")
    needed = [-(-length // block_size) for length in lengths]
    limit(block_table.dtype == torch.int32 and block_table.ndim == 2, "block_table is an int32 matrix")
    limit(len(block_table) == len(lengths) and block_table.shape[1] >= max(needed), "block_table's shape")
    limit(sum(needed) <= len(key), "blocknum is at least the sum of the sequences' blocks")
    if packed:
        ends = how["actual_seq_lengths"]
        limit(query.ndim == 3 and size in (128, 192), "TND takes heads of 128 or 192")
        limit(len(ends) == len(lengths) <= 4096 and ends == sorted(ends), "up to 4096 cumulative lengths")
        limit(ends[-1] == len(query) <= 65536, "T is the sum of the lengths, and at most 65536")
        queries = query.tensor_split(ends[:-1])
    else:
        limit(how["input_layout"] == "BSND" and query.ndim == 4 and len(query) == len(lengths), "BSND")
        limit(size % 16 == 0 and size <= 512 and heads * size < 65535, "D is a multiple of 16, up to 512")
        queries = query.unbind()
    if query.shape[-3] == 1:
        mode = 0 if not packed else mode  # With one query, sparse_mode has no effect.
    if mode:
        limit(mode in (3, 4), "the stand-in has sparse modes 0, 3 and 4")
        limit(mask is not None and mask.shape == (2048, 2048), "modes 3 and 4 need the 2048 by 2048 mask")
        limit(mask[:64, :64].equal(torch.ones(64, 64).triu(1).bool()), "true hides, above the diagonal")
    elif mask is not None:
        limit(not packed and mask.shape[:3] == (len(query), 1, query.shape[1]), "a mask of (B, 1, Q_S, KV_S)")
        limit(mask.shape[3] >= block_table.shape[1] * block_size, "the mask covers the whole block table")

    results = []
    for at, (q, length) in enumerate(zip(queries, lengths, strict=True)):
        limit(len(q) <= length, "no more queries than keys")
        k, v = (
            x[block_table[at, : needed[at]]]
            .view(-1, kv_heads, size)[:length]
            .repeat_interleave(heads // kv_heads, 1)
            for x in (key, value)
        )
        scores = torch.einsum("qnd,knd->nqk", q.float(), k.float()) * how.get("scale", 1)
        ahead = torch.arange(length) - torch.arange(length - len(q), length)[:, None]
        if mode == 3:
            scores.masked_fill_(ahead > 0, -torch.inf)
        elif mode == 4:
            far = 2**31 - 1
            hidden = (ahead > how.get("next_tokens", far)) | (-ahead > how.get("pre_tokens", far))
            scores.masked_fill_(hidden, -torch.inf)
        elif mask is not None:
            scores.masked_fill_(mask[at, ..., :length], -torch.inf)
        results.append(torch.einsum("nqk,knd->qnd", scores.softmax(-1), v.float()))
    return torch.cat(results).view(query.shape).to(query.dtype), torch.zeros(1)
