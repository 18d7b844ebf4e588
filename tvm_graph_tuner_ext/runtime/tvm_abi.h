/* The few types through which TVM's compiled functions are called, and call back. */
#include <stdint.h>

enum { DEVICE_CPU = 1 };

/* DLPack's DLTensor. */
struct dl_tensor {
  void *data;
  int32_t device_type;
  int32_t device_id;
  int32_t rank;
  uint8_t kind;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *shape;
  const int64_t *strides;
  uint64_t byte_offset;
};

/* What each task of a parallel loop is told. */
struct task_group {
  void *barrier;
  int32_t count;
};

typedef int parallel_task(int number, struct task_group *group, void *closure);

enum { IS_TENSOR_POINTER = 7 };

#ifdef TVM_FFI

enum { IS_TENSOR_OBJECT = 70, OBJECT_HEADER_BYTES = 24 };

struct tvm_value {
  int32_t type;
  uint32_t padding;
  union {
    void *pointer;
    int64_t integer;
  };
};

typedef int tvm_function(void *self, struct tvm_value *arguments, int32_t count,
                         struct tvm_value *result);

#else

enum { IS_TENSOR_OBJECT = 13 };

struct tvm_value {
  union {
    void *pointer;
    int64_t integer;
  };
};

typedef int tvm_function(struct tvm_value *arguments, int32_t *types, int32_t count,
                         struct tvm_value *result, int32_t *result_type, void *resource);

#endif
