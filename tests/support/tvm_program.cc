// Runs a model.so as a TVM module, with no Python.
//
//   program tuned/model.so  NAME DTYPE SHAPE FILE  [NAME DTYPE SHAPE FILE ...]
//   program tuned/model.so  image float32 1,3,224,224 image.bin
//
// Give the inputs in the order of "inputs" in plan.json. A FILE holds raw numbers, as NumPy's
// tofile writes them. Each output goes to output_N.bin, and its dtype and shape are printed.
// docs/serving.md has the command that compiles this for each TVM.

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#if __has_include(<tvm/ffi/extra/module.h>)  // TVM 0.27: a model runs in the Relax VM.

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

using namespace tvm::ffi;
using Inputs = std::vector<std::pair<std::string, Tensor>>;

struct AlignedMemory {  // TVM's kernels expect 64-byte alignment.
  void AllocData(DLTensor* t) { t->data = std::aligned_alloc(64, (GetDataSize(*t) / 64 + 1) * 64); }
  void FreeData(DLTensor* t) { std::free(t->data); }
};

Tensor allocate(const std::vector<int64_t>& shape, const std::string& dtype) {
  return Tensor::FromNDAlloc(AlignedMemory(), Shape(shape), StringToDLDataType(dtype), {kDLCPU, 0});
}

const DLTensor& fields(const Tensor& tensor) { return *tensor.GetDLTensorPtr(); }
std::string dtype_of(const Tensor& tensor) { return DLDataTypeToString(tensor.dtype()); }

void flatten(const Any& result, std::vector<Tensor>& outputs) {
  if (auto tuple = result.as<Array<Any>>()) {
    for (const Any& item : *tuple) flatten(item, outputs);
  } else {
    outputs.push_back(result.cast<Tensor>());
  }
}

std::vector<Tensor> run(const std::string& path, const Inputs& inputs) {
  // Outputs belong to the VM's allocator and may be the library's constants, so both must stay.
  static Module library = Module::LoadFromFile(path);
  static Module vm = library->GetFunction("vm_load_executable", true).value()().cast<Module>();
  constexpr int kPooledAllocator = 2;
  vm->GetFunction("vm_initialization").value()(int(kDLCPU), 0, kPooledAllocator);

  std::vector<AnyView> arguments;
  for (const auto& [name, tensor] : inputs) arguments.emplace_back(tensor);
  Any result;
  vm->GetFunction("main").value().CallPacked(arguments.data(), arguments.size(), &result);
  std::vector<Tensor> outputs;
  flatten(result, outputs);
  return outputs;
}

#else  // TVM 0.19: the graph executor, or the Relay VM for control flow and dynamic results.

#define DMLC_USE_LOGGING_LIBRARY <tvm/runtime/logging.h>
#include <tvm/runtime/container/adt.h>
#include <tvm/runtime/module.h>
#include <tvm/runtime/packed_func.h>

using namespace tvm::runtime;
using Tensor = NDArray;
using Inputs = std::vector<std::pair<std::string, Tensor>>;

constexpr DLDevice kCpu{kDLCPU, 0};

Tensor allocate(const std::vector<int64_t>& shape, const std::string& dtype) {
  return Tensor::Empty(shape, String2DLDataType(dtype), kCpu);
}

const DLTensor& fields(const Tensor& tensor) { return *tensor.operator->(); }
std::string dtype_of(const Tensor& tensor) { return DLDataType2String(tensor->dtype); }

void flatten(const ObjectRef& result, std::vector<Tensor>& outputs) {
  if (result.as<ADTObj>()) {
    ADT tuple = Downcast<ADT>(result);
    for (size_t i = 0; i < tuple.size(); ++i) flatten(tuple[i], outputs);
  } else {
    outputs.push_back(Downcast<Tensor>(result));
  }
}

std::vector<Tensor> run(const std::string& path, const Inputs& inputs) {
  Module library = Module::LoadFromFile(path);
  std::vector<Tensor> outputs;
  if (PackedFunc load_vm = library.GetFunction("vm_load_executable", true); load_vm != nullptr) {
    Module vm = load_vm();
    constexpr int kPooledAllocator = 2;
    vm.GetFunction("init")(int(kDLCPU), 0, kPooledAllocator);
    for (const auto& [name, tensor] : inputs) vm.GetFunction("set_one_input")("main", name, tensor);
    flatten(vm.GetFunction("invoke")("main"), outputs);
    return outputs;
  }
  Module executor = library.GetFunction("default", true)(kCpu);
  for (const auto& [name, tensor] : inputs) {
    int index = executor.GetFunction("get_input_index")(name);
    if (index < 0) throw std::runtime_error("the library reads no input called " + name);
    executor.GetFunction("set_input")(index, tensor);
  }
  executor.GetFunction("run")();
  int count = executor.GetFunction("get_num_outputs")();
  for (int i = 0; i < count; ++i) outputs.push_back(executor.GetFunction("get_output")(i));
  return outputs;
}

#endif

Tensor read_input(const std::string& dtype, const std::string& sizes, const std::string& path) {
  std::vector<int64_t> shape;
  std::istringstream text(sizes);
  for (std::string size; std::getline(text, size, ',');) shape.push_back(std::stoll(size));
  Tensor tensor = allocate(shape, dtype);
  std::ifstream file(path, std::ios::binary);
  file.read(static_cast<char*>(fields(tensor).data), GetDataSize(fields(tensor)));
  if (!file || file.peek() != EOF) throw std::runtime_error(path + " is not " + dtype + " " + sizes);
  return tensor;
}

void write_output(const Tensor& tensor, const std::string& path) {
  const DLTensor& t = fields(tensor);
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<char*>(t.data) + t.byte_offset, GetDataSize(t));
  if (!file.flush()) throw std::runtime_error("cannot write " + path);
  std::cout << path << ' ' << dtype_of(tensor) << ' ';
  for (int axis = 0; axis < t.ndim; ++axis) std::cout << (axis ? "," : "") << t.shape[axis];
  std::cout << '\n';
}

int main(int argc, char** argv) try {
  if (argc % 4 != 2) throw std::runtime_error("usage: program MODEL.so [NAME DTYPE SHAPE FILE]...");
  Inputs inputs;
  for (char** word = argv + 2; *word; word += 4) {
    inputs.emplace_back(word[0], read_input(word[1], word[2], word[3]));
  }
  std::string path = argv[1];
  if (path.find('/') == std::string::npos) path = "./" + path;  // or the system's folders are searched
  int count = 0;
  for (const Tensor& output : run(path, inputs)) {
    write_output(output, "output_" + std::to_string(count++) + ".bin");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
