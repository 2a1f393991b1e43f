// The Python module that _fakes/runtime/native.pyi describes. It only converts
// values.

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Event.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/device_lazy_init.h>
#include <torch/csrc/utils/pybind.h>

#include "../query/memo.h"
#include "fake.h"

namespace torch_accel_ext::fake {

void defineC10d(py::module_&); // In c10d.cpp.
void defineWork(py::module_&); // In work.cpp.

namespace {

using c10::impl::VirtualGuardImpl;
using py::arg;

// Never destroyed: they would release a Python object after Python has ended.
auto& listener = *new py::object();
auto& ruler = *new py::object();

ScalarType toDtype(py::handle dtype) {
  TORCH_CHECK_TYPE(THPDtype_Check(dtype.ptr()), "expected a torch.dtype");
  return reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
}

Dtypes toDtypes(py::handle dtypes) {
  Dtypes bits = 0;
  for (const auto dtype : dtypes) {
    bits |= bitOf(toDtype(dtype));
  }
  return bits;
}

py::dict toDict(const c10::CachingDeviceAllocator::Stat& stat) {
  return py::dict(
      arg("current") = stat.current,
      arg("peak") = stat.peak,
      arg("allocated") = stat.allocated,
      arg("freed") = stat.freed);
}

py::dict toDict(const c10::CachingDeviceAllocator::StatArray& pools) {
  return py::dict(
      arg("all") = toDict(pools[0]),
      arg("small_pool") = toDict(pools[1]),
      arg("large_pool") = toDict(pools[2]));
}

py::dict toDict(const DeviceStats& stats) {
  return py::dict(
      arg("allocation") = toDict(stats.allocation),
      arg("active") = toDict(stats.active),
      arg("allocated_bytes") = toDict(stats.allocated_bytes),
      arg("active_bytes") = toDict(stats.active_bytes),
      arg("requested_bytes") = toDict(stats.requested_bytes),
      arg("reserved_bytes") = toDict(stats.reserved_bytes),
      arg("num_ooms") = stats.num_ooms,
      arg("num_device_alloc") = stats.num_device_alloc,
      arg("num_device_free") = stats.num_device_free,
      arg("num_sync_all_streams") = stats.num_sync_all_streams);
}

py::object toPython(ScalarType dtype) {
  return py::reinterpret_borrow<py::object>(
      reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)));
}

// A boxed dtype is a number.
py::object toPython(const c10::IValue& value, const c10::Argument& parameter) {
  const auto optional = parameter.real_type()->cast<c10::OptionalType>();
  const auto type =
      optional ? optional->getElementType() : parameter.real_type();
  if (value.isInt() && type->kind() == c10::TypeKind::ScalarTypeType) {
    return toPython(value.toScalarType());
  }
  return torch::jit::toPyObject(value);
}

c10::Event& toEvent(py::handle event) {
  TORCH_CHECK_TYPE(THPEvent_Check(event.ptr()), "expected a torch.Event");
  return reinterpret_cast<THPEvent*>(event.ptr())->event;
}

