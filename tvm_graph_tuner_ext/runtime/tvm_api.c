/* The library as functions of a TVM module.
 *
 * model_tvm_run takes the inputs, then the outputs. model_tvm_sizes takes the inputs, then a vector
 * for the sizes of all the outputs' axes, and must come first where those depend on the data.
 * model_tvm_seed takes an integer.
 */

static _Atomic(model *) tvm_instance;

/* TVM_NUM_THREADS may lower the count, as it does for any module. */
static int threads_under_tvm(void) {
  const char *text = getenv("TVM_NUM_THREADS");
  int wanted = text ? atoi(text) : 0;
  return wanted > 0 ? smaller(wanted, the_program.description.threads) : 0;
}

static model *open_tvm_instance(void) {
  model *instance = atomic_load(&tvm_instance);
  if (instance) return instance;
  model *created = model_create(threads_under_tvm());
  if (!created || atomic_compare_exchange_strong(&tvm_instance, &instance, created)) return created;
  close_instance(created); /* another thread was first */
  return instance;
}

static void close_tvm_instance(void) { model_destroy(atomic_exchange(&tvm_instance, NULL)); }

static bool is_like(const struct dl_tensor *tensor, const model_tensor *own) {
  if (!tensor || tensor->device_type != DEVICE_CPU || tensor->rank != own->rank) return false;
  int64_t elements = 1;
  for (int axis = own->rank - 1; axis >= 0; axis--) {
    bool has_gaps = tensor->strides && own->shape[axis] > 1 && tensor->strides[axis] != elements;
    if (tensor->shape[axis] != own->shape[axis] || (has_gaps && own->bytes)) return false;
    elements *= own->shape[axis];
  }
  return (size_t)elements * ((tensor->bits + 7) / 8) == own->bytes;
}

static int refuse_tensor(const model_tensor *wanted, const char *const *size_names) {
  char text[SHAPE_TEXT_BYTES];
  return fail("'%s' must be %s %s, with no gaps between its elements", wanted->name, wanted->type,
              shape_text(wanted, size_names, text));
}

static int find_tensors(struct session *session, const struct dl_tensor **given, int count,
                        void **tensors) {
  for (int i = 0; i < count; i++) {
    model_tensor wanted = end_in_call(sizes_of(session), i);
    if (!is_like(given[i], &wanted)) return refuse_tensor(&wanted, NULL);
    tensors[i] = (char *)given[i]->data + given[i]->byte_offset;
  }
  return 0;
}

static int find_input_shapes(const struct dl_tensor **given, int count, int results,
                             const int64_t **shapes) {
  const model_description *own = &the_program.description;
  if (count != own->input_count + results) {
    return fail("the model takes %d tensors, not %d", own->input_count + results, count);
  }
  for (int i = 0; i < own->input_count; i++) {
    const model_tensor *wanted = &own->inputs[i];
    if (!given[i] || given[i]->rank != wanted->rank) return refuse_tensor(wanted, wanted->size_names);
    shapes[i] = given[i]->shape;
  }
  return 0;
}

/* An entry of `given` is NULL for an argument that is no tensor. `first` is the first argument. */
typedef int tvm_entry(model *instance, const struct dl_tensor **given, int count, int64_t first);

static int run_for_tvm(model *instance, const struct dl_tensor **given, int count, int64_t first) {
  (void)first;
  const int64_t *shapes[count + 1];
  void *tensors[count + 1];
  if (find_input_shapes(given, count, the_program.description.output_count, shapes)) return -1;
  struct session *session = resume_call(instance, shapes);
  if (!session) return -1;
  int status = find_tensors(session, given, count, tensors);
  if (status == 0) status = deliver(instance, session, tensors, NULL);
  end_call(session);
  return status;
}

