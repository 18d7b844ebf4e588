/* What a generated Program gives to the runtime, and the steps that it is made of. */
#ifndef TVM_GRAPH_TUNER_PROGRAM_H
#define TVM_GRAPH_TUNER_PROGRAM_H

#include "model.h"

enum place { IN_ARENA, IN_WEIGHTS, IN_CALLER, IN_SLOT };
enum kind { SIGNED = 0, UNSIGNED = 1, FLOATING = 2 }; /* as DLPack numbers them */

/* A program's sizes and offsets stand in one table, and `entry` is a place in it. The open sizes
 * come first. */
typedef uint32_t entry;

enum operation { NO_MORE, COPY, SUM, PRODUCT, QUOTIENT, MINIMUM, MAXIMUM, BROADCAST };

struct formula {
  uint32_t operation;
  entry result, left, right;
};

struct open_size {
  const char *name;
  int input; /* the first that has it, along that axis; or -1 if a step defines it */
  int axis;
  int formulas; /* where those begin that wait for such a step */
};

struct requirement {
  const char *reason;
  entry gap;     /* a call is refused unless this is 0 */
  entry symbols; /* where the numbers of the open sizes that it depends on start */
  int count;
};

/* It holds no pointer, so that it lies in memory that a seal covers. */
struct operand {
  uint8_t place;
  uint8_t kind;
  uint8_t bits;
  uint8_t rank;
  entry shape;     /* its first size */
  uint32_t tensor; /* its slot, or which of the caller's it lies in: the inputs, then the outputs */
  entry offset;
};

/* One call of the model. */
struct run {
  int64_t *sizes;
  char *arena;
  struct region *slots;
  const char *weights;
  void *const *tensors;
  struct rival *rivals; /* one for each call, while a search times other kernels; or NULL */
  double *seconds; /* for the time of the whole run, then of each call in it; or NULL */
  uint64_t entropy[2]; /* the seed, and how many calls came before */
};

struct program {
  model_description description;
  const struct operand *ends; /* the inputs, then the outputs */
  const int64_t *constants;   /* the table, with 0 for what the formulas give */
  int size_count;
  const struct formula *formulas;
  const struct open_size *open_sizes;
  int open_size_count; /* of those that the caller chooses */
  int measured_count;  /* of the others, which follow them */
  int slot_count;
  _Bool has_late_outputs; /* only a run tells their sizes, so they lie in its own memory */
  const struct requirement *requirements; /* until one has no reason */
  _Bool is_random;
  entry arena_bytes;
  const char *weights;
  int (*run)(const struct run *);
};

extern const struct program the_program;

/* A function that TVM compiled. Its true type depends on the TVM. */
typedef void compiled(void);
/* A generated function, which does one of some equal parts of its work. */
typedef void loop(void *const *tensors, const int64_t *sizes, int part, int parts);

/* Those that give an int give 0, or -1 with the thread's error set. */
/* `work` is in floating-point operations. With little, the call runs on one thread. */
int step_call(const struct run *run, int number, compiled *function, const struct operand *operands,
              int count, int64_t work);
/* `work` is about how many elements it visits, or 0 if threads cannot share them. */
int step_loop(const struct run *run, int number, loop *function, const struct operand *operands,
              int count, const int64_t *sizes, int64_t work);
void step_copy(const struct run *run, const struct operand *from_and_to);
int step_check_divisors(const struct run *run, const struct operand *divisors, const char *subject);
/* Each `period` indices in a row point into one axis. The `count` axes take turns. */
int step_check_indices(const struct run *run, const struct operand *indices, const int64_t *axes,
                       int count, int64_t period, const char *subject);
int64_t step_integer(const struct run *run, const struct operand *scalar);
/* Counts a loop's step, and tells whether another follows. */
_Bool step_goes_on(const struct run *run, const struct operand *counter_and_condition, int64_t trips);
int step_append(const struct run *run, const struct operand *row_stack_and_counter, _Bool grows);
int step_reserve(const struct run *run, const struct operand *tensor);
void step_draw(const struct run *run, const struct operand *entropy);
int step_define(const struct run *run, entry size, int64_t value, const char *subject);
int step_require(const struct run *run, const struct requirement *need);

#endif
