/* Drives the C runtime on a Program written by hand, for the sanitizers: y[i] = table[ids[i]],
 * for any even number n of ids.
 *
 * With the argument "cores" or "big" it only prints how many such the process may use.
 */
#include "runtime.c"

#include <assert.h>

enum { COUNT = 64, ROWS = 5, CALLERS = 4, CALLS = 200 };

struct lookup {
  const int64_t *ids;
  const float *table;
  float *result;
  int64_t count;
};

static int count_tasks(int number, struct task_group *group, void *total) {
  *(int *)total += group->count + number;
  return 0;
}

static int look_up_some(int number, struct task_group *group, void *closure) {
  struct lookup *lookup = closure;
  float *outer = __TVMBackendAllocWorkspace(1, 0, sizeof(float), 2, 32);
  float *inner = __TVMBackendAllocWorkspace(1, 0, (1 + number) * 4096, 2, 32);
  assert(outer != inner && (uintptr_t)inner % 64 == 0);
  int nested = 0;
  assert(__TVMBackendParallelLaunch(count_tasks, &nested, 0) == 0 && nested == 1);
  for (int i = number; i < lookup->count; i += group->count) {
    *outer = inner[1023] = lookup->table[(lookup->ids[i] + ROWS) % ROWS];
    lookup->result[i] = *outer;
  }
  return __TVMBackendFreeWorkspace(1, 0, inner) | __TVMBackendFreeWorkspace(1, 0, outer);
}

static int run_alone(void *self, struct tvm_value *arguments, int32_t count, struct tvm_value *out) {
  assert(!self && arguments && count == 3 && out);
  int tasks = 0;
  assert(__TVMBackendParallelLaunch(count_tasks, &tasks, 0) == 0 && tasks == 1);
  return 0;
}

static int look_up(void *self, struct tvm_value *arguments, int32_t count, struct tvm_value *out) {
  assert(!self && count == 3 && out);
  void *data[3];
  for (int i = 0; i < 3; i++) data[i] = ((struct dl_tensor *)arguments[i].pointer)->data;
  const struct dl_tensor *ids = arguments[0].pointer;
  struct lookup lookup = {data[0], data[1], data[2], ids->shape[0]};
  return __TVMBackendParallelLaunch(look_up_some, &lookup, 0);
}

static const float table[ROWS] = {10, 11, 12, 13, 14};
enum { N, ZERO, TABLE_ROWS, MINUS_TWO, TWO, HALF, EVEN, REST, ROOM, BYTES, ENTRIES };
/* The arena is roomy, so that it must grow. */
static const int64_t constants[ENTRIES] = {
    [TABLE_ROWS] = ROWS, [MINUS_TWO] = -2, [TWO] = 2, [ROOM] = 1024};
static const struct formula formulas[] = {
    {QUOTIENT, HALF, N, TWO},
    {PRODUCT, EVEN, HALF, MINUS_TWO},
    {SUM, REST, N, EVEN},
    {PRODUCT, BYTES, N, ROOM},
    {0},
};
static const struct open_size open_size = {"n", 0, 0, 0};
static const struct requirement requirements[] = {{"it is odd", REST, ZERO, 1}, {0}};
static const struct operand operands[] = {
    {IN_CALLER, SIGNED, 64, 1, N, 0, ZERO},
    {IN_WEIGHTS, FLOATING, 32, 1, TABLE_ROWS, 0, ZERO},
    {IN_ARENA, FLOATING, 32, 1, N, 0, ZERO},
    {IN_CALLER, FLOATING, 32, 1, N, 1, ZERO},
};
static const struct operand ends[] = {
    {IN_CALLER, SIGNED, 64, 1, N, 0, ZERO},
    {IN_CALLER, FLOATING, 32, 1, N, 1, ZERO},
};

static int run_steps(const struct run *run) {
  const int64_t *sizes = run->sizes;
  if (step_check_indices(run, &operands[0], &sizes[TABLE_ROWS], 1, sizes[N], "it has")) return -1;
  if (step_call(run, 0, (compiled *)run_alone, operands, 3, 1000)) return -1; /* little work */
  for (int i = 0; i < 3; i++) {
    if (step_call(run, i, (compiled *)look_up, operands, 3, INT64_MAX)) return -1;
  }
  step_copy(run, &operands[2]);
  return 0;
}

