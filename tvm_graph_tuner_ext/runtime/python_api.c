/* What model.py calls. It has checked the file and the arrays itself. */
#include <sys/stat.h>

enum { FILE_HAS_CHANGED = -2 };

/* `weights` are the caller's mapping of them, or NULL for the library's own. */
ENTRY model *model_python_open(int threads, const char *weights) {
  return open_instance(threads, weights ? weights : the_program.weights);
}

/* Calls fail from now on while the file has another size or time. */
ENTRY void model_python_watch(model *instance, int file, int64_t bytes, int64_t nanoseconds) {
  instance->file = file;
  atomic_store(&instance->file_bytes, bytes);
  atomic_store(&instance->file_nanoseconds, nanoseconds);
}

/* For the search alone, between calls. `hooks` gets what the rivals' code must call through. */
ENTRY void model_python_rivals(model *instance, struct rival *rivals, compiled **hooks) {
  instance->rivals = rivals;
  hooks[0] = (compiled *)run_parallel_loop;
  hooks[1] = (compiled *)allocate_workspace;
  hooks[2] = (compiled *)free_workspace;
}

static bool has_file_changed(model *instance) {
  struct stat status;
  /* Where fstat fails, the mapping is still there. */
  if (instance->file < 0 || fstat(instance->file, &status)) return false;
  int64_t nanoseconds = (int64_t)status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec;
  return status.st_size != atomic_load(&instance->file_bytes) ||
         nanoseconds != atomic_load(&instance->file_nanoseconds);
}

/* `axes` are the sizes of all the inputs' axes in a row, or NULL if none is open. */
static void find_shapes(const int64_t *axes, const int64_t **shapes) {
  for (int i = 0; the_program.open_size_count && i < the_program.description.input_count; i++) {
    shapes[i] = axes;
    axes += the_program.ends[i].rank;
  }
}

/* `arrays` has the address of each NumPy array, whose data pointer lies `field` bytes into it.
 * Asking NumPy for that pointer would take longer than all the rest of a call. */
static void find_data(const char *arrays, int field, int count, void **tensors) {
  for (int i = 0; i < count; i++) {
    const char *array;
    memcpy(&array, arrays + i * sizeof array, sizeof array);
    memcpy(&tensors[i], array + field, sizeof *tensors);
  }
}

/* Writes the sizes of all the outputs' axes in a row. Only late outputs need the last three. */
ENTRY int model_python_shapes(model *instance, const int64_t *axes, int64_t *results,
                              const char *arrays, int field, double *seconds) {
  int count = the_program.description.input_count;
  const int64_t *shapes[count + 1];
  void *inputs[count + 1];
  find_shapes(axes, shapes);
  if (the_program.has_late_outputs) {
    if (has_file_changed(instance)) return FILE_HAS_CHANGED;
    find_data(arrays, field, count, inputs);
  }
  struct session *session = begin_call(instance, shapes);
  return session ? tell_sizes(instance, session, inputs, seconds, results) : -1;
}

ENTRY int model_python_run(model *instance, const char *arrays, int field, double *seconds,
                           const int64_t *axes) {
  if (has_file_changed(instance)) return FILE_HAS_CHANGED;
  int count = the_program.description.input_count + the_program.description.output_count;
  const int64_t *shapes[count + 1];
  void *tensors[count + 1];
  find_shapes(axes, shapes);
  find_data(arrays, field, count, tensors);
  struct session *session = resume_call(instance, shapes);
  if (!session) return -1;
  int status = deliver(instance, session, tensors, seconds);
  end_call(session);
  return status;
}
