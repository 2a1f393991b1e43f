// The cards of a made-up machine, and the state of its driver. It keeps the
// real driver's awkward habits: the mask is read once, CUDA orders devices
// fastest first while NVML uses PCI order, and nothing works after a fork.
//
// The tests' simulated driver shares this file, devices.cpp, streams.cpp and
// nvml.cpp, also on Windows. Only one translation unit of a library includes
// it, and its state has no linkage, so that only NVIDIA's names are exported.

#pragma once

#include <cuda_runtime_api.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {

// Each library defines these three.

// The environment variable that holds the cards.
const char* cardsVariable();
int driverVersion();
// An error that this step must return, or 0. The step is the name of a
// function, "start" for the first cuInit, or "runtime" for a call of libcudart.
int injectedError(const std::string& step);

// CUresult and cudaError_t agree on these values.
constexpr int kNotInitialized = cudaErrorInitializationError;
constexpr int kNoDevice = cudaErrorNoDevice;
constexpr int kInvalidDevice = cudaErrorInvalidDevice;
constexpr int kNotSupported = cudaErrorNotSupported;

// The keys are name, uuid, mig_uuid, pci, binary and the numbers of
// cudaDeviceProp.
struct Gpu {
  std::map<std::string, std::string> fields;

  std::string text(const char* key) const {
    const auto found = fields.find(key);
    return found == fields.end() ? "" : found->second;
  }
  size_t number(const char* key) const {
    return std::strtoull(text(key).c_str(), nullptr, 10);
  }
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

// The variable has ^ between cards, and | between a card's key=value pairs.
std::vector<Gpu> installed() {
  std::multimap<std::string, Gpu> byAddress;
  for (const auto& record : split(env(cardsVariable()), '^')) {
    Gpu gpu;
    for (const auto& pair : split(record, '|')) {
      const size_t sign = pair.find('=');
      gpu.fields[pair.substr(0, sign)] = pair.substr(sign + 1);
    }
    byAddress.emplace(gpu.text("pci"), gpu);
  }
  std::vector<Gpu> gpus;
  for (const auto& entry : byAddress) {
    gpus.push_back(entry.second);
  }
  return gpus;
}

std::vector<Gpu> applyMask(std::vector<Gpu> gpus) {
  if (env("CUDA_DEVICE_ORDER") != "PCI_BUS_ID") {
    std::stable_sort(gpus.begin(), gpus.end(), [](auto& a, auto& b) {
      return a.number("major") > b.number("major");
    });
  }
  if (!std::getenv("CUDA_VISIBLE_DEVICES")) {
    return gpus;
  }
  std::vector<Gpu> chosen;
  for (const auto& entry : split(env("CUDA_VISIBLE_DEVICES"), ',')) {
    std::vector<Gpu> matches;
    for (size_t i = 0; i < gpus.size(); ++i) {
      const bool prefix =
          entry.size() > 4 &&
          (("GPU-" + gpus[i].text("uuid")).rfind(entry, 0) == 0 ||
           ("MIG-" + gpus[i].text("mig_uuid")).rfind(entry, 0) == 0);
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

// More than c10's DeviceIndex can count.
constexpr int kMaxDevices = 128;

// Never destroyed, because torch's own destructors still call us.
auto& visible = *new std::vector<Gpu>;
std::array<std::atomic<bool>, kMaxDevices> hasContext{};
// How often the host would have waited for the card.
std::atomic<int> hostWaits{0};
std::atomic<bool> started{false};
std::atomic<bool> forked{false};
std::atomic<int> runtimeError{0};
int startError = 0;
thread_local int current = 0;

int status() {
  if (!started || forked) {
    return kNotInitialized;
  }
  return startError ? startError : visible.empty() ? kNoDevice : 0;
}

int start() {
  static std::once_flag once;
  if (const int error = injectedError("cuInit")) {
    return error;
  }
  if (!started && !forked) {
    std::call_once(once, [] {
#ifndef _WIN32
      pthread_atfork(nullptr, nullptr, [] { forked = true; });
#endif
      startError = injectedError("start");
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
  if (error || (error = injectedError("runtime"))) {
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

} // namespace
