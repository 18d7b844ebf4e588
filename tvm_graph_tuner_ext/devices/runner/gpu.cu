// The first CUDA device, timed by its own events. A kernel's function launches it once.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

#include "bundle.h"

namespace {

cudaEvent_t started, stopped;

// An error spoils the CUDA context, so the process ends and the runner starts another.
void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion)
    fail("this GPU cannot run the bundle's code; export with its -arch in --target");
  fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
  abort();
}

}  // namespace

std::string device::start() {
  cudaDeviceProp gpu;
  cudaError_t status = cudaGetDeviceProperties(&gpu, 0);
  if (status != cudaSuccess)
    fail(std::string("no usable GPU (") + cudaGetErrorString(status) + "); check nvidia-smi");
  check(cudaEventCreate(&started));
  check(cudaEventCreate(&stopped));
  return "\"name\": " + quoted(gpu.name) + ", \"arch\": \"sm_" +
         std::to_string(10 * gpu.major + gpu.minor) +
         "\", \"cores\": " + std::to_string(gpu.multiProcessorCount) + ", \"caches\": [" +
         std::to_string(gpu.l2CacheSize) + "], \"threads\": 1";
}

void* device::allocate(size_t bytes) {
  void* memory;
  check(cudaMalloc(&memory, bytes));
  check(cudaMemset(memory, 0, bytes));
  return memory;
}

void device::release(void* memory) { check(cudaFree(memory)); }

void device::copy(void* to, const void* from, size_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

double device::run(const Kernel& kernel, void* source, void* result, long count) {
  auto launch = reinterpret_cast<void (*)(void*, void*)>(kernel.function);
  check(cudaEventRecord(started));
  for (long i = 0; i < count; ++i) launch(source, result);
  check(cudaGetLastError());
  check(cudaEventRecord(stopped));
  check(cudaEventSynchronize(stopped));
  float milliseconds;
  check(cudaEventElapsedTime(&milliseconds, started, stopped));
  return milliseconds * 1e-3;
}
