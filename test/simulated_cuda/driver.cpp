// Plays libcudart, libcuda and NVML, so that a stock CUDA wheel of torch runs
// its real guard and property code on a machine without a GPU. The cards and
// the driver's habits are the empty runtime's. This file adds faults, such as
// that a fork of a process whose start failed crashes in cuInit. It has no
// kernels, so a test that launches one fails.
//
// __init__.py describes the environment variables that configure it.

#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>

#include "../../torch_accel_ext/_empty_runtime/devices.cpp"
#include "../../torch_accel_ext/_empty_runtime/nvml.cpp"
#include "../../torch_accel_ext/_empty_runtime/streams.cpp"

namespace {

std::atomic<int> queries{0};

const char* cardsVariable() {
  return "SIMULATED_CUDA_GPUS";
}

int driverVersion() {
  const auto fault = env("SIMULATED_CUDA_FAULT");
  const int major = CUDART_VERSION / 1000 * 1000;
  return fault == "outdated" ? major - 1000 + 20
         : fault == "behind" ? major
                             : CUDART_VERSION;
}

int misbehaveAtStart(const std::string& fault) {
  if (fault == "hang") {
    sleep(600);
  } else if (fault == "slow") {
    sleep(1);
  } else if (fault == "crash") {
    std::fputs("simulated driver fault\n", stderr);
    std::abort();
  } else if (fault == "noise") {
    std::printf("{\"driver\": \xff chatter");
    std::fflush(stdout);
    std::atexit([] { std::puts("[] goodbye"); });
  }
  return std::atoi(fault.c_str());
}

int injectedError(const std::string& step) {
  // Each call of the runtime passes these two. To search the environment would
  // make its time depend on the number of variables.
  if (step == "cuInit") {
    const bool crashes = forked && started && (startError || visible.empty());
    return crashes ? std::raise(SIGSEGV) : 0;
  } else if (step == "runtime") {
    static const bool isOutdated = env("SIMULATED_CUDA_FAULT") == "outdated";
    return isOutdated ? cudaErrorInsufficientDriver : 0;
  }
  const auto fault = env("SIMULATED_CUDA_FAULT");
  if (step == "start") {
    std::ofstream(env("SIMULATED_CUDA_LOG"), std::ios::app) << getpid() << '\n';
    return misbehaveAtStart(fault);
  } else if (step == "cuDeviceGetName") {
    ++queries;
  } else if (step == "cuDeviceGetUuid_v2" && fault == "old") {
    return kNotSupported;
  } else if (step == "cuDeviceGetPCIBusId") {
    return fault == "no-pci" ? kNotSupported : fault == "pci-error" ? 999 : 0;
  }
  return 0;
}

} // namespace

extern "C" {

// What the tests observe.

int simulatedStarted() {
  return started;
}
int simulatedContexts() {
  return std::count(hasContext.begin(), hasContext.end(), true);
}
int simulatedQueries() {
  return queries;
}

// PyTorch's tests begin by copying a tensor in. Unlike the empty runtime's,
// this memory holds all that is written to it.

cudaError_t cudaGetLastError() {
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = std::malloc(bytes);
  return cudaSetDevice(current);
}
cudaError_t cudaFree(void* memory) {
  std::free(memory);
  return cudaSetDevice(current);
}
cudaError_t cudaMemcpyAsync(
    void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void*) {
  *out = {};
  return cudaSuccess;
}

} // extern "C"
