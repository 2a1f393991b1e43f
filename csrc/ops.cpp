#include "ops.h"

#include <torch/library.h>

#include "core.h"

namespace torch_accel_ext {
namespace {

const Record& popDevice(torch::jit::Stack* stack) {
  const c10::IValue device = torch::jit::pop(*stack);
  if (device.isNone()) {
    return lookup(Query{});
  }
  if (device.isInt()) {
    return lookup(Query{std::nullopt, device.toInt()});
  }
  if (device.isString()) {
    return lookup(device.toStringRef());
  }
  TORCH_CHECK_TYPE(
      device.isDevice(),
      "device must be None, an int, a str or a torch.device, not ",
      device.tagKind());
  return lookup(toQuery(device.toDevice()));
}

void nameKernel(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->emplace_back(popDevice(stack).name);
}

void uuidKernel(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->emplace_back(popDevice(stack).uuid);
}

// The argument is Any because the conversion to Device would turn 256 and
// "cuda:256" into device 0 before a kernel could object. CONSERVATIVE keeps
// TorchScript from folding a call, whose answer depends on the current device.
void define(torch::Library& m) {
  constexpr auto kImpure = c10::AliasAnalysisKind::CONSERVATIVE;
  m.def(
      torch::schema("get_device_name(Any? device=None) -> str", kImpure),
      torch::CppFunction::makeFromBoxedFunction<&nameKernel>());
  m.def(
      torch::schema("get_device_uuid(Any? device=None) -> str?", kImpure),
      torch::CppFunction::makeFromBoxedFunction<&uuidKernel>());
}

} // namespace

void registerOps() {
  // Never destroyed: another thread may be inside an op when the process exits.
  static torch::Library* library = nullptr;
  if (!library) {
    library = new torch::Library(
        torch::Library::DEF,
        "torch_accel_ext",
        std::nullopt,
        __FILE__,
        __LINE__);
    define(*library);
  }
}

} // namespace torch_accel_ext
