/* Runs a tuned model on inputs from files, and writes each output to a file.
 *
 *   cc tutorials/run_model.c -o run_model -Ituned -ldl
 *   ./run_model tuned/model.so input_ids ids.bin 2,16
 *
 * A file holds a tensor's elements and nothing else, as NumPy's tofile writes them. Its shape
 * follows it, and is empty for a single number.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "model.h"

static void stop(const char *subject, const char *cause) {
  fprintf(stderr, "%s: %s\n", subject, cause);
  exit(1);
}

/* The model's own entry has the name and the type, and MODEL_OPEN for each size that a call chooses. */
static model_tensor read_input(const model_description *about, const char *name, const char *path,
                               char *sizes) {
  int i = 0;
  while (i < about->input_count && strcmp(about->inputs[i].name, name) != 0) i++;
  if (i == about->input_count) stop(name, "the model has no such input");
  model_tensor input = about->inputs[i];
  for (input.rank = 0; *sizes && input.rank < MODEL_MAX_RANK; sizes += *sizes == ',') {
    input.shape[input.rank++] = strtoll(sizes, &sizes, 10);
  }
  struct stat status;
  if (stat(path, &status) != 0) stop(path, "cannot find it");
  input.bytes = status.st_size;
  input.data = malloc(input.bytes + 1);
  FILE *file = fopen(path, "rb");
  if (!file || !input.data) stop(path, "cannot read it");
  if (fread(input.data, 1, input.bytes, file) != input.bytes) stop(path, "cannot read it");
  fclose(file);
  return input;
}

static void write_output(const model_tensor *output, int number) {
  char path[32];
  snprintf(path, sizeof path, "output_%d.bin", number);
  FILE *file = fopen(path, "wb");
  if (!file || fwrite(output->data, 1, output->bytes, file) != output->bytes || fclose(file)) {
    stop(path, "cannot write it");
  }
  printf("%s %s", path, output->type);
  for (int axis = 0; axis < output->rank; axis++) printf(" %lld", (long long)output->shape[axis]);
  printf("\n");
}

int main(int argc, char **argv) {
  if (argc % 3 != 2) stop("usage", "run_model LIBRARY [NAME FILE SHAPE]...");
  void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  const model_api *api = library ? (const model_api *)dlsym(library, "model_functions") : NULL;
  if (!api) stop(argv[1], dlerror());
  model *instance = api->create(0); /* on the threads that it was tuned for */
  if (!instance) stop(argv[1], api->last_error());
  const model_description *about = api->describe();

  int input_count = argc / 3;
  model_tensor *inputs = (model_tensor *)calloc(input_count + 1, sizeof(model_tensor));
  /* Outputs with no name come in the model's order, and those with no data are allocated. */
  model_tensor *outputs = (model_tensor *)calloc(about->output_count, sizeof(model_tensor));
  if (!inputs || !outputs) stop(argv[0], "out of memory");
  for (int i = 0; i < input_count; i++) {
    inputs[i] = read_input(about, argv[2 + 3 * i], argv[3 + 3 * i], argv[4 + 3 * i]);
  }

  if (api->run(instance, inputs, input_count, outputs, about->output_count) != 0) {
    stop(argv[1], api->last_error());
  }

  for (int i = 0; i < about->output_count; i++) {
    write_output(&outputs[i], i);
    free(outputs[i].data);
  }
  for (int i = 0; i < input_count; i++) free(inputs[i].data);
  free(inputs);
  free(outputs);
  api->destroy(instance);
  dlclose(library);
  return 0;
}
