/* Each thread's last error. A __thread variable would make the library need the dynamic loader. */
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum { ERROR_BYTES = 1024 };

static pthread_key_t error_key;
static bool has_error_key;

/* Gives -1. */
__attribute__((format(printf, 1, 2))) static int fail(const char *format, ...) {
  if (!has_error_key) return -1;
  char *text = pthread_getspecific(error_key);
  if (!text) {
    text = malloc(ERROR_BYTES);
    if (!text || pthread_setspecific(error_key, text)) {
      free(text);
      return -1;
    }
  }
  va_list values;
  va_start(values, format);
  vsnprintf(text, ERROR_BYTES, format, values);
  va_end(values);
  return -1;
}

static int fail_for_memory(void) { return fail("the process is out of memory"); }

static const char *last_error(void) {
  if (!has_error_key) return "the process has no thread keys left; load fewer libraries";
  const char *text = pthread_getspecific(error_key);
  return text ? text : "";
}
