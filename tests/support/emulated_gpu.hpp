// Enough of CUDA to run the kernels' own source on a CPU. The threads of a block are coroutines; each runs until it
// reaches a barrier or a warp operation.
#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <tuple>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static
#define __log2f log2f
#define __saturatef(value) fminf(fmaxf(value, 0), 1)
#define __powf powf
#define __float2uint_rn lrintf
using std::max;
using std::min;

struct uint4 {
    unsigned x, y, z, w;
};

struct Index {
    unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
constexpr int MAX_THREADS = 256, STACK_BYTES = 1 << 15;
static ucontext_t scheduler, threads[MAX_THREADS];
static char stacks[MAX_THREADS][STACK_BYTES];
static bool finished[MAX_THREADS];
static unsigned exchanged[MAX_THREADS];
static std::function<void()> body;

void yield() { swapcontext(&threads[threadIdx.x], &scheduler); }

void run_block() {
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
        getcontext(&threads[thread]);
        threads[thread].uc_stack = {stacks[thread], 0, STACK_BYTES};
        threads[thread].uc_link = &scheduler;
        finished[thread] = false;
        makecontext(&threads[thread], [] { body(), finished[threadIdx.x] = true; }, 0);
    }
    while (!std::all_of(finished, finished + blockDim.x, [](bool done) { return done; }))
        for (threadIdx.x = blockDim.x; threadIdx.x--;)
            if (!finished[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
}

template <class Combine>
unsigned reduce_warp(unsigned value, Combine combine) {
    exchanged[threadIdx.x] = value;
    yield();
    const unsigned result = combine(exchanged + threadIdx.x / 32 * 32);
    yield();
    return result;
}

template <class Value>
Value read_argument(const char* packed, size_t& offset) {
    Value value;
    offset = (offset + alignof(Value) - 1) / alignof(Value) * alignof(Value);
    memcpy(&value, packed + offset, sizeof value);
    offset += sizeof value;
    return value;
}

// Returns the size that the kernel's arguments should have had. Threads with no barrier need no separate stacks.
template <class... Arguments>
int launch(void (*kernel)(Arguments...), const char* packed, Index grid, unsigned block, bool cooperative) {
    size_t offset = 0;
    const std::tuple<Arguments...> arguments{read_argument<Arguments>(packed, offset)...};
    body = [&] { std::apply(kernel, arguments); };
    gridDim = grid, blockDim = {block, 1, 1};
    for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
                if (cooperative)
                    run_block();
                else
                    for (threadIdx.x = block; threadIdx.x--;) body();
    return offset;
}
}  // namespace emulator

void __syncthreads() { emulator::yield(); }

unsigned __shfl_sync(unsigned, unsigned value, int lane) {
    return emulator::reduce_warp(value, [&](unsigned* lanes) { return lanes[lane]; });
}

unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}
float __shfl_xor_sync(unsigned mask, float value, int distance) {
    return __builtin_bit_cast(float, __shfl_xor_sync(mask, __builtin_bit_cast(unsigned, value), distance));
}

bool __any_sync(unsigned, bool value) {
    return emulator::reduce_warp(value, [](unsigned* lanes) { return *std::max_element(lanes, lanes + 32); });
}

unsigned atomicAdd(unsigned* counter, unsigned step) { return (*counter += step) - step; }

#define EMULATE(kernel, cooperative)                                                                         \
    extern "C" int launch_##kernel(const char* packed, unsigned x, unsigned y, unsigned z, unsigned block) { \
        return emulator::launch(kernel, packed, {x, y, z}, block, cooperative);                              \
    }
