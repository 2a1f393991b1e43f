// Plays libcudart, libcuda and NVML, so that a stock CUDA wheel of torch runs
// its real guard and property code on a machine without a GPU. It keeps the
// real driver's awkward habits: the mask is read once, CUDA orders devices
// fastest first while NVML uses PCI order, nothing works after a fork, and a
// fork of a process whose start failed crashes in cuInit.
//
// __init__.py describes the environment variables that configure it.

#include <cuda_runtime_api.h>
#include <unistd.h>
#ifndef _WIN32
#include <dlfcn.h>
#endif

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {

// CUresult and cudaError_t agree on these values.
constexpr int kNotInitialized = 3;
constexpr int kNoDevice = 100;
constexpr int kInvalidDevice = 101;
constexpr int kNotSupported = 801;

constexpr int kDefaultSharedMemory = 48 * 1024;

struct Gpu {
  std::string name, card, instance, pci;
  size_t memory;
  int major, minor, units, sharedMemory, l2Cache, integrated;
};

std::string env(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    parts.push_back(part);
  }
  return parts;
}

std::vector<Gpu> installed() {
  std::vector<Gpu> gpus;
  for (const auto& record : split(env("SIMULATED_CUDA_GPUS"), '^')) {
    const auto f = split(record, '|');
    gpus.push_back(
        {f[0],
         f[1],
         f[2],
         f[3],
         std::stoull(f[4]),
         std::stoi(f[5]),
         std::stoi(f[6]),
         std::stoi(f[7]),
         std::stoi(f[8]),
         std::stoi(f[9]),
         std::stoi(f[10])});
  }
  std::stable_sort(
      gpus.begin(), gpus.end(), [](auto& a, auto& b) { return a.pci < b.pci; });
  return gpus;
}

std::vector<Gpu> applyMask(std::vector<Gpu> gpus) {
  if (env("CUDA_DEVICE_ORDER") != "PCI_BUS_ID") {
    std::stable_sort(gpus.begin(), gpus.end(), [](auto& a, auto& b) {
      return a.major > b.major;
    });
  }
  if (!std::getenv("CUDA_VISIBLE_DEVICES")) {
    return gpus;
  }
  std::vector<Gpu> chosen;
  for (const auto& entry : split(env("CUDA_VISIBLE_DEVICES"), ',')) {
    std::vector<Gpu> matches;
    for (size_t i = 0; i < gpus.size(); ++i) {
      const bool prefix = entry.size() > 4 &&
                          (("GPU-" + gpus[i].card).rfind(entry, 0) == 0 ||
                           ("MIG-" + gpus[i].instance).rfind(entry, 0) == 0);
      if (prefix || entry == std::to_string(i)) {
        matches.push_back(gpus[i]);
      }
    }
    if (matches.size() != 1) {
      break; // An invalid entry hides itself and all that follow.
    }
    chosen.push_back(matches[0]);
  }
  return chosen;
}

std::vector<Gpu> visible;
std::atomic<bool> started{false};
std::atomic<bool> forked{false};
std::atomic<int> queries{0};
std::atomic<uint64_t> contexts{0};
std::atomic<int> runtimeError{0};
int startError = 0;
thread_local int current = 0;

void misbehave(const std::string& fault) {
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
  } else if (!fault.empty() && std::isdigit(fault[0])) {
    startError = std::stoi(fault);
  }
}

int status() {
  if (!started || forked) {
    return kNotInitialized;
  }
  return startError ? startError : visible.empty() ? kNoDevice : 0;
}

int start() {
  static std::once_flag once;
  if (forked && started && (startError || visible.empty())) {
    std::raise(SIGSEGV);
  }
  if (!started && !forked) {
    std::call_once(once, [] {
#ifndef _WIN32
      pthread_atfork(nullptr, nullptr, [] { forked = true; });
#endif
      std::ofstream(env("SIMULATED_CUDA_LOG"), std::ios::app)
          << getpid() << '\n';
      misbehave(env("SIMULATED_CUDA_FAULT"));
      visible = applyMask(installed());
      started = true;
    });
  }
  return status();
}

