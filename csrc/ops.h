#pragma once

namespace torch_accel_ext {

// Defines torch.ops.torch_accel_ext, once. TORCH_LIBRARY would do so when the
// binary is opened, and abort the `build` command, which opens it for a trial
// in a process where _fallback.py has defined the same ops.
void registerOps();

} // namespace torch_accel_ext
