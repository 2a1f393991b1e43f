// Remembers what Python has answered, so that a repeated query stays in C++. It
// decides nothing. The caller must hold the GIL, where Python has one.
#pragma once

#include <pybind11/pybind11.h>
#include <torch/csrc/Device.h>

#include <thread>

#include "core.h"

namespace torch_accel_ext {

namespace py = pybind11;

// The items of an answer: the tuple that _answer in _query/memo.py returns.
enum Field { kProperties, kName, kUuid, kUuidText, kDevice, kIsCurrent };

struct Table {
  // Whether the backend has started, and its guard agreed with Python on the
  // current device. Only then may the guard be read.
  bool followsGuard = false;
  std::vector<py::object> answers;
};

struct Memo {
  py::object callback;
  std::optional<c10::DeviceType> accelerator;
  py::dict devicesByText; // The torch.device for each str that was valid.
  std::array<Table, c10::COMPILE_TIME_MAX_DEVICE_TYPES> tables;
};

inline c10::Device unwrap(py::handle device) {
  if (!THPDevice_Check(device.ptr())) {
    throw py::type_error("expected a torch.device");
  }
  return reinterpret_cast<THPDevice*>(device.ptr())->device;
}

// Never destroyed: it would release Python objects after Python has ended.
inline auto& memo = *new std::shared_ptr<Memo>();

// Protects the memo where there is no GIL. No Python code and no guard runs
// under it, so it cannot deadlock, and a fork cannot find it held.
struct [[maybe_unused]] Lock {
#ifdef Py_GIL_DISABLED
  static inline PyMutex mutex{};
  Lock() {
    PyMutex_Lock(&mutex);
  }
  ~Lock() {
    PyMutex_Unlock(&mutex);
  }
#endif
};

// A new reference to a remembered field, or null. The index is wide because
// c10::DeviceIndex wraps 256 around to 0.
inline PyObject* recall(c10::DeviceType type, long index, Field field) {
  Lock lock;
  const auto& answers = memo->tables[static_cast<size_t>(type)].answers;
  const auto place = static_cast<size_t>(index);
  PyObject* answer = place < answers.size() ? answers[place].ptr() : nullptr;
  return answer ? Py_NewRef(PyTuple_GET_ITEM(answer, field)) : nullptr;
}

inline PyObject* recallCurrent(c10::DeviceType type, Field field) {
  if (Lock lock; !memo->tables[static_cast<size_t>(type)].followsGuard) {
    return nullptr;
  }
  return recall(type, guardDeviceIndex(type).value_or(-1), field);
}

inline PyObject* recall(PyObject* device, Field field) {
  if (PyLong_CheckExact(device)) {
    int overflow = 0; // The index is then -1.
    const long index = PyLong_AsLongAndOverflow(device, &overflow);
    const auto type = accelerator((Lock(), memo->accelerator));
    return type ? recall(*type, index, field) : nullptr;
  }
  if (device == Py_None) {
    const auto type = accelerator((Lock(), memo->accelerator));
    return type ? recallCurrent(*type, field) : nullptr;
  }
  std::optional<c10::Device> given;
  if (THPDevice_Check(device)) {
    given = unwrap(device);
  } else if (PyUnicode_CheckExact(device)) {
    Lock lock;
    if (PyObject* parsed = PyDict_GetItem(memo->devicesByText.ptr(), device)) {
      given = unwrap(parsed);
    }
  }
  if (!given) {
    return nullptr;
  }
  return given->has_index() ? recall(given->type(), given->index(), field)
                            : recallCurrent(given->type(), field);
}

// At exit, Python up to 3.13 ends a daemon thread by unwinding its stack, which
// would run our destructors without the GIL. Park the thread, as 3.14 does.
inline py::object call(py::handle function, py::handle device, bool onlyName) {
  PyObject* result = nullptr;
  try {
    result = PyObject_CallFunctionObjArgs(
        function.ptr(), device.ptr(), onlyName ? Py_True : Py_False, nullptr);
  } catch (...) {
    while (true) {
      std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }
  if (!result) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

inline PyObject* ask(py::handle device, Field field) {
  // After a reset, an answer that was under way lands in the old memo.
  const auto asked = (Lock(), memo);
  const py::tuple answer = call(asked->callback, device, field == kName);
  if (answer[kDevice].is_none()) { // It is not to be remembered.
    return Py_NewRef(answer[field].ptr());
  }
  const c10::Device found = unwrap(answer[kDevice]);
  const int index = found.has_index() ? found.index() : 0;
  const bool isCurrent = answer[kIsCurrent].ptr() == Py_True;
  bool agrees = false;
  try {
    agrees = isCurrent && guardDeviceIndex(found.type()) == index;
  } catch (const c10::Error&) { // Python did without the guard, and can again.
  }
  const auto parsed = py::reinterpret_steal<py::object>(
      THPDevice_New(c10::Device(found.type(), isCurrent ? -1 : index)));

  Lock lock;
  Table& table = asked->tables[static_cast<size_t>(found.type())];
  table.followsGuard |= agrees;
  table.answers.resize(std::max<size_t>(table.answers.size(), index + 1));
  if (!table.answers[index]) {
    table.answers[index] = answer;
  }
  if (PyUnicode_CheckExact(device.ptr())) {
    asked->devicesByText[device] = parsed;
  } else if (device.is_none() || PyLong_CheckExact(device.ptr())) {
    asked->accelerator = found.type();
  }
  return Py_NewRef(answer[field].ptr());
}

// Sets the function to ask, and drops all that is remembered.
inline void resetMemo(py::object callback) {
  auto other = std::make_shared<Memo>();
  other->callback = std::move(callback);
  Lock lock; // Released before the old memo is, which may run Python code.
  memo.swap(other);
}

// A new reference to one field of the answer for a device argument. Throws what
// Python or the guard throws.
inline PyObject* lookup(PyObject* device, Field field) {
  PyObject* known = recall(device, field);
  return known ? known : ask(device, field);
}

} // namespace torch_accel_ext
