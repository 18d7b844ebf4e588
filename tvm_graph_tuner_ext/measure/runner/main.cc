// Checks and times a bundle's kernels, and appends a line for each to results.jsonl beside it.
// The kernels run in a child process, so one that crashes or hangs costs only its own line.
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "bundle.h"

namespace {

constexpr int kError = 1, kSomeFailed = 3;
constexpr unsigned kHungSeconds = 120;
int results = -1;

// The file's whole lines. One that a kill cut short is removed.
std::string read_results() {
  std::string text(lseek(results, 0, SEEK_END), '\0');
  if (pread(results, &text[0], text.size(), 0) != ssize_t(text.size())) fail("cannot read results");
  text.resize(text.rfind('\n') + 1);
  if (ftruncate(results, text.size())) fail("cannot write results.jsonl");
  return text;
}

// The index of the next kernel, or -1 if even the header is missing.
int next_kernel() {
  std::string text = read_results();
  return std::count(text.begin(), text.end(), '\n') - 1;
}

void append(const std::string& line) {
  if (write(results, line.data(), line.size()) != ssize_t(line.size()))
    fail("cannot write results.jsonl; is the disk full?");
}

void append_result(int index, const std::string& field) {
  append("{\"kernel\": " + std::to_string(index) + ", " + field + "}\n");
}

uint32_t crc32(const std::vector<uint8_t>& data) {
  uint32_t table[256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0xEDB88320;
  }
  for (uint8_t byte : data) crc = table[(crc ^ byte) & 255] ^ crc >> 8;
  return ~crc;
}

std::string measure(const Kernel& kernel) {
  std::vector<uint8_t> host(kernel.bytes());
  for (int64_t i = 0; i < kernel.elements; ++i) {
    int value = i % bundle.period + 1;  // little-endian, cut to the element's width
    host[i * kernel.bytes_per_element] = value;
    if (kernel.bytes_per_element > 1) host[i * kernel.bytes_per_element + 1] = value >> 8;
  }
  void *source = device::allocate(host.size()), *result = device::allocate(host.size());
  device::copy(source, host.data(), host.size());
  device::run(kernel, source, result, 1);
  std::string times;
  long count = 1;
  for (int repeat = 0; repeat < bundle.repeats; ++repeat) {
    double seconds;
    while ((seconds = device::run(kernel, source, result, count)) < bundle.repeat_seconds)
      count = 1 + count * std::min(100.0, 1.2 * bundle.repeat_seconds / seconds);
    char text[32];
    snprintf(text, sizeof text, "%s%.5g", repeat ? ", " : "", seconds / count);
    times += text;
  }
  device::copy(host.data(), result, host.size());
  device::release(source);
  device::release(result);
  if (crc32(host) != kernel.checksum) return "\"failure\": \"it does not give numpy's result\"";
  return "\"seconds\": [" + times + "]";
}

[[noreturn]] void measure_the_rest() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::string header = "{\"format\": \"tvm-graph-tuner/results\", \"version\": 1, \"bundle\": " +
                       quoted(bundle.id) + ", " + device::start() + "}\n";
  if (next_kernel() < 0) append(header);
  if (read_results().compare(0, header.size(), header))
    fail("results.jsonl is from another bundle, device or thread count; move it away");
  for (int index = next_kernel(); index < bundle.count; ++index) {
    alarm(kHungSeconds);
    append_result(index, measure(bundle.kernels[index]));
    if ((index + 1) % 100 == 0) fprintf(stderr, "Measured %d of %d\n", index + 1, bundle.count);
  }
  _exit(0);
}

}  // namespace

void fail(const std::string& reason) {
  fprintf(stderr, "Error: %s\n", reason.c_str());
  _exit(kError);
}

std::string quoted(const std::string& text) {
  std::string json = "\"";
  for (unsigned char c : text) {
    char escape[8];
    snprintf(escape, sizeof escape, c < 32 || c > 126 || c == '"' || c == '\\' ? "\\u%04x" : "%c", c);
    json += escape;
  }
  return json + '"';
}

int main(int argc, char** argv) {
  if (argc > 1) {
    printf("Usage: %s\nMeasures into results.jsonl, beside this program. Run it again to resume.\n", argv[0]);
    return 2;
  }
  char self[4096] = {};
  std::string path = readlink("/proc/self/exe", self, sizeof self - 1) > 0 ? self : argv[0];
  path = path.substr(0, path.rfind('/') + 1) + "results.jsonl";
  results = open(path.c_str(), O_RDWR | O_CREAT | O_APPEND, 0644);
  if (results < 0) fail("cannot write " + path + ": " + strerror(errno));
  if (flock(results, LOCK_EX | LOCK_NB)) fail("this bundle is already running");
  for (int status = -1; status != 0;) {
    pid_t child = fork();
    if (child == 0) measure_the_rest();
    if (child < 0 || waitpid(child, &status, 0) < 0) fail("cannot start a process");
    if (WIFEXITED(status) && status != 0) return kError;
    if (!WIFSIGNALED(status)) continue;
    int signal = WTERMSIG(status), index = next_kernel();
    if (signal == SIGINT || signal == SIGTERM) return 128 + signal;
    std::string reason = signal == SIGALRM ? "it hung" : strsignal(signal);
    if (index < 0 || index >= bundle.count) fail("the runner died: " + reason);
    if (signal == SIGILL) fail("this CPU lacks an instruction; export with the right --target");
    append_result(index, "\"failure\": " + quoted(reason));
  }
  bool failures = read_results().find("\"failure\"") != std::string::npos;
  printf("Measured %d kernels%s: %s\n", bundle.count, failures ? ", some failing" : "", path.c_str());
  return failures ? kSomeFailed : 0;
}
