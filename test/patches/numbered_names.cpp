// Goes on top of the simulated driver, and numbers the name in each answer of
// the CUDA runtime. That shows whose query a name came from.

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdio>
#include <string>

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  static const auto next = reinterpret_cast<decltype(&cudaGetDeviceProperties)>(
      dlsym(RTLD_NEXT, __func__));
  static int calls = 0;
  const cudaError_t error = next(properties, device);
  if (error == cudaSuccess) {
    const std::string name = properties->name;
    std::snprintf(
        properties->name,
        sizeof(properties->name),
        "%.200s #%d",
        name.c_str(),
        ++calls);
  }
  return error;
}
