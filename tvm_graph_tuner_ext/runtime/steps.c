/* The steps that a Program is made of. */
#include <inttypes.h>

static char *address_of(const struct run *run, const struct operand *operand) {
  int64_t offset = run->sizes[operand->offset];
  switch (operand->place) {
    case IN_ARENA:
      return run->arena + offset;
    case IN_WEIGHTS:
      return (char *)run->weights + offset;
    case IN_SLOT:
      return (char *)((uintptr_t)run->slots[operand->tensor].tensor + offset);
    default:
      return (char *)((uintptr_t)run->tensors[operand->tensor] + offset); /* empty ones may be NULL */
  }
}

static int64_t elements_of(const int64_t *sizes, const struct operand *operand) {
  uint64_t count = 1; /* the other axes of an empty tensor may be of any size */
  for (int axis = 0; axis < operand->rank; axis++) count *= (uint64_t)sizes[operand->shape + axis];
  return (int64_t)count;
}

static size_t bytes_of(const int64_t *sizes, const struct operand *operand) {
  return (size_t)elements_of(sizes, operand) * (operand->bits / 8);
}

static int call_compiled(tvm_function *function, struct dl_tensor *tensors, int count) {
  struct tvm_value arguments[count], result;
  memset(arguments, 0, sizeof arguments);
  memset(&result, 0, sizeof result);
  for (int i = 0; i < count; i++) arguments[i].pointer = &tensors[i];
#ifdef TVM_FFI
  for (int i = 0; i < count; i++) arguments[i].type = IS_TENSOR_POINTER;
  return function(NULL, arguments, count, &result);
#else
  int32_t types[count], result_type = 0;
  for (int i = 0; i < count; i++) types[i] = IS_TENSOR_POINTER;
  return function(arguments, types, count, &result, &result_type, NULL);
#endif
}

/* A kernel that is timed in a call's place. The call runs after it, so the results stay right.
 * measure/rivals.py has the same fields. */
struct rival {
  compiled *function; /* NULL if the call has none */
  int count;
  const int *operands; /* for each argument, the call's operand that it is; or -1 */
  void *const *own;    /* the memory of the others */
  double seconds;
  int64_t calls; /* how often the call was reached */
};

static int time_rival(struct rival *rival, const struct dl_tensor *operands) {
  rival->calls++;
  if (!rival->function) return 0;
  struct dl_tensor tensors[rival->count];
  for (int i = 0; i < rival->count; i++) {
    bool is_own = rival->operands[i] < 0;
    tensors[i] = operands[is_own ? 0 : rival->operands[i]]; /* a kernel reads only its address */
    if (is_own) tensors[i].data = rival->own[i];
  }
  double start = seconds_now();
  int status = call_compiled((tvm_function *)rival->function, tensors, rival->count);
  rival->seconds += seconds_now() - start;
  return status;
}

/* A call's time is negative until it has run. In a loop, its times add up. */
static void add_time(const struct run *run, int number, double start) {
  double *time = run->seconds ? &run->seconds[1 + number] : NULL;
  if (time) *time = (*time < 0 ? 0 : *time) + seconds_now() - start;
}

int step_call(const struct run *run, int number, compiled *function, const struct operand *operands,
              int count, int64_t work) {
  /* A few microseconds, which is what it can take to hand data to another core and back. */
  enum { WORTH_THREADS = 1 << 18 };
  set_works_alone(work < WORTH_THREADS);
  struct dl_tensor tensors[count];
  for (int i = 0; i < count; i++) {
    const struct operand *operand = &operands[i];
    tensors[i] = (struct dl_tensor){
        .data = address_of(run, operand),
        .device_type = DEVICE_CPU,
        .rank = operand->rank,
        .kind = operand->kind,
        .bits = operand->bits,
        .lanes = 1,
        .shape = &run->sizes[operand->shape],
    };
  }
  if (run->rivals && time_rival(&run->rivals[number], tensors)) return fail_for_memory();
  double start = run->seconds ? seconds_now() : 0;
  /* Compiled code checks nothing, so it fails only for want of scratch. */
  if (call_compiled((tvm_function *)function, tensors, count)) return fail_for_memory();
  add_time(run, number, start);
  return 0;
}

struct loop_call {
  loop *function;
  void *const *tensors;
  const int64_t *sizes;
};

