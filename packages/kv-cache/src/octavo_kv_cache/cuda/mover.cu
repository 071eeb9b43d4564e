// Moves whole blocks, of every layer, in one launch. Sizes and steps are in bytes.

struct Side {
    char* data;
    long long layer_step, block_step;
};

struct alignas(16) Wide {
    unsigned words[4];
};

// A thread owns the same bytes of every block, and takes the pairs in order. So a later pair may read
// what an earlier one wrote.
template <class Unit> __device__ void move_as(Side from, Side to, const int* pairs, long long count, long long size) {
    long long first = (blockIdx.x * (long long)blockDim.x + threadIdx.x) * sizeof(Unit);
    long long step = gridDim.x * (long long)blockDim.x * sizeof(Unit);
    for (long long offset = first; offset < size; offset += step) {
        const char* source = from.data + blockIdx.y * from.layer_step + offset;
        char* target = to.data + blockIdx.y * to.layer_step + offset;
        for (long long i = 0; i < count; i++)
            *(Unit*)(target + pairs[2 * i + 1] * to.block_step) =
                *(const Unit*)(source + pairs[2 * i] * from.block_step);
    }
}

extern "C" __global__ void move_blocks(Side from, Side to, const int* pairs, long long count, long long size) {
    long long bits = (long long)from.data | from.layer_step | from.block_step | size;
    bits |= (long long)to.data | to.layer_step | to.block_step;
    if (bits % sizeof(Wide) == 0) move_as<Wide>(from, to, pairs, count, size);
    else move_as<char>(from, to, pairs, count, size);
}
