// Remembers what _resolve.resolve has answered, so that a repeated query stays
// in C++. It decides nothing: whatever it has not seen goes to that function.
// The caller must hold the GIL, where Python has one.
#pragma once

#include <c10/core/Device.h>
#include <pybind11/pybind11.h>

namespace torch_accel_ext {

enum Field { kProperties, kName, kUuid, kUuidText, kFields };

// Sets the function to ask, and drops all that is remembered. This must come
// before the first lookup.
void resetMemo(pybind11::object resolve);

// A new reference to one field of resolve(device). Throws what that function or
// the guard throws.
PyObject* lookup(PyObject* device, Field field);

// Throws unless `device` is a torch.device.
c10::Device unwrap(pybind11::handle device);

} // namespace torch_accel_ext
