// Checks and times a bundle's kernels, and appends a line for each to results.jsonl beside it.
// The kernels run in a child process, so one that crashes or hangs costs only its own line.
// Each run goes on with the kernels that have no timing yet, those that failed included.
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <vector>

#include "bundle.h"

namespace {

constexpr int kError = 1, kSomeFailed = 3, kKernelFailed = 4;
constexpr int kMostInARow = 5;  // so many failures say that no kernel is to blame
constexpr unsigned kHungSeconds = 120;
int results = -1;

// What a child leaves for its parent, in shared memory.
struct Progress {
  size_t next;  // in the list of kernels that are due
  int failures_in_a_row;
  bool in_kernel;
  char reason[256];
}* progress;

// The file's whole lines. One that a kill cut short is removed.
std::string read_results() {
  std::string text(lseek(results, 0, SEEK_END), '\0');
  if (pread(results, &text[0], text.size(), 0) != ssize_t(text.size())) fail("cannot read results");
  text.resize(text.rfind('\n') + 1);
  if (ftruncate(results, text.size())) fail("cannot write results.jsonl");
  return text;
}

// For each kernel, how often it has failed, or kTimed.
constexpr int kTimed = -1;
std::vector<int> read_attempts() {
  std::vector<int> attempts(bundle.count);
  std::istringstream lines(read_results());
  for (std::string line; std::getline(lines, line);) {
    int index;
    char field[8];
    if (sscanf(line.c_str(), "{\"kernel\": %d, \"%7[a-z]", &index, field) != 2) continue;
    if (index < 0 || index >= bundle.count || attempts[index] == kTimed) continue;
    attempts[index] = strcmp(field, "seconds") ? attempts[index] + 1 : kTimed;
  }
  return attempts;
}

// Those tried least come first, so that a few hopeless kernels keep no other from its turn.
std::vector<int> due_kernels() {
  std::vector<int> attempts = read_attempts(), due;
  for (int index = 0; index < bundle.count; ++index)
    if (attempts[index] != kTimed) due.push_back(index);
  std::stable_sort(due.begin(), due.end(), [&](int a, int b) { return attempts[a] < attempts[b]; });
  return due;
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
  if (crc32(host) != kernel.checksum) fail_kernel("it does not give numpy's result");
  return "\"seconds\": [" + times + "]";
}

[[noreturn]] void measure_the_rest(const std::vector<int>& due) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::string header = "{\"format\": \"tvm-graph-tuner/results\", \"version\": 1, \"bundle\": " +
                       quoted(bundle.id) + ", " + device::start() + "}\n";
  if (read_results().empty()) append(header);
  if (read_results().compare(0, header.size(), header))
    fail("results.jsonl is from another bundle, device or thread count; move it away");
  for (size_t& next = progress->next; next < due.size();) {
    alarm(kHungSeconds);
    progress->in_kernel = true;
    append_result(due[next], measure(bundle.kernels[due[next]]));
    progress->in_kernel = false;
    progress->failures_in_a_row = 0;
    if (++next % 100 == 0) fprintf(stderr, "Measured %zu of %zu\n", next, due.size());
  }
  _exit(0);
}

// Starts a child, and another after each kernel that fails. Gives the last failure's reason.
std::string measure_apart(const std::vector<int>& due) {
  std::string reason;
  while (progress->failures_in_a_row < kMostInARow) {
    int status;
    pid_t child = fork();
    if (child == 0) measure_the_rest(due);
    if (child < 0 || waitpid(child, &status, 0) < 0) fail("cannot start a process");
    if (status == 0) break;
    if (WIFEXITED(status) && WEXITSTATUS(status) != kKernelFailed) _exit(kError);
    int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    if (signal == SIGINT || signal == SIGTERM) _exit(128 + signal);
    reason = !signal ? progress->reason : signal == SIGALRM ? "it hung" : strsignal(signal);
    if (!progress->in_kernel) fail("the runner died: " + reason);
    if (signal == SIGILL) fail("this CPU lacks an instruction; export with the right --target");
    append_result(due[progress->next++], "\"failure\": " + quoted(reason));
    progress->in_kernel = false;
    ++progress->failures_in_a_row;
  }
  return reason;
}

}  // namespace

void fail(const std::string& reason) {
  fprintf(stderr, "Error: %s\n", reason.c_str());
  _exit(kError);
}

void fail_kernel(const std::string& reason) {
  snprintf(progress->reason, sizeof progress->reason, "%s", reason.c_str());
  _exit(kKernelFailed);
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
  void* shared = mmap(0, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) fail("out of memory");
  progress = static_cast<Progress*>(shared);
  std::string reason = measure_apart(due_kernels());
  std::vector<int> attempts = read_attempts();
  int timed = std::count(attempts.begin(), attempts.end(), kTimed);
  int untried = std::count(attempts.begin(), attempts.end(), 0);
  if (untried || !timed)
    fail(std::to_string(progress->failures_in_a_row) + " kernels in a row failed (" + reason +
         "); once that is mended, run again to retry them");
  bool all = timed == bundle.count;
  printf("Measured %d kernels%s: %s\n", timed, all ? "" : ", and some failed", path.c_str());
  return all ? 0 : kSomeFailed;
}
