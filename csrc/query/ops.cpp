#include <torch/library.h>

#include "core.h"

namespace torch_accel_ext {
namespace {

OpQuery opQuery = nullptr;

OpDevice toOpDevice(const c10::IValue& device) {
  if (device.isNone()) {
    return {};
  }
  if (device.isInt()) {
    return device.toInt();
  }
  if (device.isString()) {
    return device.toStringRef();
  }
  TORCH_CHECK_TYPE(
      device.isDevice(),
      "device must be None, an int, a str or a torch.device, not ",
      device.tagKind());
  return device.toDevice();
}

template <bool wantsUuid>
void kernel(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->back() = opQuery(toOpDevice(stack->back()), wantsUuid);
}

// The argument is Any because the conversion to Device would turn 256 and
// "cuda:256" into device 0 before a kernel could object. CONSERVATIVE keeps
// TorchScript from folding a call, whose answer depends on the current device.
void define(torch::Library& m) {
  constexpr auto kImpure = c10::AliasAnalysisKind::CONSERVATIVE;
  m.def(
      torch::schema("get_device_name(Any? device=None) -> str", kImpure),
      torch::CppFunction::makeFromBoxedFunction<&kernel<false>>());
  m.def(
      torch::schema("get_device_uuid(Any? device=None) -> str?", kImpure),
      torch::CppFunction::makeFromBoxedFunction<&kernel<true>>());
}

} // namespace

void defineOps(OpQuery query) {
  if (!opQuery) {
    opQuery = query;
    // Never destroyed: another thread may be in an op when the process exits.
    define(*new torch::Library(
        torch::Library::DEF,
        "torch_accel_ext",
        std::nullopt,
        __FILE__,
        __LINE__));
  }
}

} // namespace torch_accel_ext
