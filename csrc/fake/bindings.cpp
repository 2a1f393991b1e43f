// The functions `fake_*` of the Python module. They only convert values.

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include "../query/memo.h"
#include "fake.h"

namespace torch_accel_ext {
namespace fake {
namespace {

using c10::impl::VirtualGuardImpl;

// Never destroyed: it would release a Python object after Python has ended.
auto& reporter = *new py::object();

void reportToPython(
    const char* matter,
    Device device,
    const std::string& op,
    const std::string& detail) {
  py::gil_scoped_acquire gil;
  reporter(
      matter,
      py::reinterpret_steal<py::object>(THPDevice_New(device)),
      op,
      detail);
}

// From names such as "Double".
Dtypes toDtypes(py::handle names) {
  Dtypes dtypes = 0;
  for (const auto name : names) {
    const auto text = name.cast<std::string>();
    for (int i = 0; i < static_cast<int>(c10::ScalarType::Undefined); ++i) {
      dtypes |= Dtypes{text == c10::toString(c10::ScalarType(i))} << i;
    }
  }
  return dtypes;
}

void enterMachine(
    py::handle type,
    int slots,
    size_t hostRoom,
    uint64_t seed,
    std::string farewell) {
  MachineSpec spec{std::nullopt, slots, hostRoom, seed};
  if (!type.is_none()) {
    spec.type = unwrap(type).type();
  }
  enter(spec, farewell);
}

void showCardsFrom(py::handle type, py::list cards) {
  std::vector<CardSpec> specs;
  for (const auto item : cards) {
    const auto card = item.cast<py::tuple>();
    specs.push_back({card[0].cast<size_t>(), toDtypes(card[1])});
  }
  showCards(unwrap(type).type(), specs);
}

void addKernelsFrom(py::handle type, py::list kernels) {
  std::vector<KernelSpec> specs;
  for (const auto item : kernels) {
    const auto kernel = item.cast<py::tuple>();
    specs.push_back(
        {kernel[0].cast<std::string>(),
         kernel[1].cast<std::string>(),
         c10::parseDispatchKey(kernel[2].cast<std::string>()),
         static_cast<Way>(kernel[3].cast<int>()),
         toDtypes(kernel[4]),
         toDtypes(kernel[5])});
  }
  addKernels(unwrap(type).type(), specs);
}

py::object usageOf(py::handle device) {
  const Usage now = usage(unwrap(device));
  py::list gauges;
  for (const auto& pools : now.gauges) {
    for (const Gauge& g : pools) {
      gauges.append(py::make_tuple(g.current, g.peak, g.allocated, g.freed));
    }
  }
  return py::make_tuple(
      gauges,
      py::make_tuple(now.failures, now.growths, now.shrinks, now.emptyings));
}

VirtualGuardImpl guardOf(py::handle device) {
  return VirtualGuardImpl(unwrap(device).type());
}

} // namespace
} // namespace fake

void defineFakes(py::module_& m) {
  using namespace fake;
  using py::handle;
  m.def("fake_report_to", [](py::object function) {
    reporter = std::move(function);
    report = &reportToPython;
  });
  m.def("fake_enter", &enterMachine);
  m.def("fake_leave", &leave);
  m.def("fake_show_cards", &showCardsFrom);
  m.def("fake_has_survivors", [](handle type) {
    return hasSurvivors(unwrap(type).type());
  });
  m.def("fake_withdraw", [](handle type) { withdraw(unwrap(type).type()); });
  m.def("fake_add_kernels", &addKernelsFrom);
  m.def("fake_break_runtime", [](handle type) {
    breakRuntime(unwrap(type).type());
  });
  m.def("fake_show_real_count", &showRealCount);
  m.def("fake_forget_start", [](handle type) {
    torch::utils::set_requires_device_init(unwrap(type).type(), true);
  });

  m.def("fake_get_device", [](handle type) {
    return int{guardOf(type).getDevice().index()};
  });
  m.def("fake_set_device", [](handle device) {
    guardOf(device).setDevice(unwrap(device));
  });
  m.def("fake_select_everywhere", [](handle device) {
    selectEverywhere(unwrap(device));
  });
  m.def("fake_get_stream", [](handle device) {
    return guardOf(device).getStream(unwrap(device)).id();
  });
  m.def("fake_set_stream", [](handle device, c10::StreamId id) {
    guardOf(device).exchangeStream(
        c10::Stream(c10::Stream::UNSAFE, unwrap(device), id));
  });
  m.def("fake_generator", [](handle device, bool isDefault) {
    const auto make = isDefault ? &defaultGenerator : &newGenerator;
    return py::reinterpret_steal<py::object>(
        THPGenerator_Wrap(make(unwrap(device))));
  });

  m.def("fake_resize", [](uintptr_t storage, size_t size) {
    resize(reinterpret_cast<c10::StorageImpl*>(storage), size);
  });
  m.def("fake_usage", &usageOf);
  m.def("fake_limit_memory", [](handle device, size_t capacity) {
    limitMemory(unwrap(device), capacity);
  });
  m.def(
      "fake_empty_cache", [](handle type) { emptyCache(unwrap(type).type()); });
  m.def("fake_reset_peaks", [](handle device) { resetPeaks(unwrap(device)); });
  m.def(
      "fake_reset_totals", [](handle device) { resetTotals(unwrap(device)); });
}

} // namespace torch_accel_ext
