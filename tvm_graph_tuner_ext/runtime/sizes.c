/* From the shapes of a call's inputs, and the sizes that its steps measure, to the table of all. */

enum { LARGEST_SIZE = 1 << 30, NAMES_BYTES = ERROR_BYTES / 2 };

/* Gives whether the result fits. */
static bool compute(const struct formula *formula, int64_t *sizes) {
  int64_t a = sizes[formula->left], b = sizes[formula->right];
  int64_t *result = &sizes[formula->result];
  switch (formula->operation) {
    case SUM:
      return !__builtin_add_overflow(a, b, result);
    case PRODUCT:
      return !__builtin_mul_overflow(a, b, result);
    case QUOTIENT:
      if (a == INT64_MIN) return false;
      *result = b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
      return true;
    case MINIMUM:
      *result = a < b ? a : b;
      return true;
    case MAXIMUM:
      *result = a > b ? a : b;
      return true;
    default: /* a copy has the same entry on both sides */
      *result = a == 1 ? b : a;
      return true;
  }
}

/* `numbers` tell which of the open sizes to name, or NULL all. */
static int refuse_sizes(const int64_t *sizes, const int64_t *numbers, int count, const char *reason) {
  char names[NAMES_BYTES] = "";
  for (int i = 0, length = 0; i < count && length < NAMES_BYTES; i++) {
    int64_t number = numbers ? numbers[i] : i;
    length += snprintf(names + length, (size_t)(NAMES_BYTES - length), "%s%s = %" PRId64,
                       i ? " and " : "", the_program.open_sizes[number].name, sizes[number]);
  }
  return fail("the model cannot take %s: %s", count ? names : "these inputs", reason);
}

static bool compute_all(const struct formula *formula, int64_t *sizes) {
  while (formula->operation && compute(formula, sizes)) formula++;
  return !formula->operation;
}

static int test_requirement(const int64_t *sizes, const struct requirement *need) {
  return sizes[need->gap] ? refuse_sizes(sizes, &sizes[need->symbols], need->count, need->reason) : 0;
}

int step_require(const struct run *run, const struct requirement *need) {
  return test_requirement(run->sizes, need);
}

int step_define(const struct run *run, entry size, int64_t value, const char *subject) {
  if (value < 0 || value > LARGEST_SIZE) {
    return fail("%s the size %" PRId64 "; a size goes from 0 to %d", subject, value, LARGEST_SIZE);
  }
  run->sizes[size] = value;
  if (compute_all(&the_program.formulas[the_program.open_sizes[size].formulas], run->sizes)) return 0;
  return refuse_sizes(run->sizes, &(int64_t){size}, 1, "its tensors would be too large");
}

static int refuse_disagreement(const int64_t *sizes, int input, int axis, int64_t given) {
  const model_tensor *inputs = the_program.description.inputs;
  const char *name = inputs[input].size_names[axis];
  int64_t wanted = sizes[the_program.ends[input].shape + axis];
  for (int i = 0; name && i < the_program.open_size_count; i++) {
    const struct open_size *first = &the_program.open_sizes[i];
    if (strcmp(first->name, name)) continue;
    return fail("input '%s' has %s = %" PRId64 ", but input '%s' has %s = %" PRId64
                "; give them the same size", inputs[input].name, name, given,
                inputs[first->input].name, name, wanted);
  }
  return fail("axis %d of input '%s' is %" PRId64 "; give %s%s%" PRId64, axis, inputs[input].name,
              given, name ? name : "", name ? " = " : "", wanted);
}

static int check_shapes(const int64_t *const *shapes, const int64_t *sizes) {
  for (int input = 0; input < the_program.description.input_count; input++) {
    const struct operand *own = &the_program.ends[input];
    for (int axis = 0; axis < own->rank; axis++) {
      int64_t given = shapes[input][axis];
      if (given != sizes[own->shape + axis]) return refuse_disagreement(sizes, input, axis, given);
    }
  }
  return 0;
}

/* Fills in `sizes`, unless it `is_filled` for the same open sizes. `shapes` have the right ranks. */
static int resolve_sizes(const int64_t *const *shapes, int64_t *sizes, bool is_filled) {
  const struct program *own = &the_program;
  for (int i = 0; i < own->open_size_count; i++) {
    int64_t size = shapes[own->open_sizes[i].input][own->open_sizes[i].axis];
    is_filled = is_filled && sizes[i] == size;
    sizes[i] = size;
    if (size < 0 || size > LARGEST_SIZE) {
      return refuse_sizes(sizes, &(int64_t){i}, 1, "a size goes from 0 to 1073741824");
    }
  }
  if (is_filled) return check_shapes(shapes, sizes);
  if (!compute_all(own->formulas, sizes)) {
    return refuse_sizes(sizes, NULL, own->open_size_count, "its tensors would be too large");
  }
  if (check_shapes(shapes, sizes)) return -1;
  for (const struct requirement *need = own->requirements; need->reason; need++) {
    if (test_requirement(sizes, need)) return -1;
  }
  return 0;
}
