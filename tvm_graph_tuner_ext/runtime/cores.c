/* The cores that this process may use: its affinity mask, within its control groups' quotas. */
#include <limits.h>
#include <sched.h>
#include <unistd.h>

#ifndef FILE_ROOT /* a test gives a tree of its own */
#define FILE_ROOT ""
#endif

/* Reads up to two numbers from a file, and gives how many there were. */
static int read_numbers(const char *folder, const char *name, long long *first, long long *second) {
  char path[PATH_MAX + 64];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  int count = fscanf(file, "%lld %lld", first, second);
  fclose(file);
  return count;
}

/* In cores, rounded up. Version 2 has one file for it, and version 1 has two. */
static long long quota_of(const char *folder) {
  long long quota = 0, period = 0, unused;
  if (read_numbers(folder, "cpu.max", &quota, &period) != 2) {
    read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused);
    read_numbers(folder, "cpu.cfs_period_us", &period, &unused);
  }
  return quota > 0 && period > 0 ? (quota + period - 1) / period : INT_MAX;
}

/* Each group above this one limits it too. A container may see only the topmost. */
static int within_group(int cores, const char *controllers, const char *group) {
  char folder[PATH_MAX];
  int root = snprintf(folder, sizeof folder, FILE_ROOT "/sys/fs/cgroup/%.200s", controllers);
  snprintf(folder + root, sizeof folder - root, "%s", group);
  for (;;) {
    long long quota = quota_of(folder);
    if (quota < cores) cores = (int)quota;
    char *last = strrchr(folder + root, '/');
    if (!last) return cores;
    *last = '\0';
  }
}

static int allowed_cores(void) {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) return CPU_COUNT(&mask);
  long online = sysconf(_SC_NPROCESSORS_ONLN);
  return online > 0 ? (int)online : 1;
}

static int usable_cores(void) {
  int cores = allowed_cores();
  FILE *groups = fopen(FILE_ROOT "/proc/self/cgroup", "re");
  if (!groups) return cores;
  char line[PATH_MAX];
  while (fgets(line, sizeof line, groups)) { /* such as 4:cpu,cpuacct:/a/b, or 0::/a/b */
    char *rest = line;
    strsep(&rest, ":");
    const char *controllers = strsep(&rest, ":");
    const char *group = strsep(&rest, "\n");
    if (group && (!*controllers || strstr(controllers, "cpu"))) {
      cores = within_group(cores, controllers, group);
    }
  }
  fclose(groups);
  return cores;
}

static long long top_frequency(int core) {
  char folder[PATH_MAX];
  long long kilohertz = 0, unused;
  snprintf(folder, sizeof folder, FILE_ROOT "/sys/devices/system/cpu/cpu%d/cpufreq", core);
  read_numbers(folder, "cpuinfo_max_freq", &kilohertz, &unused);
  return kilohertz;
}

/* Sets `big` to the allowed cores that are faster than the slowest, and gives their number. */
static int find_big_cores(cpu_set_t *big) {
  if (sched_getaffinity(0, sizeof *big, big)) return 0;
  long long slowest = LLONG_MAX;
  for (int core = 0; core < CPU_SETSIZE; core++) {
    if (CPU_ISSET(core, big) && top_frequency(core) < slowest) slowest = top_frequency(core);
  }
  for (int core = 0; core < CPU_SETSIZE; core++) {
    if (CPU_ISSET(core, big) && top_frequency(core) <= slowest) CPU_CLR(core, big);
  }
  return CPU_COUNT(big);
}