// The runtime starts the driver by itself, and does not retry after a failure.
// The driver API wants cuInit first.
template <typename Action>
cudaError_t runtime(Action action) {
  int error = runtimeError ? runtimeError.load() : start();
  if (!error && env("SIMULATED_CUDA_FAULT") == "outdated") {
    error = cudaErrorInsufficientDriver;
  }
  if (error) {
    runtimeError = error;
  }
  return static_cast<cudaError_t>(error ? error : action());
}

template <typename Action>
int withGpu(int index, Action action) {
  if (const int error = status()) {
    return error;
  }
  if (index < 0 || index >= static_cast<int>(visible.size())) {
    return kInvalidDevice;
  }
  action(visible[index]);
  return 0;
}

void writeUuid(std::string text, char* out) {
  text.erase(std::remove(text.begin(), text.end(), '-'), text.end());
  for (int i = 0; i < 16; ++i) {
    out[i] = static_cast<char>(std::stoi(text.substr(2 * i, 2), nullptr, 16));
  }
}

} // namespace

extern "C" {

// What the tests observe.

int simulatedStarted() {
  return started;
}
int simulatedContexts() {
  return __builtin_popcountll(contexts);
}
int simulatedQueries() {
  return queries;
}

// libcuda

int cuInit(unsigned) {
  return start();
}
int cuDriverGetVersion(int* version) {
  const auto fault = env("SIMULATED_CUDA_FAULT");
  const int major = CUDART_VERSION / 1000 * 1000;
  *version = fault == "outdated" ? major - 1000 + 20
             : fault == "behind" ? major
                                 : CUDART_VERSION;
  return 0;
}
int cuGetErrorString(int error, const char** text) {
  *text = cudaGetErrorString(static_cast<cudaError_t>(error));
  return 0;
}
int cuDeviceGetCount(int* count) {
  if (status()) {
    return kNotInitialized; // Also after a failed cuInit.
  }
  *count = visible.size();
  return 0;
}
int cuDeviceGet(int* device, int index) {
  return withGpu(index, [&](auto&) { *device = index; });
}
int cuDeviceGetName(char* name, int size, int device) {
  ++queries;
  return withGpu(device, [&](auto& gpu) {
    std::snprintf(name, size, "%s", gpu.name.c_str());
  });
}
int cuDeviceGetUuid(char* uuid, int device) {
  return withGpu(device, [&](auto& gpu) { writeUuid(gpu.card, uuid); });
}
int cuDeviceGetUuid_v2(char* uuid, int device) {
  if (env("SIMULATED_CUDA_FAULT") == "old") {
    return kNotSupported;
  }
  return withGpu(device, [&](auto& gpu) {
    writeUuid(gpu.instance.empty() ? gpu.card : gpu.instance, uuid);
  });
}
int cuDeviceGetPCIBusId(char* address, int size, int device) {
  if (env("SIMULATED_CUDA_FAULT") == "no-pci") {
    return kNotSupported;
  }
  if (env("SIMULATED_CUDA_FAULT") == "pci-error") {
    return 999;
  }
  return withGpu(device, [&](auto& gpu) {
    std::snprintf(address, size, "%s", gpu.pci.c_str());
    std::transform(address, address + gpu.pci.size(), address, ::toupper);
  });
}
int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  return withGpu(device, [&](auto& gpu) { *bytes = gpu.memory; });
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return withGpu(device, [&](auto& gpu) {
    *value = std::map<int, int>{
        {cudaDevAttrComputeCapabilityMajor, gpu.major},
        {cudaDevAttrComputeCapabilityMinor, gpu.minor},
        {cudaDevAttrMultiProcessorCount, gpu.units},
        {cudaDevAttrWarpSize, 32},
        {cudaDevAttrMaxSharedMemoryPerBlock, kDefaultSharedMemory},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.sharedMemory},
        {cudaDevAttrL2CacheSize, gpu.l2Cache},
        {cudaDevAttrIntegrated, gpu.integrated}}[attribute];
  });
}
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = contexts >> device & 1;
  return 0;
}

