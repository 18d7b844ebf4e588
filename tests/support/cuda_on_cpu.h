// Just enough CUDA for g++ to run a kernel's source: a block's threads are real threads.
#include <pthread.h>

#include <algorithm>
#include <thread>
#include <vector>

#define __global__
#define __launch_bounds__(n)
#define __shared__ static
#define alignas(n)
using std::max;
using std::min;

static thread_local struct { int x; } threadIdx, blockIdx;
static pthread_barrier_t barrier;

static void __syncthreads() { pthread_barrier_wait(&barrier); }

template <typename Kernel>
void launch(int blocks, int threads, Kernel kernel) {
  pthread_barrier_init(&barrier, nullptr, threads);
  std::vector<std::thread> running;
  for (int t = 0; t < threads; ++t)
    running.emplace_back([=] {
      threadIdx.x = t;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        kernel();
        __syncthreads();
      }
    });
  for (auto& thread : running) thread.join();
}