static int run_loop_part(int number, struct task_group *group, void *closure) {
  const struct loop_call *call = closure;
  call->function(call->tensors, call->sizes, number, group->count);
  return 0;
}

int step_loop(const struct run *run, int number, loop *function, const struct operand *operands,
              int count, const int64_t *sizes, int64_t work) {
  enum { WORTH_THREADS = 1 << 14 };
  void *tensors[count];
  for (int i = 0; i < count; i++) tensors[i] = address_of(run, &operands[i]);
  double start = run->seconds ? seconds_now() : 0;
  set_works_alone(work < WORTH_THREADS);
  run_parallel_loop(run_loop_part, &(struct loop_call){function, tensors, sizes}, 0);
  add_time(run, number, start);
  return 0;
}

void step_copy(const struct run *run, const struct operand *from_and_to) {
  const struct operand *from = &from_and_to[0], *to = &from_and_to[1];
  size_t bytes = bytes_of(run->sizes, to);
  if (bytes) memcpy(address_of(run, to), address_of(run, from), bytes);
}

/* A uint64 that does not fit comes out as the greatest int64. */
static int64_t integer_at(const void *data, const struct operand *operand, int64_t i) {
  bool is_signed = operand->kind == SIGNED;
  switch (operand->bits) {
    case 8:
      return is_signed ? (int64_t)((const int8_t *)data)[i] : ((const uint8_t *)data)[i];
    case 16:
      return is_signed ? (int64_t)((const int16_t *)data)[i] : ((const uint16_t *)data)[i];
    case 32:
      return is_signed ? (int64_t)((const int32_t *)data)[i] : ((const uint32_t *)data)[i];
    default: {
      int64_t value = ((const int64_t *)data)[i];
      return is_signed || value >= 0 ? value : INT64_MAX;
    }
  }
}

int step_check_divisors(const struct run *run, const struct operand *divisors, const char *subject) {
  const void *data = address_of(run, divisors);
  for (int64_t i = 0, count = elements_of(run->sizes, divisors); i < count; i++) {
    if (integer_at(data, divisors, i) == 0) {
      return fail("%s the divisor 0, and integers cannot be divided by it", subject);
    }
  }
  return 0;
}

int step_check_indices(const struct run *run, const struct operand *indices, const int64_t *axes,
                       int count, int64_t period, const char *subject) {
  const void *data = address_of(run, indices);
  int64_t total = elements_of(run->sizes, indices);
  for (int64_t start = 0; start < total; start += period) {
    int64_t size = axes[start / period % count];
    for (int64_t i = start; i < start + period; i++) {
      int64_t index = integer_at(data, indices, i);
      if (index < -size || index >= size) {
        return fail("%s the index %" PRId64 ", which is outside its table; it takes values from "
                    "%" PRId64 " to %" PRId64, subject, index, -size, size - 1);
      }
    }
  }
  return 0;
}

int64_t step_integer(const struct run *run, const struct operand *scalar) {
  return integer_at(address_of(run, scalar), scalar, 0);
}

bool step_goes_on(const struct run *run, const struct operand *counter_and_condition, int64_t trips) {
  int64_t *counter = (int64_t *)address_of(run, &counter_and_condition[0]);
  return ++*counter < trips && step_integer(run, &counter_and_condition[1]);
}

int step_append(const struct run *run, const struct operand *row_stack_and_counter, bool grows) {
  const struct operand *row = &row_stack_and_counter[0], *stack = &row_stack_and_counter[1];
  size_t bytes = bytes_of(run->sizes, row);
  size_t before = bytes * (size_t)step_integer(run, &row_stack_and_counter[2]);
  if (!bytes) return 0;
  if (grows) {
    struct region *slot = &run->slots[stack->tensor];
    if (!grow_region(slot, before + bytes, before)) return fail_for_memory();
    slot->tensor = slot->start;
  }
  memcpy(address_of(run, stack) + before, address_of(run, row), bytes);
  return 0;
}

int step_reserve(const struct run *run, const struct operand *tensor) {
  return reserve_region(&run->slots[tensor->tensor], bytes_of(run->sizes, tensor));
}

void step_draw(const struct run *run, const struct operand *entropy) {
  memcpy(address_of(run, entropy), run->entropy, sizeof run->entropy);
}