void defineTypes(py::module_& m) {
  py::enum_<Matter>(m, "Matter", py::module_local())
      .value("USED", Matter::kUsed)
      .value("WAIT", Matter::kWait)
      .value("CPU_ERROR", Matter::kCpuError)
      .value("LACKING_DTYPE", Matter::kLackingDtype)
      .value("NO_MACHINE", Matter::kNoMachine)
      .value("BAD_INDEX", Matter::kBadIndex)
      .value("CARD_MEMORY", Matter::kCardMemory)
      .value("HOST_MEMORY", Matter::kHostMemory)
      .value("FORKED", Matter::kForked)
      .value("OTHER_MACHINE", Matter::kOtherMachine)
      .value("REAL_TENSOR", Matter::kRealTensor)
      .value("REAL_GENERATOR", Matter::kRealGenerator)
      .value("SHRUNK_STORAGE", Matter::kShrunkStorage)
      .value("EVENTS_APART", Matter::kEventsApart)
      .value("CPU_ONLY", Matter::kCpuOnly)
      .value("GPU_ONLY", Matter::kGpuOnly)
      .value("QUANTIZED", Matter::kQuantized)
      .value("CAPTURE_OF_SPARSE", Matter::kCaptureOfSparse)
      .value("CAPTURE_OF_PAGEABLE", Matter::kCaptureOfPageable)
      .value("ILLEGAL_STATE", Matter::kIllegalState)
      .value("CAPTURE_UNSUPPORTED", Matter::kCaptureUnsupported)
      .value("CAPTURE_INVALIDATED", Matter::kCaptureInvalidated)
      .value("CAPTURE_MERGE", Matter::kCaptureMerge)
      .value("CAPTURE_UNJOINED", Matter::kCaptureUnjoined)
      .value("CAPTURE_ISOLATION", Matter::kCaptureIsolation)
      .value("CAPTURE_IMPLICIT", Matter::kCaptureImplicit)
      .value("CAPTURED_EVENT", Matter::kCapturedEvent)
      .value("CAPTURE_WRONG_THREAD", Matter::kCaptureWrongThread);
  py::enum_<Reach>(m, "Reach", py::module_local())
      .value("NONE", Reach::kNone)
      .value("COPY", Reach::kCopy)
      .value("WHOLE", Reach::kWhole)
      .value("PART", Reach::kPart)
      .value("INDICES", Reach::kIndices);
  py::enum_<Widens>(m, "Widens", py::module_local())
      .value("NEVER", Widens::kNever)
      .value("FOR_LARGE_NUMBERS", Widens::kForLargeNumbers)
      .value("ALWAYS", Widens::kAlways);
  py::enum_<Way>(m, "Way", py::module_local())
      .value("SAME_DEVICE", Way::kSameDevice)
      .value("OR_SCALARS", Way::kOrScalars)
      .value("ANYWHERE", Way::kAnywhere)
      .value("RESHAPING", Way::kReshaping)
      .value("DIRECT", Way::kDirect)
      .value("COMPOSITE", Way::kComposite)
      .value("CPU_ONLY", Way::kCpuOnly)
      .value("GPU_ONLY", Way::kGpuOnly);
  py::enum_<Layer>(m, "Layer", py::module_local())
      .value("DENSE", Layer::kDense)
      .value("NESTED", Layer::kNested)
      .value("COO", Layer::kCoo)
      .value("COMPRESSED", Layer::kCompressed)
      .value("QUANTIZED", Layer::kQuantized)
      .value("AUTOGRAD", Layer::kAutograd);
  py::class_<Notice>(m, "Notice", py::module_local())
      .def_readonly("matter", &Notice::matter)
      .def_readonly("device", &Notice::device)
      .def_readonly("op", &Notice::op)
      .def_readonly("size", &Notice::size)
      .def_readonly("words", &Notice::words);
  py::class_<Span>(m, "Span", py::module_local())
      .def_readonly("start", &Span::start)
      .def_readonly("size", &Span::size);
  py::class_<CardSpec>(m, "CardSpec", py::module_local())
      .def(
          py::init([](size_t capacity, py::handle lacking) {
            return CardSpec{capacity, toDtypes(lacking)};
          }),
          py::kw_only(),
          arg("capacity"),
          arg("lacking"));
  py::enum_<Place>(m, "Place", py::module_local())
      .value("ON_CARD", Place::kOnCard)
      .value("OR_SCALAR", Place::kOrScalar)
      .value("OR_ANY_SCALAR", Place::kOrAnyScalar)
      .value("ANYWHERE", Place::kAnywhere);
  py::class_<Trigger>(m, "Trigger", py::module_local())
      .def(
          py::init([](bool always,
                      bool deterministic,
                      bool strided,
                      bool onCpu,
                      py::handle dtypes,
                      int64_t leastElements,
                      py::handle signatures) {
            Trigger trigger{
                always,
                deterministic,
                strided,
                onCpu,
                toDtypes(dtypes),
                leastElements,
                {}};
            for (const auto signature : signatures) {
              Signature each = 0;
              for (const auto dtype : signature) {
                each = extended(each, toDtype(dtype));
              }
              trigger.signatures.insert(each);
            }
            return trigger;
          }),
          py::kw_only(),
          arg("always"),
          arg("if_deterministic"),
          arg("if_strided"),
          arg("if_on_cpu"),
          arg("dtypes"),
          arg("least_elements"),
          arg("signatures"));
  py::class_<KernelSpec>(m, "KernelSpec", py::module_local())
      .def(
          py::init<
              std::string,
              std::string,
              Layer,
              Way,
              std::map<std::string, Place>,
              Widens,
              std::optional<Trigger>,
              Reach,
              Wait>(),
          py::kw_only(),
          arg("op"),
          arg("overload"),
          arg("layer"),
          arg("way"),
          arg("places"),
          arg("widens"),
          arg("trigger"),
          arg("reach"),
          arg("wait"));
}

py::dict argumentsOf(const Call& call) {
  py::dict named;
  auto value = call.arguments.begin();
  for (const c10::Argument& parameter : call.schema.arguments()) {
    named[py::str(parameter.name())] = toPython(*value++, parameter);
  }
  return named;
}

py::object runWith(const Call& call, const py::dict& changes) {
  auto stack = call.arguments;
  for (const auto& [name, value] : changes) {
    const auto i = call.schema.argumentIndexWithName(name.cast<std::string>());
    stack[i.value()] = torch::jit::argumentToIValue(call.schema, *i, value);
  }
  (void)(py::gil_scoped_release(), call.run(stack));
  return torch::jit::createPyObjectForStack(std::move(stack));
}

