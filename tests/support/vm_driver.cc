// vm_driver MODEL.so FOLDER: runs a Relax model's main with the virtual machine.
// Each line of stdin, "DTYPE SIZE...", describes FOLDER/inN; stdout describes FOLDER/outN likewise.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <fstream>
#include <iostream>
#include <sstream>
#include <vector>

using namespace tvm::ffi;

struct Aligned {
  void AllocData(DLTensor* t) { t->data = aligned_alloc(64, GetDataSize(*t) / 64 * 64 + 64); }
  void FreeData(DLTensor* t) { free(t->data); }
};

void write_outputs(const Any& value, const std::string& folder, int& count) {
  if (auto tuple = value.as<Array<Any>>()) {
    for (const Any& item : *tuple) write_outputs(item, folder, count);
    return;
  }
  Tensor tensor = value.cast<Tensor>();
  std::ofstream(folder + "/out" + std::to_string(count++), std::ios::binary)
      .write(static_cast<char*>(tensor.data_ptr()), GetDataSize(tensor));
  std::cout << DLDataTypeToString(tensor.dtype());
  for (int64_t size : tensor.shape()) std::cout << ' ' << size;
  std::cout << '\n';
}

int main(int, char** argv) {
  std::string folder = argv[2], line, dtype;
  std::vector<Tensor> inputs;
  while (std::getline(std::cin, line)) {
    std::istringstream words(line);
    std::vector<int64_t> shape;
    words >> dtype;
    for (int64_t size; words >> size;) shape.push_back(size);
    Tensor tensor = Tensor::FromNDAlloc(Aligned(), Shape(shape), StringToDLDataType(dtype), {kDLCPU, 0});
    std::ifstream(folder + "/in" + std::to_string(inputs.size()), std::ios::binary)
        .read(static_cast<char*>(tensor.data_ptr()), GetDataSize(tensor));
    inputs.push_back(tensor);
  }
  Module library = Module::LoadFromFile(argv[1]);
  Module vm = library->GetFunction("vm_load_executable", true).value()().cast<Module>();
  constexpr int kPooledAllocator = 2;
  vm->GetFunction("vm_initialization").value()(int(kDLCPU), 0, kPooledAllocator);
  std::vector<AnyView> arguments(inputs.begin(), inputs.end());
  Any result;
  vm->GetFunction("main").value().CallPacked(arguments.data(), arguments.size(), &result);
  int count = 0;
  write_outputs(result, folder, count);
}
