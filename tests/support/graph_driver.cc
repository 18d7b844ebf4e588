// graph_driver MODEL.so FOLDER: runs a Relay model with the graph executor of TVM 0.19.
// Each line of stdin, "DTYPE SIZE...", stands for FOLDER/inN; stdout describes FOLDER/outN likewise.
#include <tvm/runtime/c_runtime_api.h>

#include <fstream>
#include <iostream>
#include <string>

void check(int status) {
  if (status == 0) return;
  std::cerr << TVMGetLastError();
  exit(1);
}

TVMValue call(TVMModuleHandle module, const char* name, TVMValue argument = {}, int type = -1) {
  TVMFunctionHandle function;
  TVMValue result;
  int result_type;
  check(TVMModGetFunction(module, name, true, &function));
  check(TVMFuncCall(function, &argument, &type, type >= 0, &result, &result_type));
  return result;
}

DLTensor* tensor(TVMModuleHandle executor, const char* getter, int64_t index) {
  return static_cast<DLTensor*>(call(executor, getter, {.v_int64 = index}, kTVMArgInt).v_handle);
}

size_t bytes(const DLTensor* t) {
  size_t size = (t->dtype.bits + 7) / 8;
  for (int axis = 0; axis < t->ndim; ++axis) size *= t->shape[axis];
  return size;
}

int main(int, char** argv) {
  std::string folder = argv[2], line;
  TVMModuleHandle library;
  check(TVMModLoadFromFile(argv[1], "so", &library));
  TVMModuleHandle executor = call(library, "default", {.v_device = {kDLCPU, 0}}, kDLDevice).v_handle;
  for (int i = 0; std::getline(std::cin, line); ++i) {
    DLTensor* t = tensor(executor, "get_input", i);
    std::ifstream(folder + "/in" + std::to_string(i), std::ios::binary)
        .read(static_cast<char*>(t->data), bytes(t));
  }
  call(executor, "run");
  const char* kinds[] = {"int", "uint", "float"};  // by DLDataTypeCode
  for (int i = 0; i < call(executor, "get_num_outputs").v_int64; ++i) {
    DLTensor* t = tensor(executor, "get_output", i);
    std::ofstream(folder + "/out" + std::to_string(i), std::ios::binary)
        .write(static_cast<char*>(t->data), bytes(t));
    std::cout << kinds[t->dtype.code] << int(t->dtype.bits);
    for (int axis = 0; axis < t->ndim; ++axis) std::cout << ' ' << t->shape[axis];
    std::cout << '\n';
  }
}
