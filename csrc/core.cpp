#include "core.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <type_traits>

namespace torch_accel_ext {
namespace {

using c10::DeviceType;
using c10::impl::hasDeviceGuardImpl;
using c10::impl::VirtualGuardImpl;

template <typename Guard, typename = void>
constexpr bool kCanName = false;
template <typename Guard>
constexpr bool kCanName<
    Guard,
    std::void_t<decltype(std::declval<Guard>().getDeviceName(
        std::declval<c10::Device>()))>> = true;

template <typename Guard>
std::optional<std::string> askGuard([[maybe_unused]] c10::Device device) {
  if constexpr (kCanName<Guard>) {
    // In-tree guards only. A plug-in that was built before the method existed
    // has no slot for it: the call would crash, and that cannot be detected.
    if ((device.is_cuda() || device.is_xpu() || device.is_mps()) &&
        hasDeviceGuardImpl(device.type())) {
      return Guard(device.type()).getDeviceName(device);
    }
  }
  return std::nullopt;
}

} // namespace

std::optional<DeviceType> accelerator() {
  if (c10::is_privateuse1_backend_registered()) {
    return DeviceType::PrivateUse1;
  }
  if (hasDeviceGuardImpl(DeviceType::XLA)) {
    return std::nullopt;
  }
  // Only the two above can displace an accelerator once torch has one, and
  // asking torch each time would take a quarter of a query.
  static std::atomic<DeviceType> known{DeviceType::CPU};
  if (known == DeviceType::CPU) {
    const auto type = at::getAccelerator(/*checked=*/false);
    if (!type) {
      return std::nullopt;
    }
    known = *type;
  }
  return known.load();
}

std::optional<int> guardDeviceIndex(DeviceType type) {
  if (!hasDeviceGuardImpl(type)) {
    return std::nullopt;
  }
  const c10::Device device = VirtualGuardImpl(type).getDevice();
  return device.has_index() ? device.index() : 0;
}

std::optional<int> guardDeviceCount(DeviceType type) {
  if (!hasDeviceGuardImpl(type)) {
    return std::nullopt;
  }
  return VirtualGuardImpl(type).deviceCount();
}

std::optional<std::string> guardDeviceName(c10::Device device) {
  return askGuard<VirtualGuardImpl>(device);
}

} // namespace torch_accel_ext
