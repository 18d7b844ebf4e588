// A CPU, with the little of TVM's runtime that a transform calls: errors and a thread pool.
#include <sched.h>
#include <sys/utsname.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <thread>
#include <vector>

#include "bundle.h"

namespace {

struct Tensor {  // DLPack's DLTensor
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Group {
  void* barrier;
  int32_t tasks;
};
using Task = int (*)(int, Group*, void*);

// As in TVM's pool, each thread keeps to one core, takes one share, and spins between launches.
int threads = 1;
Task task;
void* closure;
alignas(64) std::atomic<long> launches{0};
alignas(64) std::atomic<int> running{0};

void run_share(int index) {
  Group group{nullptr, threads};
  if (task(index, &group, closure)) abort();
}

int launch(Task new_task, void* new_closure, int) {
  task = new_task, closure = new_closure;
  running.store(threads - 1, std::memory_order_relaxed);
  launches.fetch_add(1, std::memory_order_release);
  run_share(0);
  while (running.load(std::memory_order_acquire)) std::this_thread::yield();
  return 0;
}

void keep_to(const std::vector<int>& cores) {
  cpu_set_t mask{};
  for (int core : cores) CPU_SET(core, &mask);
  sched_setaffinity(0, sizeof mask, &mask);
}

void serve(int index, int core) {
  keep_to({core});
  for (long done = 0;; ++done) {
    while (launches.load(std::memory_order_acquire) == done) std::this_thread::yield();
    run_share(index);
    running.fetch_sub(1, std::memory_order_release);
  }
}

std::vector<int> usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) fail("cannot tell this machine's cores");
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core)
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  return cores;
}

// The lines of /proc/cpuinfo that name each core.
std::map<int, std::string> identities() {
  std::ifstream file("/proc/cpuinfo");
  std::map<int, std::string> texts;
  int core = 0;
  for (std::string line; std::getline(file, line);) {
    sscanf(line.c_str(), "processor : %d", &core);
    for (const char* start : {"model", "cpu family", "CPU implementer", "CPU part"})
      if (line.rfind(start, 0) == 0) texts[core] += line + '\n';
  }
  return texts;
}

std::string folder_of(int core) { return "/sys/devices/system/cpu/cpu" + std::to_string(core); }

// As in core/hardware.py: all but the slowest design, and the slowest of those first.
std::vector<int> big_cores(std::vector<int> cores, std::map<int, std::string>& design) {
  std::map<std::string, long> speed;
  for (int core : cores) {
    long frequency = 0;
    std::ifstream(folder_of(core) + "/cpufreq/cpuinfo_max_freq") >> frequency;
    speed[design[core]] = std::max(speed[design[core]], frequency);
  }
  auto slower = [&](int a, int b) { return speed[design[a]] < speed[design[b]]; };
  std::stable_sort(cores.begin(), cores.end(), slower);
  auto big = std::upper_bound(cores.begin(), cores.end(), cores[0], slower);
  return big == cores.end() ? cores : std::vector<int>(big, cores.end());
}

std::string cache_sizes(int core) {
  std::string sizes, type;
  for (int index = 0;; ++index) {
    std::string folder = folder_of(core) + "/cache/index" + std::to_string(index);
    std::ifstream type_file(folder + "/type"), size_file(folder + "/size");
    long kilobytes;
    if (!(type_file >> type && size_file >> kilobytes)) return "[" + sizes + "]";
    if (type != "Instruction") sizes += (sizes.empty() ? "" : ", ") + std::to_string(kilobytes << 10);
  }
}

int call(const Kernel& kernel, Tensor* source, Tensor* result) {
  constexpr int kTensor = 7;  // both TVMs' tag for a DLTensor*
#ifdef RELAX
  struct Any {
    int32_t tag, padding;
    int64_t value;
  } arguments[] = {{kTensor, 0, intptr_t(source)}, {kTensor, 0, intptr_t(result)}}, returned{};
  auto function = reinterpret_cast<int (*)(void*, Any*, int, Any*)>(kernel.function);
  return function(nullptr, arguments, 2, &returned);
#else
  int64_t arguments[] = {intptr_t(source), intptr_t(result)}, returned;
  int tags[] = {kTensor, kTensor}, returned_tag;
  auto function = reinterpret_cast<int (*)(void*, int*, int, void*, int*, void*)>(kernel.function);
  return function(arguments, tags, 2, &returned, &returned_tag, nullptr);
#endif
}

void report(const char* message) { fputs(message, stderr); }

}  // namespace

extern "C" {
auto __TVMBackendParallelLaunch = launch;
auto __TVMAPISetLastError = report;
void TVMFFIErrorSetRaisedFromCStrParts(const char*, const char** parts, int32_t count) {
  for (int i = 0; i < count; ++i) report(parts[i]);
}
}

std::string device::start() {
  std::map<int, std::string> design = identities();
  std::vector<int> all = usable_cores(), cores = big_cores(all, design);
  int first = 0;
  while (design[first] != design[cores[0]]) ++first;
  const char* asked = getenv("TVM_NUM_THREADS");
  threads = bundle.threads ? bundle.threads : asked && *asked ? atoi(asked) : cores.size();
  if (threads < 1) fail("set TVM_NUM_THREADS to a positive integer, or unset it");
  const std::vector<int>& used = threads > int(cores.size()) ? all : cores;
  keep_to(used);
  for (int i = 1; i < threads; ++i) std::thread(serve, i, used[i % used.size()]).detach();
  utsname system;
  uname(&system);
  return "\"cpuinfo\": " + quoted(design[first]) + ", \"arch\": " + quoted(system.machine) +
         ", \"cores\": " + std::to_string(cores.size()) + ", \"caches\": " + cache_sizes(first) +
         ", \"threads\": " + std::to_string(threads);
}

void* device::allocate(size_t bytes) {
  void* memory;
  if (posix_memalign(&memory, 64, bytes)) abort();
  return memset(memory, 0, bytes);
}

void device::release(void* memory) { free(memory); }

void device::copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }

double device::run(const Kernel& kernel, void* source, void* result, long count) {
  constexpr int kCpu = 1;
  uint8_t code = kernel.type_code, bits = 8 * kernel.bytes_per_element;
  Tensor from{source, kCpu, 0, kernel.src_rank, code, bits, 1, kernel.src_shape, nullptr, 0};
  Tensor to{result, kCpu, 0, kernel.dst_rank, code, bits, 1, kernel.dst_shape, nullptr, 0};
  auto started = std::chrono::steady_clock::now();
  for (long i = 0; i < count; ++i)
    if (call(kernel, &from, &to)) abort();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}
