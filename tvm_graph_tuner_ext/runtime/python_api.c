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

static bool has_file_changed(model *instance) {
  struct stat status;
  /* Where fstat fails, the mapping is still there. */
  if (instance->file < 0 || fstat(instance->file, &status)) return false;
  int64_t nanoseconds = (int64_t)status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec;
  return status.st_size != atomic_load(&instance->file_bytes) ||
         nanoseconds != atomic_load(&instance->file_nanoseconds);
}

/* `axes` are the sizes of all the inputs' axes in a row, or NULL if none is open. */
static struct session *begin_python_call(model *instance, const int64_t *axes) {
  const int64_t *shapes[the_program.description.input_count + 1];
  for (int i = 0; axes && i < the_program.description.input_count; i++) {
    shapes[i] = axes;
    axes += the_program.ends[i].rank;
  }
  return begin_call(instance, shapes);
}

/* Writes the sizes of all the outputs' axes in a row. */
ENTRY int model_python_shapes(model *instance, const int64_t *axes, int64_t *results) {
  const model_description *own = &the_program.description;
  struct session *session = begin_python_call(instance, axes);
  if (!session) return -1;
  for (int i = own->input_count; i < own->input_count + own->output_count; i++) {
    model_tensor output = end_in_call(sizes_of(session), i);
    for (int axis = 0; axis < output.rank; axis++) *results++ = output.shape[axis];
  }
  end_call(session);
  return 0;
}

/* `arrays` has the address of each NumPy array, whose data pointer lies `field` bytes into it.
 * Asking NumPy for that pointer would take longer than all the rest of a call. */
ENTRY int model_python_run(model *instance, const char *arrays, int field, double *seconds,
                           const int64_t *axes) {
  if (has_file_changed(instance)) return FILE_HAS_CHANGED;
  int count = the_program.description.input_count + the_program.description.output_count;
  void *tensors[count + 1];
  for (int i = 0; i < count; i++) {
    const char *array;
    memcpy(&array, arrays + i * sizeof array, sizeof array);
    memcpy(&tensors[i], array + field, sizeof *tensors);
  }
  struct session *session = begin_python_call(instance, the_program.open_size_count ? axes : NULL);
  if (!session) return -1;
  int status = run_program(instance, session, tensors, seconds);
  end_call(session);
  return status;
}