static int size_for_tvm(model *instance, const struct dl_tensor **given, int count, int64_t first) {
  (void)first;
  const model_description *own = &the_program.description;
  const int64_t *shapes[count + 1];
  void *inputs[count + 1];
  if (find_input_shapes(given, count, 1, shapes)) return -1;
  model_tensor wanted = {.name = "the vector of sizes", .type = "int64", .rank = 1};
  for (int i = 0; i < own->output_count; i++) wanted.shape[0] += own->outputs[i].rank;
  wanted.bytes = (size_t)wanted.shape[0] * sizeof(int64_t);
  const struct dl_tensor *axes = given[count - 1];
  if (!is_like(axes, &wanted)) return refuse_tensor(&wanted, NULL);
  struct session *session = begin_call(instance, shapes);
  if (!session) return -1;
  if (find_tensors(session, given, count - 1, inputs) == 0) {
    return tell_sizes(instance, session, inputs, NULL, (int64_t *)((char *)axes->data + axes->byte_offset));
  }
  end_call(session);
  return -1;
}

static int seed_for_tvm(model *instance, const struct dl_tensor **given, int count, int64_t first) {
  if (count != 1 || given[0]) return fail("a seed is one integer");
  set_seed(instance, (uint64_t)first);
  return 0;
}

static int enter(tvm_entry *function, const struct dl_tensor **given, struct tvm_value *arguments,
                 int count) {
  model *instance = open_tvm_instance();
  return instance ? function(instance, given, count, count ? arguments[0].integer : 0) : -1;
}

/* TVM's error functions are weak, so that the library also loads where there is no TVM. */

#ifdef TVM_FFI

__attribute__((weak)) void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);

static int call_from_tvm(tvm_entry *function, struct tvm_value *arguments, int32_t count) {
  const struct dl_tensor *given[count + 1];
  for (int i = 0; i < count; i++) {
    char *pointer = arguments[i].pointer;
    given[i] = NULL;
    if (arguments[i].type == IS_TENSOR_POINTER) given[i] = (void *)pointer;
    if (arguments[i].type == IS_TENSOR_OBJECT) given[i] = (void *)(pointer + OBJECT_HEADER_BYTES);
  }
  if (enter(function, given, arguments, count) == 0) return 0;
  if (TVMFFIErrorSetRaisedFromCStr) TVMFFIErrorSetRaisedFromCStr("ValueError", last_error());
  return -1;
}

#define TVM_ENTRY(name, function)                                                    \
  ENTRY int __tvm_ffi_##name(void *self, struct tvm_value *arguments, int32_t count, \
                             struct tvm_value *result) {                             \
    (void)self, (void)result;                                                        \
    return call_from_tvm(function, arguments, count);                                \
  }

#else

__attribute__((weak)) void TVMAPISetLastError(const char *message);

static int call_from_tvm(tvm_entry *function, struct tvm_value *arguments, int32_t *types,
                         int32_t count) {
  const struct dl_tensor *given[count + 1];
  for (int i = 0; i < count; i++) {
    bool is_tensor = types[i] == IS_TENSOR_POINTER || types[i] == IS_TENSOR_OBJECT;
    given[i] = is_tensor ? arguments[i].pointer : NULL;
  }
  if (enter(function, given, arguments, count) == 0) return 0;
  if (TVMAPISetLastError) TVMAPISetLastError(last_error());
  return -1;
}

#define TVM_ENTRY(name, function)                                                  \
  ENTRY int name(struct tvm_value *arguments, int32_t *types, int32_t count,       \
                 struct tvm_value *result, int32_t *result_type, void *resource) { \
    (void)result, (void)result_type, (void)resource;                               \
    return call_from_tvm(function, arguments, types, count);                       \
  }

/* What makes a graph executor. TVM finds this one only where the library holds no graph. */
ENTRY tvm_function refuse_executor __asm__("default");

int refuse_executor(struct tvm_value *arguments, int32_t *types, int32_t count,
                    struct tvm_value *result, int32_t *result_type, void *resource) {
  (void)arguments, (void)types, (void)count, (void)result, (void)result_type, (void)resource;
  if (TVMAPISetLastError) {
    TVMAPISetLastError("the model has open sizes, which Relay's executor does not take; run it "
                       "with tvm_graph_tuner_ext.load, its model.py or its C API");
  }
  return -1;
}

#endif

TVM_ENTRY(model_tvm_run, run_for_tvm)
TVM_ENTRY(model_tvm_sizes, size_for_tvm)
TVM_ENTRY(model_tvm_seed, seed_for_tvm)
