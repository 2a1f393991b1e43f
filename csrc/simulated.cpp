// The backend behind testing.simulate. Its devices hold no tensors.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#include <array>
#include <atomic>

#include "core.h"

namespace torch_accel_ext {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kType = c10::DeviceType::PrivateUse1;

std::atomic<int> devices{0};
std::array<std::atomic<size_t>, 128> memory;
// Counts the calls of simulateDevices. A selection made earlier is void.
std::atomic<int> generation{0};
thread_local int selectedIn = 0;
thread_local DeviceIndex selected = 0;

// No work is ever queued, so each stream and event is always complete.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override {
    return kType;
  }
  DeviceIndex deviceCount() const noexcept override {
    return static_cast<DeviceIndex>(devices);
  }
  Device getDevice() const override {
    return {kType, selectedIn == generation ? selected : DeviceIndex{0}};
  }
  void setDevice(Device device) const override {
    TORCH_CHECK_VALUE(
        device.index() < devices,
        "cannot select ",
        device,
        ": the number of simulated devices is ",
        devices.load());
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index() && device.index() < devices) {
      selected = device.index();
      selectedIn = generation;
    }
  }
  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override {
    return getStream(device);
  }
  Stream getNewStream(Device device, int) const override {
    return getStream(device);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    return getStream(stream.device());
  }
  bool queryStream(const Stream&) const override {
    return true;
  }
  bool queryEvent(void*) const override {
    return true;
  }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag)
      const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

// No method here or below is marked `override`, because older releases of torch
// lack some of them.
struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const {
    return true;
  }
  bool isAvailable() const {
    return devices > 0;
  }
  bool hasPrimaryContext(DeviceIndex) const {
    return false;
  }
  // Pinning memory for these devices is a plain copy.
  c10::Allocator* getPinnedMemoryAllocator() const {
    return c10::GetCPUAllocator();
  }
};

// torch.accelerator has had memory statistics since 2.9.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 9
// Nothing is ever allocated, so each statistic is zero.
struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t) {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "simulated devices hold no tensors");
  }
  void copy_data(void*, const void*, size_t) const {}
  bool initialized() {
    return true;
  }
  void emptyCache(c10::MempoolId_t) {}
  void recordStream(const c10::DataPtr&, Stream) {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) {
    check(index);
    return {};
  }
  void resetAccumulatedStats(DeviceIndex) {}
  void resetPeakStats(DeviceIndex) {}
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) {
    check(index);
    return {memory[index], memory[index]};
  }
  static void check(DeviceIndex index) {
    TORCH_CHECK_VALUE(
        0 <= index && index < devices, "no simulated device ", int{index});
  }
};

void registerAllocator() {
  c10::SetAllocator(kType, new Allocator());
}
#else
void registerAllocator() {}
#endif

} // namespace

void simulateDevices(const std::vector<size_t>& memorySizes) {
  TORCH_CHECK(memorySizes.size() < memory.size(), "too many devices");
  if (generation == 0) {
    TORCH_CHECK(
        !c10::impl::hasDeviceGuardImpl(kType) &&
            !at::isPrivateUse1HooksRegistered(),
        "cannot simulate devices: another backend has taken PrivateUse1");
    at::RegisterPrivateUse1HooksInterface(new Hooks());
    c10::impl::DeviceGuardImplRegistrar(kType, new Guard());
    registerAllocator();
  }
  std::copy(memorySizes.begin(), memorySizes.end(), memory.begin());
  devices = static_cast<int>(memorySizes.size());
  ++generation;
}

} // namespace torch_accel_ext
