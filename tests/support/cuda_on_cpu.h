// Just enough CUDA for g++ to run a kernel's source, one thread after another.
#define __global__
#define __launch_bounds__(n)
#define __shared__ static
#undef alignas
#define alignas(n)

#include <cstdint>
typedef uint32_t uint;
struct __attribute__((aligned(8), may_alias)) uint2 { uint x, y; };
struct __attribute__((aligned(16), may_alias)) uint4 { uint x, y, z, w; };
static uint2 make_uint2(uint x, uint y) { return {x, y}; }
static uint4 make_uint4(uint x, uint y, uint z, uint w) { return {x, y, z, w}; }

// Threads first run up to the one barrier. Then each runs again from the start, and passes it.
#define __syncthreads() \
  if (!passing) { waiting = true; return; }

static bool waiting, passing;
static struct { int x; } threadIdx, blockIdx;

template <typename A, typename B>
static void launch(void (*kernel)(A*, B*), int blocks, int threads, void* first, void* second) {
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    waiting = passing = false;
    do {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel((A*)first, (B*)second);
    } while (waiting && (passing = !passing));
  }
}
