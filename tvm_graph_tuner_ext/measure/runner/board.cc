// The first library that a session on an RPC board loads. It calls only what old C libraries have,
// since a board's is often older than the cross compiler's.
#include <glob.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

// A function of one integer, as each TVM calls it.
#define EXPORT(name, parameter)                                                          \
  static void name##_body(int);                                                          \
  extern "C" int name(int64_t* values) { return name##_body(values[0]), 0; }             \
  extern "C" int __tvm_ffi_##name(void*, int64_t* tagged) { return name(tagged + 1); }   \
  static void name##_body(int parameter)

// TVM's Python server stops serving once a session ends with any status but 0, as after a crash or
// when its client is killed. So the session goes on in a child, and this process hides its status.
EXPORT(spare_the_server, ) {
  pid_t child = fork();
  if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (child > 0) waitpid(child, nullptr, 0), _exit(0);
}

// Ends a session that hangs. 0 calls that off.
EXPORT(end_in, seconds) { alarm(seconds); }

static cpu_set_t chosen;
EXPORT(choose_core, core) { CPU_SET(core, &chosen); }

// Before TVM's pool starts. Left alone, it would count and pick its own cores.
EXPORT(use_threads, count) {
  char text[16];
  snprintf(text, sizeof text, "%d", count);
  setenv("TVM_NUM_THREADS", text, 1);
  setenv("TVM_BIND_THREADS", "0", 1);
  sched_setaffinity(0, sizeof chosen, &chosen);
}

// Writes OUTPUT: the architecture, TVM_NUM_THREADS, the allowed cores, and the path and text of
// each file that matches GLOBS, with a zero byte after each. RPC cannot download such files, as
// they have no size.
EXPORT(describe, ) {
  FILE* out = fopen(OUTPUT, "w");
  if (!out) return;
  utsname system;
  uname(&system);
  const char* threads = getenv("TVM_NUM_THREADS");
  fprintf(out, "%s%c%s%c", system.machine, 0, threads ? threads : "", 0);
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  for (int core = 0; core < CPU_SETSIZE; ++core)
    if (CPU_ISSET(core, &allowed)) fprintf(out, "%d ", core);
  fputc(0, out);
  const char* patterns[] = {GLOBS};
  for (const char* pattern : patterns) {
    glob_t found{};
    glob(pattern, 0, nullptr, &found);
    for (size_t i = 0; i < found.gl_pathc; ++i) {
      if (FILE* in = fopen(found.gl_pathv[i], "r")) {
        fprintf(out, "%s%c", found.gl_pathv[i], 0);
        for (int c; (c = fgetc(in)) > 0;) fputc(c, out);
        fputc(0, out);
        fclose(in);
      }
    }
    globfree(&found);
  }
  fclose(out);
}
