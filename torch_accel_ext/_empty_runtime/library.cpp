// The translation unit of NVIDIA's functions that are written by hand. stubs.py
// writes another with the rest. files.cpp and children.cpp are two more.

#include "cudnn.cpp"
#include "devices.cpp"
#include "graphs.cpp" // It includes streams.cpp.
#include "kernels.cpp"
#include "mappings.cpp"
#include "matrices.cpp"
#include "memory.cpp"
#include "nccl.cpp"
#include "nvml.cpp"
#include "rnn.cpp"

namespace {

const char* cardsVariable() {
  return "TORCH_ACCEL_EXT_CUDA_CARDS";
}
int driverVersion() {
  return CUDART_VERSION;
}
int injectedError(const std::string&) {
  return 0;
}

} // namespace
