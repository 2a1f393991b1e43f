#include "cuda_driver.h"

#include <dlfcn.h>

#include <memory>
#include <stdexcept>

namespace torch_accel_ext {
namespace {

// From CUdevice_attribute.
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;

class Driver {
 public:
  Driver() : handle_(dlopen("libcuda.so.1", RTLD_LAZY)) {
    if (!handle_) {
      throw std::runtime_error(
          std::string("cannot load the NVIDIA driver: ") + dlerror());
    }
  }

  // Returns the CUresult. The argument types must be the function's own.
  template <typename... Args>
  int attempt(const std::string& function, Args... args) const {
    void* address = dlsym(handle_.get(), function.c_str());
    if (!address) {
      throw std::runtime_error("the NVIDIA driver has no " + function);
    }
    return reinterpret_cast<int (*)(Args...)>(address)(args...);
  }

  template <typename... Args>
  void call(const std::string& function, Args... args) const {
    if (const int error = attempt(function, args...)) {
      const char* text = nullptr;
      attempt("cuGetErrorString", error, &text);
      throw std::runtime_error(
          function + " failed: " + (text ? text : "unknown error") +
          " (CUDA error " + std::to_string(error) + ")");
    }
  }

 private:
  struct Close {
    void operator()(void* handle) const {
      dlclose(handle);
    }
  };
  std::unique_ptr<void, Close> handle_;
};

} // namespace

CudaDevice describeCudaDevice(int index) {
  const Driver driver;
  int device = 0;
  driver.call("cuDeviceGet", &device, index);

  CudaDevice out;
  constexpr int kLength = 256;
  char name[kLength + 1] = {};
  driver.call("cuDeviceGetName", name, kLength, device);
  out.name = name;
  char address[kLength + 1] = {};
  if (driver.attempt("cuDeviceGetPCIBusId", address, kLength, device) == 0) {
    out.pciBusId = address;
  }
  driver.call("cuDeviceGetUuid_v2", out.uuid.data(), device);
  driver.call("cuDeviceGetUuid", out.cardUuid.data(), device);
  driver.call("cuDeviceTotalMem_v2", &out.totalMemory, device);
  driver.call(
      "cuDeviceGetAttribute", &out.major, kComputeCapabilityMajor, device);
  driver.call(
      "cuDeviceGetAttribute", &out.minor, kComputeCapabilityMinor, device);
  return out;
}

} // namespace torch_accel_ext
