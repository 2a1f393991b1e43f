#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string>
#include <variant>

namespace torch_accel_ext {

using OpDevice =
    std::variant<std::monostate, int64_t, std::string, c10::Device>;
// Gives a device's name, or its UUID as text. Any thread may call it.
using OpQuery = std::optional<std::string> (*)(const OpDevice&, bool wantsUuid);

// Defines torch.ops.torch_accel_ext, once. TORCH_LIBRARY would do so when the
// binary is opened, and abort a process whose Python has defined the same ops.
void defineOps(OpQuery query);

} // namespace torch_accel_ext
