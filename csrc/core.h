// What c10 can say of devices. Nothing here knows of Python.
#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string>

namespace torch_accel_ext {

// torch's accelerator. Empty if there is none, or if XLA might outrank it,
// which only torch_xla's Python can tell. Starts no runtime.
std::optional<c10::DeviceType> accelerator();

// These ask the type's guard, and are empty if it has none. They may start the
// runtime and may throw.

// This thread's current device.
std::optional<int> guardDeviceIndex(c10::DeviceType type);
std::optional<int> guardDeviceCount(c10::DeviceType type);
// Also empty on a torch whose guards cannot name their devices.
std::optional<std::string> guardDeviceName(c10::Device device);

} // namespace torch_accel_ext
