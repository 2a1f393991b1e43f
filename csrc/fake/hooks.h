// What ATen asks of an accelerator beside its guard.
#pragma once

#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>

#include <cstring>

#include "memory.h"

namespace torch_accel_ext::fake {

// Whether torch has started this type through our hooks, and so believes that
// it has started the real runtime.
template <DeviceType type>
inline std::atomic<bool> hasStarted{false};

// The table of methods of the wheel's own hooks, which is all that they are.
template <DeviceType type>
inline void* wheelsHooks = nullptr;

// These must have no data: see `Swapped`.
template <typename Interface, DeviceType type>
struct Hooks : Interface {
  void init() const {
    hasStarted<type> = true;
  }
  bool isBuilt() const {
    return true;
  }
  bool isAvailable() const {
    return deviceCount() > 0;
  }
  bool hasPrimaryContext(DeviceIndex) const {
    return true;
  }
  DeviceIndex deviceCount() const {
    return machineOf(type)->count;
  }
  DeviceIndex getCurrentDevice() const {
    return indexOn(machineOf(type), type);
  }
  DeviceIndex current_device() const {
    return getCurrentDevice();
  }
  std::string showConfig() const {
    return "  - Fake devices of torch_accel_ext\n";
  }
  bool isPinnedPtr(const void* data) const {
    return PinnedMemory::has(data);
  }
  c10::Allocator* getPinnedMemoryAllocator() const {
    return &pinnedMemory;
  }
  Device getDeviceFromPtr(void* data) const {
    const auto index = findAddress(*machineOf(type), data);
    if (index < 0) {
      fail("real tensor", type);
    }
    return {type, index};
  }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const {
    const auto machine = machineOf(type);
    return machine->cards[indexOn(machine, {type, index})].generator;
  }
  at::Generator getNewGenerator(DeviceIndex index) const {
    return newGenerator({type, index});
  }

  // Facts of the build. Only CUDA's interface has these, in some releases.
  long versionCuDNN() const {
    return wheels().versionCuDNN();
  }
  long versionRuntimeCuDNN() const {
    return wheels().versionRuntimeCuDNN();
  }
  long versionCUDART() const {
    return wheels().versionCUDART();
  }

 private:
  static const Interface& wheels() {
    return *std::launder(reinterpret_cast<Interface*>(&wheelsHooks<type>));
  }
};

struct CudaHooks final : Hooks<at::CUDAHooksInterface, DeviceType::CUDA> {
  bool hasCUDA() const {
    return isAvailable();
  }
  bool hasCuSOLVER() const {
    return true;
  }
  int64_t cuFFTGetPlanCacheSize(DeviceIndex) const {
    return 0;
  }
  void cuFFTClearPlanCache(DeviceIndex) const {}
  int getNumGPUs() const {
    return deviceCount();
  }
  void deviceSynchronize(DeviceIndex) const {}
};

struct XpuHooks final : Hooks<at::XPUHooksInterface, DeviceType::XPU> {
  bool hasXPU() const {
    return isAvailable();
  }
  DeviceIndex getNumGPUs() const {
    return deviceCount();
  }
  void deviceSynchronize(DeviceIndex) const {}
};

struct MpsHooks final : Hooks<at::MPSHooksInterface, DeviceType::MPS> {
  bool hasMPS() const {
    return isAvailable();
  }
  bool isOnMacOSorNewer(unsigned, unsigned) const {
    return true;
  }
  void deviceSynchronize() const {}
};

using SimulatedHooks =
    Hooks<at::PrivateUse1HooksInterface, DeviceType::PrivateUse1>;

// Context::init_ is private, and an explicit instantiation may name it.
using StartFlags =
    std::array<c10::once_flag, c10::COMPILE_TIME_MAX_DEVICE_TYPES>;
StartFlags& startFlags();
template <StartFlags at::Context::* member>
struct StartFlagsAccess {
  friend StartFlags& startFlags() {
    return at::globalContext().*member;
  }
};
template struct StartFlagsAccess<&at::Context::init_>;

// torch makes a type's hooks once, at import, and has no way to replace them.
// So the object stays, and gets the table of methods of ours. A type that is
// not shown gets the bare interface, which is what a build without it has.
template <typename Ours, typename Interface, DeviceType type>
class Swapped {
  static_assert(sizeof(Ours) == sizeof(void*));

 public:
  Swapped(const Interface& hooks, std::optional<DeviceType> shown)
      : hooks_(const_cast<Interface*>(&hooks)) {
    static const auto* const ours = new Ours();
    static const auto* const absent = new Interface();
    std::memcpy(&earlier_, hooks_, sizeof earlier_);
    wheelsHooks<type> = wheelsHooks<type> ? wheelsHooks<type> : earlier_;
    const void* model = shown == type ? ours : absent;
    std::memcpy(hooks_, model, sizeof earlier_);
    if (shown == type) {
      at::globalContext().lazyInitDevice(type);
    }
    hasStartedIt_ = hasStarted<type>.exchange(false);
  }
  ~Swapped() {
    std::memcpy(hooks_, &earlier_, sizeof earlier_);
    if (hasStartedIt_) {
      auto* flag = &startFlags()[static_cast<size_t>(type)];
      std::destroy_at(flag);
      new (flag) c10::once_flag();
    }
  }

 private:
  void* hooks_;
  void* earlier_ = nullptr;
  bool hasStartedIt_;
};

// All that makes one of the three types the accelerator, while it lives.
struct Shown {
  explicit Shown(std::optional<DeviceType> type)
      : cuda(at::detail::getCUDAHooks(), type),
        xpu(at::detail::getXPUHooks(), type),
        mps(at::detail::getMPSHooks(), type) {}
  Shown(const Shown&) = delete;
  ~Shown() {
    chooser() = earlierChooser;
  }

  // Attention calls this function, which asks the driver, past the dispatcher.
  // Without one, it uses plain operators.
  static void*& chooser() {
    auto* stub = &at::native::_fused_sdp_choice_stub;
    return reinterpret_cast<at::native::DispatchStubImpl*>(stub)
        ->cuda_dispatch_ptr;
  }

  Swapped<CudaHooks, at::CUDAHooksInterface, DeviceType::CUDA> cuda;
  Swapped<XpuHooks, at::XPUHooksInterface, DeviceType::XPU> xpu;
  Swapped<MpsHooks, at::MPSHooksInterface, DeviceType::MPS> mps;
  void* earlierChooser = std::exchange(chooser(), nullptr);
};

} // namespace torch_accel_ext::fake
