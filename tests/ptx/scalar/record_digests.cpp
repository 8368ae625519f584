// Runs the test kernels on a GPU and prints "digest name" for each. See docs/numerics.md for the commands.
// Usage: record_digests [FILE], where FILE receives the raw outputs, for debugging a mismatch.
#include <cuda.h>

#include <fstream>
#include <iostream>
#include <stdexcept>

#include "kernels.h"

namespace {

using namespace lanecheck::scalar_tests;

void check_status(CUresult status) {
  const char* name = "unknown CUDA error";
  cuGetErrorName(status, &name);
  if (status != CUDA_SUCCESS) throw std::runtime_error(name);
}

std::vector<uint64_t> run_kernel(const TestKernel& kernel) {
  const std::vector<uint64_t> inputs = generate_inputs(kernel.input_types);
  std::vector<uint64_t> outputs(kernel.output_count * kThreadCount);
  const size_t input_bytes = inputs.size() * sizeof(uint64_t);
  const size_t output_bytes = outputs.size() * sizeof(uint64_t);

  CUmodule module = nullptr;
  CUfunction function = nullptr;
  CUdeviceptr device_inputs = 0;
  check_status(cuModuleLoadData(&module, kernel.ptx.c_str()));
  check_status(cuModuleGetFunction(&function, module, "test"));
  check_status(cuMemAlloc(&device_inputs, input_bytes + output_bytes));
  CUdeviceptr device_outputs = device_inputs + input_bytes;
  check_status(cuMemcpyHtoD(device_inputs, inputs.data(), input_bytes));
  check_status(cuMemsetD8(device_outputs, 0, output_bytes));
  void* arguments[] = {&device_inputs, &device_outputs};
  check_status(cuLaunchKernel(function, kThreadCount / kBlockSize, 1, 1, kBlockSize, 1, 1, 0, nullptr,
                              arguments, nullptr));
  check_status(cuMemcpyDtoH(outputs.data(), device_outputs, output_bytes));
  check_status(cuMemFree(device_inputs));
  check_status(cuModuleUnload(module));
  return outputs;
}

}  // namespace

int main(int argc, char** argv) try {
  CUcontext context = nullptr;
  check_status(cuInit(0));
  check_status(cuDevicePrimaryCtxRetain(&context, 0));
  check_status(cuCtxSetCurrent(context));
  std::ofstream raw_file;
  if (argc > 1) raw_file.open(argv[1], std::ios::binary);
  for (const auto generate_kernels : {generate_form_kernels, generate_random_programs}) {
    for (const TestKernel& kernel : generate_kernels()) {
      const std::vector<uint64_t> outputs = run_kernel(kernel);
      std::cout << compute_digest(outputs) << ' ' << kernel.name << '\n' << std::flush;
      raw_file.write(reinterpret_cast<const char*>(outputs.data()),
                     static_cast<std::streamsize>(outputs.size() * sizeof(uint64_t)));
    }
  }
} catch (const std::exception& error) {
  std::cerr << "record_digests: " << error.what() << '\n';
  return 1;
}
