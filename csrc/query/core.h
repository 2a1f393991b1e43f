// What core.cpp and ops.cpp offer. They know nothing of Python.
#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string>
#include <variant>

namespace torch_accel_ext {

// The accelerator, given what it was earlier. Only PrivateUse1 and XLA can
// displace one. Empty if XLA might have, which only torch_xla's Python can
// tell. at::getAccelerator would take a quarter of a query, and in torch 2.6 it
// starts the driver.
std::optional<c10::DeviceType> accelerator(
    std::optional<c10::DeviceType> earlier);

// These ask the type's guard, and are empty if it has none. They may start the
// runtime and may throw.

// This thread's current device.
std::optional<int> guardDeviceIndex(c10::DeviceType type);
std::optional<int> guardDeviceCount(c10::DeviceType type);
// Also empty on a torch whose guards cannot name their devices.
std::optional<std::string> guardDeviceName(c10::Device device);

using OpDevice =
    std::variant<std::monostate, int64_t, std::string, c10::Device>;
// Gives a device's name, or its UUID as text. Any thread may call it.
using OpQuery = std::optional<std::string> (*)(const OpDevice&, bool wantsUuid);
// Defines torch.ops.torch_accel_ext, once. TORCH_LIBRARY would do so when the
// binary is opened, and abort a process whose Python has defined the same ops.
void defineOps(OpQuery query);

} // namespace torch_accel_ext
