// Stands in for the CUDA 13 runtime and driver, for a bundle's runner and for TVM.
// Kernels run on the CPU, from the library at STUB_KERNELS. Its clock is MADE UP, and it refuses
// what CUDA's headers forbid.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace {

constexpr int kL2 = 2 << 20, kCores = 132;
constexpr double kLaunch = 4e-5, kStart = 1e-5, kWarm = 4e10, kCold = 1e10;  // seconds; bytes a second

struct Work {
  std::string kernel;  // or "" for a copy
  void *to, *from;
  size_t size;  // blocks of a kernel, or bytes of a copy
  int threads;
  auto key() const { return std::tie(kernel, to, from, size); }
  bool operator<(const Work& other) const { return key() < other.key(); }
};
using Graph = std::vector<Work>;

double now, traffic;
std::map<void*, double> touched;  // the traffic up to a buffer's last use
std::map<char*, size_t> memory;
std::set<Work> done;  // running these again would change nothing
Graph* captured;
cudaStream_t capturing;
cudaError_t last, fault;
dim3 next_grid, next_block;
cudaStream_t next_stream;

auto& names() {  // kernels register before this library's globals are made
  static std::map<const void*, std::string> all;
  return all;
}

std::string setting(const char* name, const char* usual = "") {
  return getenv(name) ? getenv(name) : usual;
}

void require(bool holds, const char* rule) {
  if (!holds) fprintf(stderr, "Stub CUDA: %s\n", rule), _exit(99);
}

cudaError_t outside_capture() {
  static pid_t owner = getpid();
  require(owner == getpid(), "a context does not survive a fork");
  require(!captured, "this call is not allowed during a capture");
  return fault;
}

bool allocated(const void* start, size_t bytes) {
  auto above = memory.upper_bound((char*)start);
  return above-- != memory.begin() && (char*)start + bytes <= above->first + above->second;
}

// Runs it, and gives the made-up time that it takes on the GPU.
double perform(const Work& work) {
  size_t bytes = work.size;
  if (!work.kernel.empty()) {
    static void* library = dlopen(setting("STUB_KERNELS").c_str(), RTLD_NOW);
    require(library, "STUB_KERNELS does not load");
    auto run = (void (*)(int, int, void*, void*))dlsym(library, ("run_" + work.kernel).c_str());
    if (!run) return 0;
    if (work.kernel == setting("STUB_FAULT")) fault = cudaErrorIllegalAddress;
    bytes = *(size_t*)dlsym(library, ("bytes_" + work.kernel).c_str());
    require(allocated(work.to, bytes) && allocated(work.from, bytes), "a tensor is too short");
    if (done.insert(work).second) run(work.size, work.threads, work.to, work.from);
  } else {
    require(allocated(work.to, bytes) && allocated(work.from, bytes), "a copy is too long");
    if (done.insert(work).second) memcpy(work.to, work.from, bytes);
  }
  traffic += 2 * bytes;
  bool warm = touched.count(work.from) && traffic - touched[work.from] <= kL2;
  touched[work.from] = traffic;
  return kStart + 2 * bytes / (warm ? kWarm : kCold);
}

cudaError_t submit(const Work& work, cudaStream_t stream) {
  bool is_trial = work.kernel.empty() || work.kernel.find("_kernel") != std::string::npos;
  if (is_trial && setting("STUB_FAULT") == "all") fault = cudaErrorIllegalAddress;
  if (captured && stream == capturing) return captured->push_back(work), cudaSuccess;
  if (!(last = outside_capture())) now += std::max(kLaunch, perform(work));
  return last;
}

cudaError_t launch(const std::string& name, int blocks, int threads, void** args, cudaStream_t s) {
  require(blocks > 0 && threads > 0 && threads <= 1024, "the launch's shape is invalid");
  if (setting("STUB_ARCH", "90") != "90") return last = cudaErrorNoKernelImageForDevice;
  void* second = name.find("_kernel") == name.npos ? nullptr : *(void**)args[1];
  return submit({name, *(void**)args[0], second, size_t(blocks), threads}, s);
}

}  // namespace

