/* The functions of model.h. */

enum { SHAPE_TEXT_BYTES = 24 * MODEL_MAX_RANK };

/* Such as "(batch, 3, 224, 224)". `names` may be NULL. */
static const char *shape_text(const model_tensor *tensor, const char *const *names,
                              char text[SHAPE_TEXT_BYTES]) {
  int length = sprintf(text, "(");
  for (int axis = 0; axis < tensor->rank; axis++) {
    length += sprintf(text + length, "%s", axis ? ", " : "");
    length += names && names[axis] ? sprintf(text + length, "%.21s", names[axis])
                                   : sprintf(text + length, "%" PRId64, tensor->shape[axis]);
  }
  sprintf(text + length, ")");
  return text;
}

/* An input or an output, by its number among them all, with the sizes of one call. */
static model_tensor end_in_call(const int64_t *sizes, int number) {
  const model_description *own = &the_program.description;
  const struct operand *operand = &the_program.ends[number];
  int output = number - own->input_count;
  model_tensor tensor = output < 0 ? own->inputs[number] : own->outputs[output];
  for (int axis = 0; axis < tensor.rank; axis++) tensor.shape[axis] = sizes[operand->shape + axis];
  tensor.bytes = bytes_of(sizes, operand);
  return tensor;
}

/* Sets `places` to the model's position of each given tensor. `role` is "input" or "output". */
static int match_names(const char *role, const model_tensor *own, int own_count,
                       const model_tensor *given, int count, int *places) {
  if (count != own_count || (count && !given)) {
    return fail("the model has %d %ss, and the call gives %d", own_count, role, given ? count : 0);
  }
  bool is_given[count + 1];
  memset(is_given, 0, sizeof is_given);
  for (int i = 0; i < count; i++) {
    const char *name = given[i].name ? given[i].name : own[i].name;
    int place = 0;
    while (place < count && (is_given[place] || strcmp(own[place].name, name))) place++;
    if (place == count) {
      return fail("the model has no %s '%s', or the call gives it twice", role, name);
    }
    is_given[place] = true;
    places[i] = place;
  }
  return 0;
}

static int check_memory(const int64_t *sizes, int number, const model_tensor *given) {
  const char *role = number < the_program.description.input_count ? "input" : "output";
  model_tensor own = end_in_call(sizes, number);
  if (own.bytes == 0) return 0;
  if (!given->data || given->bytes < own.bytes) {
    size_t bytes = given->data ? given->bytes : 0;
    return fail("%s '%s' has %zu bytes; give %zu", role, own.name, bytes, own.bytes);
  }
  size_t element = the_program.ends[number].bits / 8;
  if ((uintptr_t)given->data % element) {
    return fail("%s '%s' is not aligned; give a multiple of %zu", role, own.name, element);
  }
  return 0;
}

/* An output that lies in its input must be no larger than that. */
static int check_cache(const int64_t *sizes, int number, const void *data, void *const *inputs) {
  const model_description *own = &the_program.description;
  int input = own->caches[number - own->input_count];
  if (input < 0 || !data || data != inputs[input]) return 0;
  model_tensor before = end_in_call(sizes, input), after = end_in_call(sizes, number);
  if (before.bytes == after.bytes) return 0;
  return fail("the cache '%s' has no room for this call; give a longer one", before.name);
}

static int check_type(const model_tensor *own, const model_tensor *given) {
  if (!given->type || given->rank < 0 || given->rank > MODEL_MAX_RANK) {
    return fail("input '%s' has no type or no rank; set both", own->name);
  }
  bool is_like = strcmp(given->type, own->type) == 0 && given->rank == own->rank;
  for (int axis = 0; is_like && axis < own->rank; axis++) {
    is_like = own->shape[axis] == MODEL_OPEN || own->shape[axis] == given->shape[axis];
  }
  if (is_like) return 0;
  char theirs[SHAPE_TEXT_BYTES], ours[SHAPE_TEXT_BYTES];
  return fail("input '%s' is %s %s; give %s %s", own->name, given->type,
              shape_text(given, NULL, theirs), own->type, shape_text(own, own->size_names, ours));
}

/* `places` tell where each given tensor stands among the model's inputs and then its outputs.
 * A failed call leaves the outputs as they were given, and frees what it allocated. */
static int run_into(model *instance, struct session *session, const model_tensor *inputs,
                    model_tensor *outputs, const int *places) {
  const model_description *own = &the_program.description;
  const int64_t *sizes = sizes_of(session);
  const int *results = places + own->input_count;
  void *tensors[own->input_count + own->output_count + 1];
  for (int i = 0; i < own->input_count; i++) {
    if (check_memory(sizes, places[i], &inputs[i])) return -1;
    tensors[places[i]] = inputs[i].data;
  }
  if (the_program.has_late_outputs && run_program(instance, session, tensors, NULL)) return -1;
  for (int i = 0; i < own->output_count; i++) {
    if (outputs[i].data && check_memory(sizes, results[i], &outputs[i])) return -1;
    if (check_cache(sizes, results[i], outputs[i].data, tensors)) return -1;
  }
  int status = 0;
  for (int i = 0; i < own->output_count; i++) {
    void *data = outputs[i].data;
    size_t bytes = bytes_of(sizes, &the_program.ends[results[i]]);
    if (!data && posix_memalign(&data, CACHE_LINE, bytes + 1)) {
      data = NULL;
      status = fail_for_memory();
    }
    tensors[results[i]] = data;
  }
  if (status == 0) status = deliver(instance, session, tensors, NULL);
  for (int i = 0; i < own->output_count; i++) {
    if (status == 0) {
      outputs[i] = end_in_call(sizes, results[i]);
      outputs[i].data = tensors[results[i]];
    } else if (!outputs[i].data) {
      free(tensors[results[i]]);
    }
  }
  return status;
}

ENTRY int model_run(model *instance, const model_tensor *inputs, int input_count,
                    model_tensor *outputs, int output_count) {
  if (!instance) return fail("the model is NULL; give one from model_create");
  const model_description *own = &the_program.description;
  const int64_t *shapes[own->input_count + 1];
  int places[own->input_count + own->output_count + 1];
  int *results = places + own->input_count;
  if (match_names("input", own->inputs, own->input_count, inputs, input_count, places)) return -1;
  for (int i = 0; i < input_count; i++) {
    if (check_type(&own->inputs[places[i]], &inputs[i])) return -1;
    shapes[places[i]] = inputs[i].shape;
  }
  if (match_names("output", own->outputs, own->output_count, outputs, output_count, results)) {
    return -1;
  }
  for (int i = 0; i < output_count; i++) results[i] += own->input_count;
  struct session *session = begin_call(instance, shapes);
  if (!session) return -1;
  int status = run_into(instance, session, inputs, outputs, places);
  end_call(session);
  return status;
}

ENTRY const model_description *model_describe(void) { return &the_program.description; }

ENTRY model *model_create(int threads) {
  return check_seals() ? NULL : open_instance(threads, the_program.weights);
}

ENTRY int model_threads(const model *instance) { return instance ? instance->threads : 0; }

ENTRY void model_seed(model *instance, uint64_t seed) {
  if (instance) set_seed(instance, seed);
}

ENTRY const char *model_last_error(void) { return last_error(); }

ENTRY void model_destroy(model *instance) {
  if (instance) close_instance(instance);
}

const model_api model_functions = {
    .version = MODEL_API_VERSION,
    .describe = model_describe,
    .create = model_create,
    .threads = model_threads,
    .run = model_run,
    .last_error = model_last_error,
    .destroy = model_destroy,
    .seed = model_seed,
};
