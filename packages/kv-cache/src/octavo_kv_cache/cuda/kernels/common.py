"""What several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def begin(OVERLAP: tl.constexpr):
    """Until this, earlier kernels may still be running. The next may start now, and waits in its turn."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def tanh(x):
    return 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """Rounds to nearest even. fp8 has no infinity, so it saturates."""
    if DTYPE.is_fp8():
        x = tl.clamp(x.to(tl.float32), -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    return x.to(DTYPE)
