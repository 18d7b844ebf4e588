/* Written by tvm-graph-tuner: the C interface of model.so, which needs only libc and libm.
 *
 * Link with the library, or open it with dlopen and look up `model_functions`, which is how one
 * process uses several models. Any number of threads may call one model at once.
 */
#ifndef TVM_GRAPH_TUNER_MODEL_H
#define TVM_GRAPH_TUNER_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MODEL_API_VERSION 1
#define MODEL_MAX_RANK 16
#define MODEL_OPEN (-1) /* in a description: a size that a call's shapes or values decide */

/* Its elements lie in row-major order with no gaps, aligned as their type is. */
typedef struct model_tensor {
  const char *name; /* in UTF-8. In a call, NULL stands for the model's tensor at that position */
  const char *type; /* as NumPy names it: "float32", "int64", "uint8", "bool" and so on */
  int rank;
  int64_t shape[MODEL_MAX_RANK];
  void *data;
  size_t bytes;
  /* In a description: each open size's name or formula. Sizes of one name must be equal. */
  const char *size_names[MODEL_MAX_RANK];
} model_tensor;

typedef struct model_description {
  int input_count;
  const model_tensor *inputs; /* with no data, and 0 bytes if a size is open */
  int output_count;
  const model_tensor *outputs;
  int threads;              /* those that it was tuned for */
  const char *instructions; /* the sets that its code uses, as Linux names them, between spaces */
  /* For each output, the input whose memory it may take where the two have one shape, or -1.
   * Such a cache is then updated where it lies. */
  const int *caches;
} model_description;

typedef struct model model;

const model_description *model_describe(void);

/* Gives NULL if the library is damaged, or this CPU lacks one of its instructions.
 * With 0 threads, a call runs on as many as it was tuned for and this process may use. */
model *model_create(int threads);

/* Those that one call runs on. */
int model_threads(const model *instance);

/* From now on the random ops draw as they did after any other call of this with that seed. */
void model_seed(model *instance, uint64_t seed);

/* Gives 0, or -1 if the call failed. The next call works either way.
 *
 * Give every input and every output, in any order. Inputs are read where they lie.
 * An output needs only its name. If its `data` is NULL, it gets memory that the caller must free().
 * Otherwise `bytes` tells the room at `data`, which must overlap no other tensor but its cache.
 * The call sets each output's name, type, rank, shape and bytes. */
int model_run(model *instance, const model_tensor *inputs, int input_count, model_tensor *outputs,
              int output_count);

/* Why this thread's last failed call failed. */
const char *model_last_error(void);

/* No call may be under way. Destroy every instance before dlclose. */
void model_destroy(model *instance);

typedef struct model_api {
  int version; /* the MODEL_API_VERSION of the library */
  const model_description *(*describe)(void);
  model *(*create)(int);
  int (*threads)(const model *);
  int (*run)(model *, const model_tensor *, int, model_tensor *, int);
  const char *(*last_error)(void);
  void (*destroy)(model *);
  void (*seed)(model *, uint64_t);
} model_api;

extern const model_api model_functions;

#ifdef __cplusplus
}
#endif

#endif