void defineRules(py::module_& m) {
  py::class_<Call>(m, "Call", py::module_local())
      .def_property_readonly(
          "op",
          [](const Call& call) {
            return c10::toString(call.schema.operator_name());
          })
      .def_readonly("device", &Call::device)
      .def("arguments", &argumentsOf)
      .def("run", &runWith)
      .def("wait", [](const Call& call, Wait how) { call.wait(how); });
  m.def("consult", [](py::object function) {
    ruler = std::move(function);
    consult = [](Call call) {
      py::gil_scoped_acquire gil;
      const auto& returns = call.schema.returns();
      const py::object given = ruler(std::move(call));
      std::vector<c10::IValue> results;
      for (size_t i = 0; i < returns.size(); ++i) {
        const py::object one =
            returns.size() == 1 ? given : py::object(given[py::int_(i)]);
        results.push_back(torch::jit::toIValue(one, returns[i].type()));
      }
      return results;
    };
  });
}

// A torch.device without an index stands for its type.
template <typename Result, typename... More>
auto byType(Result (*function)(DeviceType, More...)) {
  return [function](Device type, More... more) {
    return function(type.type(), more...);
  };
}

void defineMachine(py::module_& m) {
  m.def("listen", [](py::object function) {
    listener = std::move(function);
    notify = [](const Notice& notice) {
      py::gil_scoped_acquire gil;
      listener(Notice(notice));
    };
  });
  m.def("await_use", &awaitUse);
  m.def(
      "enter",
      [](std::optional<Device> type,
         int slots,
         size_t hostRoom,
         uint64_t seed,
         std::string farewell) {
        enter(
            {type ? std::optional(type->type()) : std::nullopt,
             slots,
             hostRoom,
             seed,
             farewell});
      },
      arg("device_type"),
      py::kw_only(),
      arg("slots") = 0,
      arg("host_room") = 0,
      arg("seed") = 0,
      arg("farewell") = "");
  m.def("leave", &leave);
  m.def("show_cards", byType(&showCards));
  m.def("has_survivors", byType(&hasSurvivors));
  m.def("withdraw", byType(&withdraw));
  m.def("add_kernels", byType(&addKernels));
  m.def("break_runtime", byType(&breakRuntime));
  m.def("show_real_count", &showRealCount);
  m.def("forget_start", [](Device type) {
    torch::utils::set_requires_device_init(type.type(), true);
  });

  m.def("get_device", [](Device type) {
    return int{VirtualGuardImpl(type.type()).getDevice().index()};
  });
  m.def("set_device", [](Device device) {
    VirtualGuardImpl(device.type()).setDevice(device);
  });
  m.def("select_everywhere", &selectEverywhere);
  m.def("current_stream", [](Device device) {
    return VirtualGuardImpl(device.type()).getStream(device);
  });
  m.def("set_stream", [](Device device, c10::StreamId id) {
    VirtualGuardImpl(device.type())
        .exchangeStream(c10::Stream(c10::Stream::UNSAFE, device, id));
  });
  m.def("priority_of", &priorityOf);
  m.def("elapsed_time", [](py::handle start, py::handle end) {
    return toEvent(start).elapsedTime(toEvent(end));
  });
  m.def("make_external", [](py::handle event) {
    makeExternal(toEvent(event).eventId());
  });
  m.def("default_generator", &defaultGenerator);
  m.def("new_generator", &newGenerator);
}

void defineMemory(py::module_& m) {
  m.def("resize", &resize);
  m.def("move_into", &moveInto, py::call_guard<py::gil_scoped_release>());
  m.def("receive", &receive);
  m.def("pin", [](uintptr_t address, size_t size) {
    pin(reinterpret_cast<void*>(address), size);
  });
  m.def("find_span", [](Device type, uintptr_t address) {
    return findSpan(type.type(), reinterpret_cast<void*>(address));
  });
  m.def("statistics", [](Device device) { return toDict(statistics(device)); });
  m.def("limit_memory", &limitMemory);
  m.def("empty_cache", byType(&emptyCache));
  m.def("reset_peaks", &resetPeaks);
  m.def("reset_totals", &resetTotals);
}

} // namespace

// Made when first needed, so that a program without fakes does not pay for it.
// Python holds a lock.
py::object module() {
  static const py::handle once = [] {
    auto m = py::reinterpret_steal<py::module_>(
        PyModule_New("torch_accel_ext._C.fakes"));
    defineWork(m);
    defineTypes(m);
    defineRules(m);
    defineMachine(m);
    defineMemory(m);
    defineC10d(m);
    return m.release();
  }();
  return py::reinterpret_borrow<py::object>(once);
}

} // namespace torch_accel_ext::fake
