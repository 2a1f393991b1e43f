// Takes the place of libtorch's getAccelerator and isAccelerator, which it
// calls through the PLT. With NAIVE, XLA is simply added to both. Otherwise the
// .inc files hold the lines that the XLA patch adds to each.

#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#ifndef NAIVE
#include <ATen/detail/XLAHooksInterface.h>
#endif

namespace at::accelerator {

std::optional<c10::DeviceType> getAccelerator(bool checked) {
  static const auto stock = reinterpret_cast<decltype(&getAccelerator)>(
      dlsym(RTLD_NEXT, "_ZN2at11accelerator14getAcceleratorEb"));
  auto device_type = stock(false);
  // For these two, the stock function returns before it reaches the new lines.
  if (device_type == kPrivateUse1 || device_type == kMTIA) {
    return device_type;
  }
#ifdef NAIVE
  if (c10::impl::hasDeviceGuardImpl(kXLA)) {
    device_type = kXLA;
  }
#else
#include "getAccelerator.inc"
#endif
  return device_type ? device_type : stock(checked);
}

bool isAccelerator(c10::DeviceType device_type) {
  static const auto stock = reinterpret_cast<decltype(&isAccelerator)>(dlsym(
      RTLD_NEXT, "_ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE"));
  switch (device_type) {
#ifdef NAIVE
    case kXLA:
      return true;
#else
#include "isAccelerator.inc"
#endif
    default:
      return stock(device_type);
  }
}

} // namespace at::accelerator

// Python has no binding for it.
extern "C" bool isXlaAnAccelerator() {
  return at::isAccelerator(at::kXLA);
}
