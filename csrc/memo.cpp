#include "memo.h"

#include <torch/csrc/Device.h>

#include <array>
#include <chrono>
#include <memory>
#include <thread>
#include <vector>

#include "core.h"

namespace py = pybind11;

namespace torch_accel_ext {
namespace {

using Answer = std::array<py::object, kFields>;

struct Table {
  // Whether the backend has started, and its guard agreed with resolve on the
  // current device. Only then may the guard be read.
  bool followsGuard = false;
  std::vector<Answer> answers;
};

struct Memo {
  py::object resolve;
  py::dict devicesByText; // The torch.device for each str that was valid.
  std::array<Table, c10::COMPILE_TIME_MAX_DEVICE_TYPES> tables;

  Table& table(c10::DeviceType type) {
    return tables[static_cast<size_t>(type)];
  }
};

// Never destroyed: it would release Python objects after Python has ended.
std::shared_ptr<Memo>& memo = *new std::shared_ptr<Memo>();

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
  const auto& answers = memo->table(type).answers;
  const auto place = static_cast<size_t>(index);
  return place < answers.size() ? answers[place][field].inc_ref().ptr()
                                : nullptr;
}

PyObject* recallCurrent(c10::DeviceType type, Field field) {
  if (Lock lock; !memo->table(type).followsGuard) {
    return nullptr;
  }
  return recall(type, guardDeviceIndex(type).value_or(-1), field);
}

inline PyObject* recall(PyObject* device, Field field) {
  if (PyLong_CheckExact(device)) {
    int overflow = 0; // The index is then -1.
    const long index = PyLong_AsLongAndOverflow(device, &overflow);
    const auto type = accelerator();
    return type ? recall(*type, index, field) : nullptr;
  }
  if (device == Py_None) {
    const auto type = accelerator();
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
py::object call(py::handle function, py::handle argument) {
  PyObject* result = nullptr;
  try {
    result = PyObject_CallOneArg(function.ptr(), argument.ptr());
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

bool meansCurrentDevice(py::handle device) {
  if (PyUnicode_Check(device.ptr())) {
    return PyUnicode_FindChar(device.ptr(), ':', 0, PY_SSIZE_T_MAX, 1) < 0;
  }
  return device.is_none() ||
         (THPDevice_Check(device.ptr()) && !unwrap(device).has_index());
}

// Stores an answer under the device that it describes.
void remember(Memo& into, py::handle device, const Answer& answer) {
  const c10::Device found = unwrap(answer[kProperties].attr("device"));
  const int index = found.has_index() ? found.index() : 0;
  const bool isCurrent = meansCurrentDevice(device);
  const bool followsGuard =
      isCurrent && guardDeviceIndex(found.type()) == index;
  const auto parsed = py::reinterpret_steal<py::object>(
      THPDevice_New(c10::Device(found.type(), isCurrent ? -1 : index)));

  Lock lock;
  Table& table = into.table(found.type());
  table.followsGuard |= followsGuard;
  table.answers.resize(std::max<size_t>(table.answers.size(), index + 1));
  if (!table.answers[index][kProperties]) {
    table.answers[index] = answer;
  }
  if (PyUnicode_CheckExact(device.ptr())) {
    into.devicesByText[device] = parsed;
  }
}

PyObject* ask(py::handle device, Field field) {
  // After a reset, an answer that was under way lands in the old memo.
  std::shared_ptr<Memo> asked;
  {
    Lock lock;
    asked = memo;
  }
  Answer answer{call(asked->resolve, device)};
  answer[kName] = answer[kProperties].attr("name");
  answer[kUuid] = answer[kUuidText] = answer[kProperties].attr("uuid");
  if (!answer[kUuid].is_none()) {
    answer[kUuidText] =
        call(reinterpret_cast<PyObject*>(&PyUnicode_Type), answer[kUuid]);
  }
  remember(*asked, device, answer);
  return answer[field].release().ptr();
}

} // namespace

void resetMemo(py::object resolve) {
  auto other = std::make_shared<Memo>();
  other->resolve = std::move(resolve);
  Lock lock; // Released before the old memo is, which may run Python code.
  memo.swap(other);
}

PyObject* lookup(PyObject* device, Field field) {
  PyObject* known = recall(device, field);
  return known ? known : ask(device, field);
}

c10::Device unwrap(py::handle device) {
  if (!THPDevice_Check(device.ptr())) {
    throw py::type_error("expected a torch.device");
  }
  return reinterpret_cast<THPDevice*>(device.ptr())->device;
}

} // namespace torch_accel_ext
