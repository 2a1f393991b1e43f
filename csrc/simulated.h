// A PrivateUse1 backend whose devices can be counted and selected, and hold
// no tensors. It stands behind torch_accel_ext.testing.simulate.
#pragma once

namespace torch_accel_ext {

// The first call registers the guard and hooks for the life of the process,
// and throws if PrivateUse1 has either already. Each call puts every thread
// back on device 0.
void simulateDevices(int count);

} // namespace torch_accel_ext
