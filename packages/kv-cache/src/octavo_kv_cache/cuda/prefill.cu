// The long items of plain causal attention on Hopper, with the bits of kernels/attention.py. It follows hopper.cuh.
//
// One group of four warps fetches keys and values. Two more have 64 rows each and never wait for each other, so
// that one's softmax runs beside the other's products. prefill.py defines the names in capitals that are not here.

using Half = unsigned short;

constexpr int THREADS = 128, KEYS = 64, TILE = KEYS * SIZE * 2, SUMS = SIZE / 2;

// A tile lies in slabs of 64 rows by 128 bytes. The ith 16 bytes of row r are at place i ^ r % 8.
constexpr int SLAB = 64 * 128;
// What the tensor cores are told of it: that swizzle, and the steps from 8 rows to the next and from slab to slab.
INLINE u64 describe(u32 start) { return 1ull << 62 | 64ull << 32 | SLAB / 16 << 16 | start / 16; }

struct Item {
    int table, token, start, first, end, low, high, slot;
};

struct Shared {
    char tiles[STAGES][2][TILE];
    float4 joined[SUMS / 4][2 * THREADS];  // The segments so far. Registers have no room for them.
    Barrier full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Ring {
    int stage = 0, parity = 0;

    INLINE int advance() {
        int left = stage;
        if (++stage == STAGES) stage = 0, parity ^= 1;
        return left;
    }
};

// A job is an item for one KV head. The longest come first, so blocks take them back and forth.
INLINE int job_of(int turn) { return turn * gridDim.x + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

INLINE void fetch(Shared& shared, const Item* items, int jobs, const Half* blocks, const int* tables, int table_step) {
    constexpr int PIECES = SIZE / 8, AT_ONCE = THREADS / PIECES, STEP = KV_HEADS * SIZE;
    int piece = threadIdx.x % PIECES, row = threadIdx.x % THREADS / PIECES;
    u32 own = address(shared.tiles) + piece / 8 * SLAB + row * 128 + (piece % 8 ^ row % 8) * 16;
    Ring ring;
    for (int turn = 0, job; (job = job_of(turn)) < jobs; turn++) {
        const int* table = tables + (long long)items[job / KV_HEADS].table * table_step;
        for (int base = 0, high = items[job / KV_HEADS].high; base < high; base += KEYS) {
            long long place = table[base / BLOCK] * 2ll * BLOCK + base % BLOCK + row;
            const Half* source = blocks + place * STEP + job % KV_HEADS * SIZE + piece * 8;
            shared.empty[ring.stage].wait(ring.parity ^ 1);
            EACH(side, 2)
                EACH(i, KEYS / AT_ONCE) {
                    start_copy(own + (2 * ring.stage + side) * TILE + i * AT_ONCE * 128,
                               source + (side * BLOCK + i * AT_ONCE) * STEP, base + row + i * AT_ONCE < high);
                }
            shared.full[ring.advance()].arrive_after_copies();
        }
    }
    finish_copies();
}

// Of a thread's two rows.
struct Softmax {
    float top[2] = {-1e30f, -1e30f}, mass[2] = {0, 0};

    // Turns a tile's scores into weights. What came before must then be multiplied by `decay`.
    INLINE void weigh(float (&scores)[32], float factor, float (&decay)[2]) {
        EACH(r, 2) {
            float x[8];
            EACH(j, 8) x[j] = fmaxf(scores[4 * j + 2 * r], scores[4 * j + 2 * r + 1]);
            EACH(level, 3)
                EACH(j, 4 >> level) x[j] = fmaxf(x[j], x[j + (4 >> level)]);
            EACH(level, 2) x[0] = fmaxf(x[0], __shfl_xor_sync(~0u, x[0], 2 >> level));
            float highest = fmaxf(top[r], x[0] * factor);
            decay[r] = power_of_2(top[r] - highest), top[r] = highest;
            EACH(j, 8) {
                float* pair = scores + 4 * j + 2 * r;
                EACH(i, 2) pair[i] = power_of_2(fmaf(pair[i], factor, -highest));
                x[j] = pair[0] + pair[1];
            }
            EACH(level, 3)
                EACH(j, 4 >> level) x[j] += x[j + (4 >> level)];
            EACH(level, 2) x[0] += __shfl_xor_sync(~0u, x[0], 2 >> level);
            mass[r] = fmaf(mass[r], decay[r], x[0]);
        }
    }

    INLINE void join(const Softmax& later, float (&early)[2], float (&late)[2]) {
        EACH(r, 2) {
            float highest = fmaxf(top[r], later.top[r]);
            early[r] = power_of_2(top[r] - highest), late[r] = power_of_2(later.top[r] - highest);
            top[r] = highest, mass[r] = fmaf(later.mass[r], late[r], mass[r] * early[r]);
        }
    }
};

struct Rows {
    u32 queries[SIZE / 4];
    int reach[2];  // The last key that each sees, less the thread's first column.
    int earliest;  // The position of the item's first row.
    float factor, total[SUMS];

    // A tile's scores are made while the one before meets its values.
    INLINE Softmax segment(Shared& shared, Ring& ring, int begun, int end) {
        Softmax softmax;
        float scores[32] = {}, decay[2];
        u32 weights[16];
        auto await_tile = [&] { shared.full[ring.stage].wait(ring.parity), show_copies_to_tensor_cores(); };
        auto score = [&] {
            u64 keys = describe(address(shared.tiles[ring.stage][0]));
            begin_product();
            EACH(i, SIZE / 16) multiply<false>(scores, queries + 4 * i, keys + i / 4 * SLAB / 16 + i % 4 * 2, i > 0);
            end_product();
        };
        auto narrow = [&] {
            EACH(i, 16) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
            pin(total), pin(weights);
        };
        auto add_values = [&](int stage) {
            u64 values = describe(address(shared.tiles[stage][1]));
            begin_product();
            EACH(i, 4) multiply<true>(total, weights + 4 * i, values + i * 128, true);
            end_product();
        };
        auto weigh = [&](int base) {
            pin(scores);
            if (base + KEYS > earliest + 1) {
                EACH(i, 32)
                    if (base + i / 4 * 8 + i % 2 > reach[i / 2 % 2]) scores[i] = __int_as_float(0xff800000);
            }
            softmax.weigh(scores, factor, decay);
            pin(scores);
            int stage = ring.advance();
            // Here, so that ptxas cannot move the wait for the values' product ahead of the softmax.
            if (base + KEYS < end) await_tile();
            return stage;
        };
        auto release = [&](int stage) {
            finish_products<0>();
            pin(total), pin(weights);
            if (threadIdx.x % 32 == 0) shared.empty[stage].arrive();
        };

        EACH(i, SUMS) total[i] = 0;
        await_tile(), score(), finish_products<0>();
        int last = weigh(begun);
        for (int base = begun + KEYS; base < end; base += KEYS) {
            narrow(), score(), add_values(last), finish_products<1>();
            int next = weigh(base);
            release(last);
            EACH(i, SUMS) total[i] *= decay[i / 2 % 2];
            last = next;
        }
        narrow(), add_values(last), release(last);
        return softmax;
    }

    // Leaves the weighted sum of all segments in `total`.
    INLINE Softmax attend(Shared& shared, Ring& ring, int high) {
        Softmax all;
        for (int begun = 0; begun < high; begun += SEGMENT) {
            float early[2], late[2];
            all.join(segment(shared, ring, begun, min(high, begun + SEGMENT)), early, late);
            EACH(j, SUMS / 4) {
                float4 &kept = shared.joined[j][threadIdx.x], old = begun ? kept : float4{};
                float before[] = {old.x, old.y, old.z, old.w}, *own = total + 4 * j;
                EACH(i, 4) own[i] = fmaf(own[i], late[i / 2], before[i] * early[i / 2]);
                if (begun + SEGMENT < high) kept = {own[0], own[1], own[2], own[3]};
            }
        }
        return all;
    }
};

extern "C" __global__ __launch_bounds__(3 * THREADS, 1) void prefill(const Half* queries, const Half* blocks, Half* out,
                                                                     const int* tables, const int* plan, int query_step,
                                                                     int head_step, int table_step, float scale) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *(Shared*)memory;
    if (threadIdx.x < STAGES) shared.full[threadIdx.x].expect(THREADS), shared.empty[threadIdx.x].expect(8);
    __syncthreads();
    const Item* items = (const Item*)(plan + plan[4]);
    int jobs = plan[1] * KV_HEADS;
    if (__shfl_sync(~0u, threadIdx.x / THREADS, 0) == 2) {
        give_up_registers<56>();
        return fetch(shared, items, jobs, blocks, tables, table_step);
    }
    take_registers<224>();
    Ring ring;
    for (int turn = 0, job; (job = job_of(turn)) < jobs; turn++) {
        Item item = items[job / KV_HEADS];
        int first = item.first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
        auto token = [&](int r) { return (long long)item.token + (first + 8 * r) / GROUP; };
        auto head = [&](int r) { return job % KV_HEADS * GROUP + (first + 8 * r) % GROUP; };
        Rows rows;
        rows.earliest = item.start + item.first / GROUP, rows.factor = scale * 1.4426950408889634f;
        EACH(r, 2) {
            const u32* query = (const u32*)(queries + token(r) * query_step + head(r) * head_step + column);
            EACH(j, SIZE / 8) rows.queries[2 * j + r] = first + 8 * r < item.end ? query[4 * j] : 0;
            rows.reach[r] = item.start + (first + 8 * r) / GROUP - column;
        }
        Softmax all = rows.attend(shared, ring, item.high);
        EACH(r, 2)
            if (first + 8 * r < item.end) {
                u32* target = (u32*)(out + (token(r) * KV_HEADS * GROUP + head(r)) * SIZE + column);
                float share = 1 / all.mass[r], *own = rows.total + 2 * r;
                EACH(j, SIZE / 8) target[4 * j] = pack(own[4 * j] * share, own[4 * j + 1] * share);
            }
    }
}