// libcudart

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return runtime([&] { return cuDeviceGetCount(count); });
}
cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return runtime([] { return 0; });
}
cudaError_t cudaSetDevice(int device) {
  return runtime([&] {
    return withGpu(device, [&](auto&) {
      current = device;
      contexts |= uint64_t{1} << device;
    });
  });
}
// CUDA 12's header renames this to cudaGetDeviceProperties_v2.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  return runtime([&] {
    return withGpu(device, [&](auto& gpu) {
      *prop = {};
      cuDeviceGetName(prop->name, sizeof(prop->name), device);
      writeUuid(gpu.card, prop->uuid.bytes);
      prop->totalGlobalMem = gpu.memory;
      prop->major = gpu.major;
      prop->minor = gpu.minor;
      prop->multiProcessorCount = gpu.units;
      prop->sharedMemPerBlock = kDefaultSharedMemory;
      prop->sharedMemPerBlockOptin = gpu.sharedMemory;
      prop->l2CacheSize = gpu.l2Cache;
      prop->integrated = gpu.integrated;
      prop->warpSize = 32;
      prop->pciDomainID = std::stoi(gpu.pci, nullptr, 16);
      prop->pciBusID = std::stoi(gpu.pci.substr(5), nullptr, 16);
      prop->pciDeviceID = std::stoi(gpu.pci.substr(8), nullptr, 16);
    });
  });
}
cudaError_t cudaDriverGetVersion(int* version) {
  return static_cast<cudaError_t>(cuDriverGetVersion(version));
}
cudaError_t cudaGetLastError() {
  return cudaSuccess;
}
const char* cudaGetErrorString(cudaError_t error) {
  switch (static_cast<int>(error)) {
    case kNotInitialized:
      return "initialization error";
    case kNoDevice:
      return "no CUDA-capable device is detected";
    case kInvalidDevice:
      return "invalid device ordinal";
    default:
      return "simulated failure";
  }
}
#ifndef _WIN32
cudaError_t cudaGetDriverEntryPointByVersion(
    const char* symbol,
    void** function,
    unsigned,
    unsigned long long,
    cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, symbol);
  if (result) {
    *result = *function ? cudaDriverEntryPointSuccess
                        : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPoint(
    const char* symbol,
    void** function,
    unsigned long long flags,
    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(symbol, function, 0, flags, result);
}
#endif
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* out) {
  *out = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
#if CUDART_VERSION >= 13000 // CUDA 12 gives it another name and signature.
cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream,
    cudaStreamCaptureStatus* out,
    unsigned long long*,
    cudaGraph_t*,
    const cudaGraphNode_t**,
    const cudaGraphEdgeData**,
    size_t*) {
  return cudaStreamIsCapturing(stream, out);
}
#endif
cudaError_t cudaDeviceSynchronize() {
  return cudaSetDevice(current); // It creates a context too.
}
// PyTorch's tests begin by copying a tensor in, and by making streams.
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
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = reinterpret_cast<cudaStream_t>(new char);
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t) {
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void*) {
  *out = {};
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

// NVML, which ignores CUDA's mask and order.

int nvmlInit() {
  return 0;
}
int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = installed().size();
  return 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t* handle) {
  *handle = index + 1;
  return 0;
}
int nvmlDeviceGetUUID(uintptr_t handle, char* uuid, unsigned size) {
  std::snprintf(uuid, size, "GPU-%s", installed()[handle - 1].card.c_str());
  return 0;
}

} // extern "C"
