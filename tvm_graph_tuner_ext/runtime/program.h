/* What a generated Program gives to the runtime, and the steps that it is made of. */
#ifndef TVM_GRAPH_TUNER_PROGRAM_H
#define TVM_GRAPH_TUNER_PROGRAM_H

#include "model.h"

enum place { IN_ARENA, IN_WEIGHTS, IN_CALLER };
enum kind { SIGNED = 0, UNSIGNED = 1, FLOATING = 2 }; /* as DLPack numbers them */

/* It holds no pointer, so that it lies in memory that a seal covers. */
struct operand {
  uint8_t place;
  uint8_t kind;
  uint8_t bits;
  uint8_t rank;
  uint32_t shape;  /* where its sizes start in the program's */
  uint32_t tensor; /* which of the caller's it lies in: the inputs, then the outputs */
  uint64_t offset;
};

/* One call of the model. */
struct run {
  char *arena;
  const char *weights;
  void *const *tensors;
  double *seconds; /* for the time of the whole run, then of each call in it; or NULL */
};

struct program {
  model_description description;
  const int64_t *sizes;
  uint64_t arena_bytes;
  const char *weights;
  int (*run)(const struct run *);
};

extern const struct program the_program;

/* A function that TVM compiled. Its true type depends on the TVM. */
typedef void compiled(void);

/* Those that give an int give 0, or -1 with the thread's error set. */
int step_call(const struct run *run, int number, compiled *function, const struct operand *operands,
              int count);
void step_copy(const struct run *run, const struct operand *from_and_to);
int step_check_divisors(const struct run *run, const struct operand *divisors, const char *subject);
/* Each `period` indices in a row point into one axis. The `count` axes take turns. */
int step_check_indices(const struct run *run, const struct operand *indices, const int64_t *axes,
                       int count, int64_t period, const char *subject);
_Bool step_is_true(const struct run *run, const struct operand *condition);

#endif
