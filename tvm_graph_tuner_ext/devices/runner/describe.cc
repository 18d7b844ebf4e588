// Loaded on an RPC board, this writes a file named "description" beside itself: the architecture,
// the count of usable cores and the text of each of PATHS, with a zero byte after each.
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

__attribute__((constructor)) static void describe() {
  Dl_info self;
  if (!dladdr(reinterpret_cast<void*>(describe), &self)) return;
  const char* slash = strrchr(self.dli_fname, '/');
  int folder = slash ? slash - self.dli_fname + 1 : 0;
  char name[4096];
  snprintf(name, sizeof name, "%.*sdescription", folder, self.dli_fname);
  FILE* out = fopen(name, "w");
  if (!out) return;

  utsname system;
  uname(&system);
  cpu_set_t cores;
  int count = sched_getaffinity(0, sizeof cores, &cores) ? 0 : CPU_COUNT(&cores);
  fprintf(out, "%s%c%d%c", system.machine, 0, count, 0);
  const char* paths[] = {PATHS};
  for (const char* path : paths) {
    if (FILE* in = fopen(path, "r")) {
      for (int c; (c = fgetc(in)) > 0;) fputc(c, out);
      fclose(in);
    }
    fputc(0, out);
  }
  fclose(out);
}
