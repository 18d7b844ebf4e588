/* The functions of model.h. */

enum { SHAPE_TEXT_BYTES = 24 * MODEL_MAX_RANK };

/* Such as "(1, 3, 224, 224)". */
static const char *shape_text(const model_tensor *tensor, char text[SHAPE_TEXT_BYTES]) {
  int length = sprintf(text, "(");
  for (int axis = 0; axis < tensor->rank; axis++) {
    length += sprintf(text + length, "%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
  }
  sprintf(text + length, ")");
  return text;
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

static int check_memory(const char *role, const model_tensor *own, const model_tensor *given) {
  if (own->bytes == 0) return 0;
  if (!given->data || given->bytes < own->bytes) {
    size_t bytes = given->data ? given->bytes : 0;
    return fail("%s '%s' has %zu bytes; give %zu", role, own->name, bytes, own->bytes);
  }
  size_t element = own->bytes;
  for (int axis = 0; axis < own->rank; axis++) element /= (size_t)own->shape[axis];
  if ((uintptr_t)given->data % element) {
    return fail("%s '%s' is not aligned; give a multiple of %zu", role, own->name, element);
  }
  return 0;
}

static int check_input(const model_tensor *own, const model_tensor *given) {
  if (!given->type || given->rank < 0 || given->rank > MODEL_MAX_RANK) {
    return fail("input '%s' has no type or no rank; set both", own->name);
  }
  if (strcmp(given->type, own->type) || given->rank != own->rank ||
      memcmp(given->shape, own->shape, (size_t)own->rank * sizeof *own->shape)) {
    char theirs[SHAPE_TEXT_BYTES], ours[SHAPE_TEXT_BYTES];
    return fail("input '%s' is %s %s; give %s %s", own->name, given->type,
                shape_text(given, theirs), own->type, shape_text(own, ours));
  }
  return check_memory("input", own, given);
}

/* A failed call leaves the outputs as they were given, and frees what it allocated. */
static int run_into(model *instance, void **tensors, model_tensor *outputs, const int *places) {
  const model_description *own = &the_program.description;
  void **results = tensors + own->input_count;
  int status = 0;
  for (int i = 0; i < own->output_count; i++) {
    void *data = outputs[i].data;
    if (!data && posix_memalign(&data, CACHE_LINE, own->outputs[places[i]].bytes + 1)) {
      data = NULL;
      status = fail_for_memory();
    }
    results[places[i]] = data;
  }
  if (status == 0) status = run_program(instance, tensors, NULL);
  for (int i = 0; i < own->output_count; i++) {
    if (status == 0) {
      outputs[i] = own->outputs[places[i]];
      outputs[i].data = results[places[i]];
    } else if (!outputs[i].data) {
      free(results[places[i]]);
    }
  }
  return status;
}

ENTRY int model_run(model *instance, const model_tensor *inputs, int input_count,
                    model_tensor *outputs, int output_count) {
  if (!instance) return fail("the model is NULL; give one from model_create");
  const model_description *own = &the_program.description;
  void *tensors[own->input_count + own->output_count + 1];
  int places[own->input_count + own->output_count + 1];
  if (match_names("input", own->inputs, own->input_count, inputs, input_count, places)) return -1;
  for (int i = 0; i < input_count; i++) {
    if (check_input(&own->inputs[places[i]], &inputs[i])) return -1;
    tensors[places[i]] = inputs[i].data;
  }
  if (match_names("output", own->outputs, own->output_count, outputs, output_count, places)) {
    return -1;
  }
  for (int i = 0; i < output_count; i++) {
    if (outputs[i].data && check_memory("output", &own->outputs[places[i]], &outputs[i])) return -1;
  }
  return run_into(instance, tensors, outputs, places);
}

ENTRY const model_description *model_describe(void) { return &the_program.description; }

ENTRY model *model_create(int threads) {
  return check_seals() ? NULL : open_instance(threads, the_program.weights);
}

ENTRY int model_threads(const model *instance) { return instance ? instance->threads : 0; }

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
};
