// Asks NVIDIA's driver library, found at run time: no toolkit is needed to
// build. _backends/cuda_driver.py asks the same where this cannot be loaded.
#pragma once

#include <array>
#include <cstddef>
#include <string>

namespace torch_accel_ext {

struct CudaDevice {
  std::string name;            // Not always UTF-8.
  std::array<char, 16> uuid{}; // Under MIG, the instance's.
  std::array<char, 16> cardUuid{};
  std::string pciBusId; // Empty if the driver cannot say.
  size_t totalMemory = 0;
  int major = 0;
  int minor = 0;
};

// The driver must have started. Creates no context. Throws std::runtime_error.
CudaDevice describeCudaDevice(int index);

} // namespace torch_accel_ext
