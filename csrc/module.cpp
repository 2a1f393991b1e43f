// The Python module, described in _C.pyi. It converts values and nothing else.

#include <pybind11/pybind11.h>
#include <torch/csrc/Device.h>
#include <unistd.h>

#include "core.h"
#include "cuda_driver.h"
#include "ops.h"
#include "simulated.h"

namespace py = pybind11;

namespace torch_accel_ext {
namespace {

c10::Device unwrap(py::handle device) {
  if (!THPDevice_Check(device.ptr())) {
    throw py::type_error("expected a torch.device");
  }
  return reinterpret_cast<THPDevice*>(device.ptr())->device;
}

py::object wrap(c10::DeviceType type) {
  return py::reinterpret_steal<py::object>(THPDevice_New(c10::Device(type)));
}

// At exit, Python up to 3.13 ends a daemon thread by unwinding its stack, which
// would run our destructors without the GIL. Park the thread, as 3.14 does.
template <typename... Args>
py::object call(py::object function, Args&&... args) {
  const py::tuple arguments = py::make_tuple(std::forward<Args>(args)...);
  PyObject* result = nullptr;
  try {
    result = PyObject_CallObject(function.ptr(), arguments.ptr());
  } catch (...) {
    while (true) {
      pause();
    }
  }
  if (!result) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

// Keeps the Python objects too, so that a repeated query allocates nothing.
struct PythonRecord final : Record {
  py::object nameObject, uuidObject, properties;
};

// Forwards to the functions of the same names in _dispatch.py.
struct PythonHost final : Host {
  py::object dispatch;

  c10::DeviceType accelerator() const override {
    py::gil_scoped_acquire gil;
    return unwrap(call(dispatch.attr("require_accelerator"))).type();
  }
  Query parse(const std::string& device) const override {
    py::gil_scoped_acquire gil;
    return parseObject(py::str(device));
  }
  Query parseObject(py::handle device) const {
    const py::tuple parts = call(dispatch.attr("parse"), device);
    Query query;
    if (!parts[0].is_none()) {
      query.type = unwrap(parts[0]).type();
    }
    if (!parts[1].is_none()) {
      query.index = parts[1].cast<int64_t>();
    }
    return query;
  }
  void start(c10::DeviceType type) const override {
    py::gil_scoped_acquire gil;
    call(dispatch.attr("start"), wrap(type));
  }
  int64_t currentIndex(c10::DeviceType type) const override {
    py::gil_scoped_acquire gil;
    return call(dispatch.attr("current_index"), wrap(type)).cast<int64_t>();
  }
  std::unique_ptr<Record> describe(
      c10::DeviceType type, int64_t index) const override {
    py::gil_scoped_acquire gil;
    auto record = std::make_unique<PythonRecord>();
    record->properties = call(dispatch.attr("describe"), wrap(type), index);
    record->nameObject = record->properties.attr("name");
    record->uuidObject = record->properties.attr("uuid");
    record->name = py::str(record->nameObject);
    if (!record->uuidObject.is_none()) {
      record->uuid = py::str(call(record->uuidObject.attr("__str__")));
    }
    return record;
  }
};

// Never destroyed: it would release a Python object after Python has ended.
PythonHost& host = *new PythonHost();

Query toQuery(PyObject* device) {
  if (device == nullptr || device == Py_None) {
    return {};
  }
  if (PyLong_CheckExact(device)) {
    int overflow = 0;
    const int64_t index = PyLong_AsLongLongAndOverflow(device, &overflow);
    if (index >= 0) { // Also false on overflow.
      return {std::nullopt, index};
    }
  } else if (THPDevice_Check(device)) {
    return torch_accel_ext::toQuery(unwrap(device));
  }
  return host.parseObject(device);
}

// A plain CPython function: pybind's dispatch costs more than the whole query.
template <py::object PythonRecord::* field>
PyObject* get(PyObject*, PyObject* device) {
  try {
    const Record& record = lookup(toQuery(device));
    return Py_NewRef((static_cast<const PythonRecord&>(record).*field).ptr());
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef queries[] = {
    {"current_name", get<&PythonRecord::nameObject>, METH_NOARGS, nullptr},
    {"name", get<&PythonRecord::nameObject>, METH_O, nullptr},
    {"uuid", get<&PythonRecord::uuidObject>, METH_O, nullptr},
    {"properties", get<&PythonRecord::properties>, METH_O, nullptr},
    {}};

py::bytes toBytes(const std::array<char, 16>& uuid) {
  return {uuid.data(), uuid.size()};
}

} // namespace

PYBIND11_MODULE(_C, m) {
  setHost(&host);
  if (PyModule_AddFunctions(m.ptr(), queries) != 0) {
    throw py::error_already_set();
  }
  m.def("connect", [](py::object dispatch) {
    host.dispatch = dispatch;
    registerOps();
  });
  m.def("_accelerator_getDeviceName", &getDeviceName);
  m.def("forget", [](py::handle type) { forget(unwrap(type).type()); });
  m.def("guard_device_count", [](py::handle type) -> py::object {
    const auto count = guardDeviceCount(unwrap(type).type());
    return count ? py::object(py::int_(*count)) : py::none();
  });
  m.def("guard_device_name", [](py::handle device) {
    return py::bytes(guardDeviceName(unwrap(device)).value_or(""));
  });
  m.def("describe_cuda_device", [](int index) {
    const CudaDevice device = describeCudaDevice(index);
    return py::make_tuple(
        py::bytes(device.name),
        toBytes(device.uuid),
        toBytes(device.cardUuid),
        py::bytes(device.pciBusId),
        device.totalMemory,
        device.major,
        device.minor);
  });
  m.def("simulate_devices", &simulateDevices);
}

} // namespace torch_accel_ext
