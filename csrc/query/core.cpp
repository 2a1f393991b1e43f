#include "core.h"

#include <c10/core/impl/VirtualGuardImpl.h>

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

std::optional<DeviceType> accelerator(std::optional<DeviceType> earlier) {
  if (c10::is_privateuse1_backend_registered()) {
    return DeviceType::PrivateUse1;
  }
  return hasDeviceGuardImpl(DeviceType::XLA) ? std::nullopt : earlier;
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
