// Stands in for hopper.cuh, so that prefill.cu runs on the host. Each thread of a block is a coroutine.
//
// A product reads its operands only when it is awaited, and a copy spoils its target until its barrier is reached.
// So a tile or a register that is used too early, or given up too early, changes the result.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <vector>

using u32 = unsigned;
using u64 = unsigned long long;
using std::min;

#define INLINE inline
#define EACH(i, count) for (int i = 0; i < (count); i++)
#define __global__
#define __shared__
#define __launch_bounds__(...)
#define __align__(...)

struct float4 {
    float x, y, z, w;
};
struct {
    unsigned x;
} threadIdx, blockIdx, gridDim;
char memory[SHARED_BYTES];

struct Product {
    float* sums;
    const u32* a;
    u64 b;
    int columns;
    bool by_rows, adds;
};
struct Copy {
    u32 target;
    const void* source;
};
struct Thread {
    ucontext_t context;
    std::vector<char> stack = std::vector<char>(1 << 16);
    std::deque<std::vector<Product>> products{1};
    std::vector<Copy> copies;
    float offered;
    int meetings[2] = {};
    bool done = false;
};
std::vector<Thread> threads;
ucontext_t scheduler;
bool progressed;

Thread& self() { return threads[threadIdx.x]; }
Thread& lane(int index) { return threads[threadIdx.x / 32 * 32 + index]; }

template <class Condition> void wait_until(Condition holds) {
    while (!holds()) swapcontext(&self().context, &scheduler);
    progressed = true;
}

void meet(int kind, Thread* first, int count) {
    int due = ++self().meetings[kind];
    progressed = true;
    wait_until([&] { return std::all_of(first, first + count, [&](Thread& t) { return t.meetings[kind] >= due; }); });
}
void __syncthreads() { meet(0, threads.data(), threads.size()); }
void sync_warp() { meet(1, &lane(0), 32); }

float __shfl_sync(u32, float value, int from) {
    self().offered = value;
    sync_warp();
    value = lane(from).offered;
    sync_warp();
    return value;
}
float __shfl_xor_sync(u32 all, float value, int bits) { return __shfl_sync(all, value, threadIdx.x % 32 ^ bits); }

float __int_as_float(u32 bits) {
    float x;
    std::memcpy(&x, &bits, 4);
    return x;
}
float power_of_2(float x) { return std::exp2((double)x); }

const bool IS_BFLOAT = TYPE[0] == 'b';

float widened(u32 bits) {
    if (IS_BFLOAT) return __int_as_float(bits << 16);
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? NAN : std::ldexp(fraction + 1024.f * (exponent > 0), std::max(exponent, 1) - 25);
    return bits & 0x8000 ? -size : size;
}

u32 narrowed(float x) {
    if (std::isnan(x)) return 0x7fff;
    int digits = IS_BFLOAT ? 7 : 10, least = IS_BFLOAT ? -126 : -14, exponent = std::max(std::ilogb(x), least);
    int steps = std::nearbyint(std::ldexp(std::abs(x), digits - exponent));
    return std::signbit(x) << 15 | (((exponent - least) << digits) + steps);
}
u32 pack(float low, float high) { return narrowed(high) << 16 | narrowed(low); }

u32 address(const void* shared) { return (const char*)shared - memory; }
void start_copy(u32 target, const void* source, bool present) {
    std::memset(memory + target, 0xff, 16);
    self().copies.push_back({target, present ? source : nullptr});
}
void finish_copies() {
    for (auto [target, source] : self().copies)
        source ? std::memcpy(memory + target, source, 16) : std::memset(memory + target, 0, 16);
    self().copies.clear();
}

struct Barrier {
    short arrivals, missing;
    int phase;

    void expect(int count) { arrivals = missing = count, phase = 0; }
    void arrive() {
        if (!--missing) missing = arrivals, phase ^= 1;
    }
    void arrive_after_copies() { finish_copies(), arrive(); }
    void wait(int parity) {
        wait_until([&] { return phase != parity; });
    }
};

// By the PTX manual's "matrix descriptor", for its swizzle of 128 bytes.
float operand(const Product& product, int k, int n) {
    u32 start = product.b & 0x3fff, leading = product.b >> 16 & 0x3fff, stride = product.b >> 32 & 0x3fff;
    int row = product.by_rows ? k : n, column = product.by_rows ? n : k;
    u32 at = 16 * (start + row / 8 * stride + column / 64 * leading) + row % 8 * 128 + column % 64 * 2;
    unsigned short bits = 0xffff;
    if (product.b >> 62 == 1) std::memcpy(&bits, memory + (at ^ (at >> 7 & 7) << 4), 2);
    return widened(bits);
}

template <bool BY_ROWS, int SUMS> void multiply(float (&sums)[SUMS], const u32* a, u64 b, bool adds) {
    self().products.back().push_back({sums, a, b, 2 * SUMS, BY_ROWS, adds});
}
void end_product() { self().products.emplace_back(); }

void carry_out(int index) {
    const Product& product = self().products[0][index];
    int own = threadIdx.x % 32;
    double rows[2][16];
    EACH(r, 2)
        EACH(k, 16) {
            const u32* a = lane(own / 4 * 4 + k % 8 / 2).products[0][index].a;
            rows[r][k] = widened(a[k / 8 * 2 + r] >> k % 2 * 16 & 0xffff);
        }
    EACH(i, product.columns / 2) {
        double sum = 0;
        EACH(k, 16) sum += rows[i / 2 % 2][k] * operand(product, k, i / 4 * 8 + own % 4 * 2 + i % 2);
        product.sums[i] = (product.adds ? product.sums[i] : 0) + sum;
    }
}

template <int LEFT> void finish_products() {
    while (self().products.size() > LEFT + 1) {
        sync_warp();
        EACH(index, (int)self().products[0].size()) carry_out(index);
        sync_warp();
        self().products.pop_front();
    }
}

void begin_product() {}
void show_copies_to_tensor_cores() {}
template <int> void give_up_registers() {}
template <int> void take_registers() {}
template <class Registers> void pin(Registers&) {}

// Returns whether the block ended. Earlier threads, or else later ones, get as far as they can before others run.
template <class Kernel> bool run_block(int count, bool backwards, Kernel kernel) {
    static Kernel* running;
    running = &kernel, threads = std::vector<Thread>(count);
    std::memset(memory, 0xff, sizeof memory);
    for (Thread& thread : threads) {
        getcontext(&thread.context);
        thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
        thread.context.uc_link = &scheduler;
        makecontext(&thread.context, [] { (*running)(), self().done = progressed = true; }, 0);
    }
    for (int turn = 0; turn < count / 32;) {
        progressed = false;
        EACH(index, 32) {
            threadIdx.x = 32 * (backwards ? count / 32 - 1 - turn : turn) + index;
            if (!self().done) swapcontext(&scheduler, &self().context);
        }
        turn = progressed ? 0 : turn + 1;
    }
    return std::all_of(threads.begin(), threads.end(), [](Thread& thread) { return thread.done; });
}
