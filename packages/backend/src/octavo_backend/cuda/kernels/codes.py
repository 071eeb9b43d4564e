"""Widens the codes of a grouped weight inside the matmul, in as few instructions as can be."""

import triton
import triton.language as tl


@triton.jit
def as_float(unsigned, ZERO: tl.constexpr):
    """Less ZERO. Setting the low bits of 2**23 is several times quicker than a conversion."""
    return (unsigned | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)


@triton.constexpr_function
def _shift_mask_and_set(shift, bits):
    """PTX for two words in one register. Triton's own shift would take them apart."""
    return f"shr.b32 $0, $1, {shift}; lop3.b32 $0, $0, 0x000F000F, {bits * 0x10001:#x}, 0xEA;"


@triton.jit
def nibbles(words, PLACE: tl.constexpr, DTYPE: tl.constexpr):
    """One code of each word. In 16 bits, 128 or 1024 does what 2**23 does for `as_float`."""
    if DTYPE.is_fp32():
        codes = as_float((words.to(tl.int32) >> 4 * PLACE) & 15, 8)
    else:
        BASE: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400
        CODE: tl.constexpr = _shift_mask_and_set(4 * PLACE, BASE)
        raised = tl.inline_asm_elementwise(CODE, "=r,r", [words], tl.int16, is_pure=True, pack=2)
        zero = tl.full([1, 1], (128 if DTYPE.is_bf16() else 1024) + 8, tl.float32).to(DTYPE)
        codes = raised.to(DTYPE, bitcast=True) - zero
    return codes


@triton.jit
def by_column(values, step, FIRST: tl.constexpr, GROUP: tl.constexpr):
    """The scales or offsets of 32 among a step's 128 columns. `values` points to each output's."""
    spread = _of_column(values, step, FIRST, GROUP)
    for later in tl.static_range(GROUP, 32, GROUP):
        own = _of_column(values, step, FIRST + later, GROUP)
        spread = tl.where(tl.arange(0, 32)[None, :] >= later, own, spread)
    return spread


@triton.jit
def _of_column(values, step, COLUMN: tl.constexpr, GROUP: tl.constexpr):
    """Narrow values are read in pairs: the compiler prefetches nothing smaller than four bytes."""
    KIND: tl.constexpr = values.dtype.element_ty
    EACH: tl.constexpr = 32 // KIND.primitive_bitwidth
    if GROUP <= 64:  # Put so that the compiler sees which columns share a load.
        word, place = step * (128 // GROUP // EACH) + COLUMN // GROUP // EACH, COLUMN // GROUP % EACH
    else:
        index = (step * 128 + (COLUMN // 64 * 64 if GROUP % 128 else 0)) // GROUP
        word, place = index // EACH, index % EACH
    bits = tl.load(values.to(tl.pointer_type(tl.int32)) + word)[:, None]
    if EACH == 2:
        bits = (bits >> 16 * place).to(tl.int16)
    return bits.to(KIND, bitcast=True)