extern "C" {

// What nvcc's generated code calls.
void** __cudaRegisterFatBinary(void*) { return new void*; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterFunction(void**, const char* host, char*, const char* name) { names()[host] = name; }
cudaError_t __cudaGetKernel(const void** kernel, const void* host) { return *kernel = host, cudaSuccess; }
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t, cudaStream_t stream) {
  return next_grid = grid, next_block = block, next_stream = stream, 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  return *grid = next_grid, *block = next_block, *shared = 0, *stream = next_stream, cudaSuccess;
}
cudaError_t __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** args, size_t, cudaStream_t s) {
  return launch(names().at(kernel), grid.x, block.x, args, s);
}

// The device.
cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int) {
  *gpu = {};
  int arch = stoi(setting("STUB_ARCH", "90"));
  strcpy(gpu->name, setting("STUB_NAME", "Emulator").c_str());
  gpu->major = arch / 10, gpu->minor = arch % 10;
  gpu->multiProcessorCount = kCores, gpu->l2CacheSize = kL2;
  return outside_capture();
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = std::map<int, int>{{cudaDevAttrComputeCapabilityMajor, 9},
                              {cudaDevAttrComputeCapabilityMinor, 0},
                              {cudaDevAttrMultiProcessorCount, kCores},
                              {cudaDevAttrL2CacheSize, kL2}}.at(attribute);
  return cudaSuccess;
}
CUresult cuDeviceGetName(char* name, int, CUdevice) { return strcpy(name, "Emulator"), CUDA_SUCCESS; }
cudaError_t cudaGetLastError() { return std::exchange(last, fault); }
cudaError_t cudaPeekAtLastError() { return last ? last : fault; }
const char* cudaGetErrorString(cudaError_t) { return "a stub's error"; }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorStub"; }
CUresult cuGetErrorName(CUresult, const char** text) { return *text = "CUDA_ERROR_STUB", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

// Memory.
cudaError_t cudaMalloc(void** start, size_t bytes) {
  memory[(char*)(*start = aligned_alloc(256, (bytes + 255) / 256 * 256))] = bytes;
  return outside_capture();
}
cudaError_t cudaMemGetInfo(size_t* left, size_t* all) { return *left = *all = 1l << 36, fault; }
cudaError_t cudaFree(void* start) {
  require(memory.erase((char*)start), "that was not allocated");
  return free(start), done.clear(), outside_capture();
}
cudaError_t cudaMemset(void* start, int value, size_t bytes) {
  require(allocated(start, bytes), "a fill is too long");
  return memset(start, value, bytes), outside_capture();
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  require(allocated(to, bytes) != allocated(from, bytes), "one side must be the device's");
  return memcpy(to, from, bytes), outside_capture();
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t s) {
  if (kind != cudaMemcpyDeviceToDevice) return cudaMemcpy(to, from, bytes, kind);
  return submit({"", to, (void*)from, bytes, 0}, s);
}

// Streams, events and graphs.
cudaError_t cudaStreamCreate(cudaStream_t* s) { return *s = (cudaStream_t) new char, outside_capture(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return outside_capture(); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = (cudaEvent_t) new double(-1), fault; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete (double*)event, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return *(double*)event = now, outside_capture(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return outside_capture(); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  require(*(double*)start >= 0 && *(double*)end >= 0, "an event was never recorded");
  return *ms = 1e3 * (*(double*)end - *(double*)start), outside_capture();
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  require(stream, "the default stream cannot be captured");
  cudaError_t status = outside_capture();
  return captured = new Graph, capturing = stream, status;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  require(captured && stream == capturing, "that stream is not being captured");
  return *graph = (cudaGraph_t)std::exchange(captured, nullptr), fault;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  return *ready = (cudaGraphExec_t) new Graph(*(Graph*)graph), outside_capture();
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t) {
  for (const Work& work : *(Graph*)ready) now += perform(work);
  return outside_capture();
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete (Graph*)graph, fault; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) { return delete (Graph*)ready, fault; }

// TVM's modules.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  require(*(const unsigned*)image == 0xBA55ED50, "the image is not nvcc's fat binary");
  return *module = (CUmodule)image, CUDA_SUCCESS;
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return *function = (CUfunction)strdup(name), CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** args, void**) {
  return CUresult(launch((char*)function, c->gridDimX, c->blockDimX, args, c->hStream));
}

void unused() { require(false, "the stub lacks a function that was called"); }
}
