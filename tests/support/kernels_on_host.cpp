// The product's kernels, unchanged, compiled for the CPU. Threads are fibers that run in a shuffled order and switch at
// each barrier, so a missing barrier or a reliance on the order of atomics gives a wrong answer.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#define __global__
#define __device__ static
#define __shared__ static
#define __align__(bytes) alignas(bytes)

using std::max;
using std::min;

static struct { unsigned x; } threadIdx, blockIdx, blockDim;

static int atomicAdd(int* at, int value) { return std::exchange(*at, *at + value); }
static unsigned atomicOr(unsigned* at, unsigned value) { return std::exchange(*at, *at | value); }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static int __float2int_rn(float value) { return (int)nearbyintf(value); }
static unsigned __float_as_uint(float value) {
    unsigned bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float from_half(unsigned short bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                : ldexpf(fraction, -24);
    return bits >> 15 ? -size : size;
}

static unsigned short to_half(float value) {
    unsigned sign = std::signbit(value) << 15;
    float size = fabsf(value);
    if (std::isnan(size)) return 0x7fff;
    if (size >= 65520) return sign | 0x7c00;
    int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
    // A fraction that rounds up to 2048 carries into the exponent, as it should.
    return sign | (((exponent + 14) << 10) + (int)nearbyintf(ldexpf(size, 10 - exponent)));
}

struct Fiber {
    ucontext_t context;
    std::vector<char> stack = std::vector<char>(64 << 10);
    bool finished;
};

static ucontext_t scheduler;
static Fiber* running;
static bool diverged;  // some threads of a block reached a barrier and others did not
static std::function<void()> kernel_body;
static std::mt19937 shuffler(0);

static void __syncthreads() {
    if (running) swapcontext(&running->context, &scheduler);
    else diverged = true;
}

#include KERNEL_SOURCE

static void fiber_main() {
    kernel_body();
    running->finished = true;
    setcontext(&scheduler);
}

// Runs one thread up to its next barrier. True if it ended instead.
static bool advance(unsigned thread, bool start) {
    static std::vector<Fiber> fibers(1024);
    running = &fibers[threadIdx.x = thread];
    if (start) {
        getcontext(&running->context);
        running->context.uc_stack = {running->stack.data(), 0, running->stack.size()};
        running->finished = false;
        makecontext(&running->context, fiber_main, 0);
    }
    swapcontext(&scheduler, &running->context);
    return std::exchange(running, nullptr)->finished;
}

static void run_block(std::vector<unsigned>& threads) {
    std::shuffle(threads.begin(), threads.end(), shuffler);
    if (advance(threads[0], true)) {  // it met no barrier, so neither may the others: they need no fibers
        for (size_t i = 1; i < threads.size(); i++) threadIdx.x = threads[i], kernel_body();
        return;
    }
    size_t finished = 0;
    for (size_t i = 1; i < threads.size(); i++) finished += advance(threads[i], true);
    while (!finished) {
        std::shuffle(threads.begin(), threads.end(), shuffler);
        for (unsigned thread : threads) finished += advance(thread, false);
    }
    diverged |= finished != threads.size();
}

template <class... A, size_t... I>
static bool run_grid(void (*kernel)(A...), unsigned blocks, unsigned block, void** arguments, std::index_sequence<I...>) {
    kernel_body = [=] { kernel(*(A*)arguments[I]...); };
    std::vector<unsigned> grid(blocks), threads(blockDim.x = block);
    std::iota(grid.begin(), grid.end(), 0);
    std::iota(threads.begin(), threads.end(), 0);
    std::shuffle(grid.begin(), grid.end(), shuffler);
    diverged = false;
    for (unsigned index : grid) blockIdx.x = index, run_block(threads);
    return !diverged;
}

template <class... A>
static bool run_grid(void (*kernel)(A...), unsigned blocks, unsigned block, void** arguments) {
    return run_grid(kernel, blocks, block, arguments, std::index_sequence_for<A...>{});
}

// A byte for each parameter: its size, which is 8 for pointers alone.
template <class... A>
static const char* parameter_sizes(void (*)(A...)) {
    static const char sizes[] = {sizeof(A)..., 0};
    return sizes;
}

#define EXPORT(kernel)                                                                 \
    extern "C" const char* sizes_##kernel() { return parameter_sizes(kernel); }        \
    extern "C" int run_##kernel(unsigned blocks, unsigned block, void** arguments) {   \
        return run_grid(kernel, blocks, block, arguments);                             \
    }

KERNEL_EXPORTS

extern "C" int job_bytes() { return sizeof(Job); }
