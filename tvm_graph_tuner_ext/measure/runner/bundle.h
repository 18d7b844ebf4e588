// What the runner's three parts share: the generated table of kernels, and the device.
#include <cstddef>
#include <cstdint>
#include <string>

// How a GPU runs a kernel; see the schedules in kernels/transforms/trials.py.
enum Way { kWarm, kCold, kMemcpy, kLaunched };

struct Kernel {
  void (*function)();  // its real type is the device's business
  int type_code, bytes_per_element;
  int src_rank, dst_rank;
  int64_t src_shape[5], dst_shape[5];
  int64_t elements;
  uint32_t checksum;  // CRC-32 of numpy's result
  Way way;

  size_t bytes() const { return elements * bytes_per_element; }
};

struct Bundle {
  const char* id;
  int threads;  // 0 leaves the choice to the machine that measures
  int count;
  const Kernel* kernels;
  int period;  // of the input's pattern
  int repeats;
  double repeat_seconds;
};
extern const Bundle bundle;

[[noreturn]] void fail(const std::string& reason);
// Ends the process as well, and the runner starts another for the kernels after this one.
[[noreturn]] void fail_kernel(const std::string& reason);
std::string quoted(const std::string& text);

namespace device {
// Gets ready, and returns the fields of a JSON object that describes the device.
std::string start();
void* allocate(size_t bytes);  // zeroed
void release(void* memory);
void copy(void* to, const void* from, size_t bytes);  // to or from the device
// The seconds that `count` back-to-back runs take.
double run(const Kernel& kernel, void* source, void* result, long count);
}  // namespace device