static const model_tensor ids_type = {"ids", "int64", 1, {MODEL_OPEN}, NULL, 0, {"n"}};
static const model_tensor y_type = {"y", "float32", 1, {MODEL_OPEN}, NULL, 0, {"n"}};
static const model_tensor own_input = {"ids", "int64", 1, {COUNT}, NULL, COUNT * 8, {0}};
static const model_tensor own_output = {"y", "float32", 1, {COUNT}, NULL, COUNT * 4, {0}};

const struct program the_program = {
    .description = {1, &ids_type, 1, &y_type, 3, "", (const int[]){-1}},
    .ends = ends,
    .constants = constants,
    .size_count = ENTRIES,
    .formulas = formulas,
    .open_sizes = &open_size,
    .open_size_count = 1,
    .requirements = requirements,
    .arena_bytes = BYTES,
    .weights = (const char *)table,
    .run = run_steps,
};

static void call_once(model *instance, int seed) {
  int64_t ids[COUNT];
  for (int i = 0; i < COUNT; i++) ids[i] = (i + seed) % (2 * ROWS) - ROWS;
  model_tensor input = own_input, output = {0};
  input.data = ids;
  int count = input.shape[0] = seed * 2 % (COUNT + 2);
  if (seed % 7 == 0 && count > 9) {
    int64_t kept = ids[9];
    ids[9] = ROWS + seed;
    char expected[64];
    sprintf(expected, "it has the index %d,", ROWS + seed);
    assert(model_run(instance, &input, 1, &output, 1) == -1 && !output.data);
    assert(strstr(model_last_error(), expected));
    ids[9] = kept;
  }
  assert(model_run(instance, &input, 1, &output, 1) == 0);
  assert(!strcmp(output.name, "y") && output.rank == 1 && output.shape[0] == count);
  for (int i = 0; i < count; i++) assert(((float *)output.data)[i] == table[(ids[i] + ROWS) % ROWS]);
  free(output.data);
}

static void *call_often(void *instance) {
  for (int seed = 0; seed < CALLS; seed++) call_once(instance, seed);
  return NULL;
}

static void expect_refusal(model *instance, model_tensor input, model_tensor output,
                           const char *cause) {
  assert(model_run(instance, &input, 1, &output, 1) == -1 && strstr(model_last_error(), cause));
}

static void make_wrong_calls(model *instance) {
  int64_t ids[COUNT + 1] = {0};
  float result[COUNT];
  const model_tensor none = {0};
  model_tensor good = own_input, bad;
  good.data = ids;
  assert(model_run(instance, &good, 0, &bad, 1) == -1 && strstr(model_last_error(), "1 inputs"));
  expect_refusal(NULL, good, none, "NULL");
  bad = good, bad.name = "idz";
  expect_refusal(instance, bad, none, "no input 'idz'");
  bad = good, bad.type = "int32";
  expect_refusal(instance, bad, none, "is int32 (64); give int64 (n)");
  bad = good, bad.shape[0] = 3;
  expect_refusal(instance, bad, none, "cannot take n = 3: it is odd");
  bad = good, bad.shape[0] = -2;
  expect_refusal(instance, bad, none, "cannot take n = -2");
  bad = good, bad.rank = 99;
  expect_refusal(instance, bad, none, "no rank");
  bad = good, bad.bytes = 8;
  expect_refusal(instance, bad, none, "has 8 bytes; give 512");
  bad = good, bad.data = (char *)ids + 4;
  expect_refusal(instance, bad, none, "not aligned");
  bad = own_output, bad.data = result, bad.bytes = 4;
  expect_refusal(instance, good, bad, "output 'y' has 4 bytes");
  bad.bytes = sizeof result;
  assert(model_run(instance, &good, 1, &bad, 1) == 0 && bad.data == result && result[63] == 10);
}

int main(int argc, char **argv) {
  if (argc > 1 && !strcmp(argv[1], "cores")) return printf("%d\n", usable_cores()) < 0;
  if (argc > 1) return printf("%d\n", find_big_cores(&(cpu_set_t){0})) < 0;
  assert(crc32_of((const unsigned char *)"123456789", 9) == 0xcbf43926);
  assert(!model_create(1) && strstr(model_last_error(), "damaged")); /* nothing has sealed it */
  assert(!open_instance(-1, the_program.weights));
  assert(check_instructions(" future ") == -1 && strstr(model_last_error(), "(future)"));
  for (int threads = 1; threads <= 3; threads++) {
    model *instance = open_instance(threads, the_program.weights);
    make_wrong_calls(instance);
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) assert(!pthread_create(&callers[i], NULL, call_often, instance));
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    usleep(20000); /* until the pools sleep */
    call_once(instance, 1);
    model_destroy(instance);
  }
  return puts("passed") < 0;
}
