// The instructions of sm_90a that prefill.cu needs. TYPE is PTX's name of the 16-bit float.

using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

INLINE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

INLINE float power_of_2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE u32 pack(float low, float high) {
    u32 both;
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

struct Barrier {
    u64 state;

    INLINE void expect(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(this)), "r"(arrivals) : "memory");
    }
    INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address(this)) : "memory"); }
    INLINE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address(this)) : "memory");
    }
    INLINE void wait(int parity) {
        asm volatile(
            "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(
                address(this)),
            "r"(parity)
            : "memory");
    }
};

// 16 bytes, or as many zeros.
INLINE void start_copy(u32 target, const void* source, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(present ? 16 : 0)
                 : "memory");
}

INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
INLINE void show_copies_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int LEFT> INLINE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LEFT)); }
template <int MOST> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MOST)); }

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)), "n"(int(BY_ROWS))
#define FIRST_32                                                 \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16," \
    "%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SECOND_32                                                      \
    "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
    "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// Starts 64 rows of `a` times 16 columns of `b`, or BY_ROWS 16 of its rows. Lane n of a warp has rows n / 4 and
// n / 4 + 8 of the warp's 16. Of each eight columns it has 2 * (n % 4) and the next: first in one row, then the other.
template <bool BY_ROWS> INLINE void multiply(float (&sums)[32], const u32* a, u64 b, bool adds) {
    asm volatile(
        "{ .reg .pred adds; setp.ne.b32 adds, %37, 0;"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE " {" FIRST_32
        "},"
        "{%32,%33,%34,%35}, %36, adds, 1, 1, %38; }"
        : SUMS_16(0), SUMS_16(16)
        : FACTORS);
}

template <bool BY_ROWS> INLINE void multiply(float (&sums)[64], const u32* a, u64 b, bool adds) {
    asm volatile(
        "{ .reg .pred adds; setp.ne.b32 adds, %69, 0;"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPE "." TYPE " {" FIRST_32 "," SECOND_32
        "},"
        "{%64,%65,%66,%67}, %68, adds, 1, 1, %70; }"
        : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)
        : FACTORS);
}

INLINE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LEFT> INLINE void finish_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

// The compiler does not know that a product goes on using its registers, so no use of them may cross this.
template <int N> INLINE void pin(float (&x)[N]) {
    EACH(i, N) asm volatile("" : "+f"(x[i])::"memory");
}
template <int N> INLINE void pin(u32 (&x)[N]) {
    EACH(i, N) asm volatile("" : "+r"(x[i])::"memory");
}
