// The first CUDA device, timed by its own events. A kernel's function launches it once.
#include <cuda_runtime.h>

#include <vector>

#include "bundle.h"

namespace {

cudaStream_t stream;  // the default one cannot be captured
cudaEvent_t started, stopped;
bool measuring;  // before that, no kernel is to blame for an error
size_t spare_bytes;  // several times L2
char *spare_sources, *spare_results;

// A kernel's error spoils the CUDA context, so the process ends and the runner starts another.
void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion)
    fail("this GPU cannot run the bundle's code; export with its -arch in --target");
  if (!measuring || status == cudaErrorMemoryAllocation)
    fail(std::string("no usable GPU (") + cudaGetErrorString(status) + "); check nvidia-smi");
  fail_kernel(std::string("CUDA: ") + cudaGetErrorString(status));
}

__global__ void sign(int* mark) { *mark = 1; }

// A stand-in for the driver does not, whatever GPU it claims to be.
bool runs_device_code() {
  int *mark = static_cast<int*>(device::allocate(sizeof(int))), seen = 0;
  sign<<<1, 1, 0, stream>>>(mark);
  check(cudaGetLastError());
  device::copy(&seen, mark, sizeof seen);
  device::release(mark);
  return seen;
}

void make_spares(size_t l2_bytes) {
  spare_bytes = 4 * l2_bytes;
  std::vector<uint32_t> noise(spare_bytes / 4);  // zeros can move faster than real data
  for (size_t i = 0; i < noise.size(); ++i) noise[i] = i * 2654435761u;
  spare_sources = static_cast<char*>(device::allocate(spare_bytes));
  spare_results = static_cast<char*>(device::allocate(spare_bytes));
  device::copy(spare_sources, noise.data(), spare_bytes);
}

void copy_on_stream(void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
}

bool is_cold(const Kernel& kernel) { return kernel.way == kCold || kernel.way == kMemcpy; }

// Cold runs take turns among the given tensors and as many more as fit the spares.
void enqueue(const Kernel& kernel, void* source, void* result, long count) {
  auto launch = reinterpret_cast<void (*)(void*, void*, cudaStream_t)>(kernel.function);
  size_t stride = (kernel.bytes() + 511) / 512 * 512;
  size_t pairs = is_cold(kernel) ? 1 + spare_bytes / stride : 1;
  for (long i = 0; i < count; ++i) {
    size_t pair = i % pairs;
    void* from = pair ? spare_sources + (pair - 1) * stride : source;
    void* to = pair ? spare_results + (pair - 1) * stride : result;
    kernel.way == kMemcpy ? copy_on_stream(to, from, kernel.bytes()) : launch(from, to, stream);
  }
  check(cudaGetLastError());
}

// The same as a graph, which the GPU runs without waiting for the host. The last one is kept.
void replay(const Kernel& kernel, void* source, void* result, long count) {
  static cudaGraphExec_t ready;
  static const Kernel* ready_kernel;
  static long ready_count;
  if (ready_kernel != &kernel) enqueue(kernel, source, result, 1);  // loads its code, uncaptured
  if (ready_kernel != &kernel || ready_count != count) {
    if (ready) check(cudaGraphExecDestroy(ready));
    cudaGraph_t graph;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    enqueue(kernel, source, result, count);
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiateWithFlags(&ready, graph, 0));
    check(cudaGraphDestroy(graph));
    ready_kernel = &kernel, ready_count = count;
  }
  check(cudaGraphLaunch(ready, stream));
}

}  // namespace

std::string device::start() {
  cudaDeviceProp gpu;
  check(cudaGetDeviceProperties(&gpu, 0));
  check(cudaStreamCreate(&stream));
  check(cudaEventCreate(&started));
  check(cudaEventCreate(&stopped));
  make_spares(gpu.l2CacheSize);
  std::string name = runs_device_code() ? gpu.name : "Emulator";
  measuring = true;
  return "\"name\": " + quoted(name) + ", \"arch\": \"sm_" +
         std::to_string(10 * gpu.major + gpu.minor) +
         "\", \"cores\": " + std::to_string(gpu.multiProcessorCount) + ", \"caches\": [" +
         std::to_string(gpu.l2CacheSize) + "], \"threads\": 1";
}

// These three use the default stream, which waits for ours, as ours does for it.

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
  auto submit = kernel.way == kWarm || kernel.way == kCold ? replay : enqueue;
  submit(kernel, source, result, count);  // warms up, and keeps the GPU busy while the rest is sent
  if (is_cold(kernel)) copy_on_stream(spare_results, spare_sources, spare_bytes);  // empties L2
  check(cudaEventRecord(started, stream));
  submit(kernel, source, result, count);
  check(cudaEventRecord(stopped, stream));
  check(cudaEventSynchronize(stopped));
  float milliseconds;
  check(cudaEventElapsedTime(&milliseconds, started, stopped));
  return milliseconds * 1e-3;
}
