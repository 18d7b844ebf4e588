/* The one function that the library's TVM module calls: the inputs, then the outputs. */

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

static int run_on_tensors(model *instance, struct session *session, const struct dl_tensor **given,
                          int count) {
  void *tensors[count + 1];
  for (int i = 0; i < count; i++) {
    model_tensor wanted = end_in_call(sizes_of(session), i);
    if (!is_like(given[i], &wanted)) return refuse_tensor(&wanted, NULL);
    tensors[i] = (char *)given[i]->data + given[i]->byte_offset;
  }
  return run_program(instance, session, tensors, NULL);
}

/* An entry of `given` is NULL for an argument that is no tensor. */
static int run_for_tvm(const struct dl_tensor **given, int count) {
  const model_description *own = &the_program.description;
  if (count != own->input_count + own->output_count) {
    return fail("the model takes %d tensors, not %d", own->input_count + own->output_count, count);
  }
  const int64_t *shapes[count + 1];
  for (int i = 0; i < own->input_count; i++) {
    const model_tensor *wanted = &own->inputs[i];
    if (!given[i] || given[i]->rank != wanted->rank) return refuse_tensor(wanted, wanted->size_names);
    shapes[i] = given[i]->shape;
  }
  model *instance = open_tvm_instance();
  struct session *session = instance ? begin_call(instance, shapes) : NULL;
  if (!session) return -1;
  int status = run_on_tensors(instance, session, given, count);
  end_call(session);
  return status;
}

/* TVM's error functions are weak, so that the library also loads where there is no TVM. */

#ifdef TVM_FFI

__attribute__((weak)) void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);

ENTRY int __tvm_ffi_model_tvm_run(void *self, struct tvm_value *arguments, int32_t count,
                                  struct tvm_value *result) {
  (void)self, (void)result;
  const struct dl_tensor *given[count + 1];
  for (int i = 0; i < count; i++) {
    char *pointer = arguments[i].pointer;
    given[i] = NULL;
    if (arguments[i].type == IS_TENSOR_POINTER) given[i] = (void *)pointer;
    if (arguments[i].type == IS_TENSOR_OBJECT) given[i] = (void *)(pointer + OBJECT_HEADER_BYTES);
  }
  if (run_for_tvm(given, count) == 0) return 0;
  if (TVMFFIErrorSetRaisedFromCStr) TVMFFIErrorSetRaisedFromCStr("ValueError", last_error());
  return -1;
}

#else

__attribute__((weak)) void TVMAPISetLastError(const char *message);

ENTRY int model_tvm_run(struct tvm_value *arguments, int32_t *types, int32_t count,
                        struct tvm_value *result, int32_t *result_type, void *resource) {
  (void)result, (void)result_type, (void)resource;
  const struct dl_tensor *given[count + 1];
  for (int i = 0; i < count; i++) {
    bool is_tensor = types[i] == IS_TENSOR_POINTER || types[i] == IS_TENSOR_OBJECT;
    given[i] = is_tensor ? arguments[i].pointer : NULL;
  }
  if (run_for_tvm(given, count) == 0) return 0;
  if (TVMAPISetLastError) TVMAPISetLastError(last_error());
  return -1;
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
