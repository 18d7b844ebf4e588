/* The whole runtime, as one unit. Each part uses only those before it.
 *
 * It is compiled for the architecture's oldest CPU, so that it can refuse one. Define TVM_FFI for
 * kernels from TVM 0.27.
 */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include "program.h"

/* The entries lie outside the sealed code, since a debugger's breakpoint changes a function. */
#define ENTRY __attribute__((section(".model_entries")))
#define COUNT_OF(array) (sizeof(array) / sizeof(*(array)))
#define CACHE_LINE 64

#include "tvm_abi.h"

#include "errors.c"
#include "instructions.c"
#include "cores.c"
#include "seals.c"
#include "scratch.c"
#include "pool.c"
#include "regions.c"
#include "steps.c"
#include "sizes.c"
#include "instance.c"
#include "c_api.c"
#include "python_api.c"
#include "python_import.c"
#include "tvm_api.c"

__attribute__((constructor)) static void when_loaded(void) {
  has_error_key = pthread_key_create(&error_key, free) == 0;
  has_worker_key = pthread_key_create(&worker_key, NULL) == 0;
  pthread_atfork(NULL, NULL, count_fork);
}

/* It also runs at exit, when another thread may still be in a call. */
__attribute__((destructor)) static void when_unloaded(void) {
  close_tvm_instance();
  if (atomic_load(&open_instances) > 0) return;
  if (has_worker_key) pthread_key_delete(worker_key);
  if (has_error_key) {
    free(pthread_getspecific(error_key));
    pthread_key_delete(error_key);
  }
  has_worker_key = has_error_key = false;
}
