// The one kernel that serves every operator. It checks the arguments as the
// card would, and orders the launch. Then the operator's rules, or the CPU's
// kernel, do the work. A capture records it too.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include "capturing.h"
#include "checks.h"
#include "views.h"
#include "widening.h"

namespace torch_accel_ext::fake {

inline DispatchKey keyOf(Layer layer, DeviceType type) {
  constexpr DispatchKey keys[] = {
      DispatchKey::Dense,
      DispatchKey::NestedTensor,
      DispatchKey::Sparse,
      DispatchKey::SparseCsr,
      DispatchKey::Quantized,
      DispatchKey::AutogradFunctionality};
  return c10::toRuntimePerBackendFunctionalityKey(
      keys[static_cast<int>(layer)], backendBit(type));
}

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(KernelSpec spec, CardMemory& memory)
      : spec_(std::move(spec)),
        onCpu_(keyOf(spec_.layer, DeviceType::CPU)),
        name_(nameOf(spec_.op)),
        memory_(memory) {}

  void operator()(
      const c10::OperatorHandle& op, DispatchKeySet, torch::jit::Stack* stack) {
    ++state.runningKernels;
    const auto end = c10::make_scope_exit([] { --state.runningKernels; });
    const auto machine = machineOf(memory_.type);
    const Checks checks = checksOf(op, *stack, machine);
    const auto device = check(checks);
    if (!device) {
      op.redispatchBoxed(onCpu_, stack);
    } else if (
        ownThread.depth || spec_.way == Way::kDirect ||
        spec_.way == Way::kComposite) { // Their own operators are launched.
      work(op, *stack, checks, *device, nullptr);
    } else {
      launch(op, *stack, checks, *device);
    }
  }

 private:
  using Stack = torch::jit::Stack;

  Checks checksOf(
      const c10::OperatorHandle& op,
      const Stack& stack,
      const std::shared_ptr<Machine>& machine) const {
    const auto& parameters = op.schema().arguments();
    return {
        spec_, machine, parameters, torch::jit::last(stack, parameters.size())};
  }

  // The device to run on. There is none if only a generator has led here, which
  // the CPU's kernel will refuse.
  std::optional<Device> check(const Checks& checks) const {
    const auto [named, isMixed] = checks.admit();
    const auto& all = checks.arguments;
    if (!named &&
        std::any_of(
            all.begin(), all.end(), std::mem_fn(&IValue::isGenerator))) {
      return std::nullopt;
    }
    const Device device(
        memory_.type, indexOn(checks.machine, named.value_or(memory_.type)));
    if (state.awaitsUse && state.awaitsUse.exchange(false)) {
      notify({Matter::kUsed, device});
    }
    if (spec_.layer == Layer::kQuantized) {
      fail({Matter::kQuantized, device, spec_.op});
    } else if (spec_.way == Way::kCpuOnly) {
      fail({Matter::kCpuOnly, device, spec_.op});
    }
    if (isMixed) {
      checks.checkDevices(device);
    }
    return device;
  }

  void launch(
      const c10::OperatorHandle& op,
      Stack& stack,
      const Checks& checks,
      Device device) const {
    Launch launch(checks.machine, currentStream(checks.machine, device), name_);
    std::optional<CapturedCall> captured;
    if (spec_.reach != Reach::kNone) {
      const Effects call{op.schema(), checks.arguments};
      beginCall(launch, spec_, call, device, name_);
      if (launch.capture) {
        captured.emplace(*launch.capture, call, device, name_);
      }
    }
    const size_t below = stack.size() - checks.parameters.size();
    try {
      work(op, stack, checks, device, &launch);
    } catch (...) {
      if (!captured || launch.capture->isSpoiled) {
        throw;
      }
      // A capture reads no values, so it must not fail for a stale index.
      stack.resize(below);
      captured->pushHarmless(op.schema(), stack);
      work(op, stack, checksOf(op, stack, checks.machine), device, &launch);
    }
    const auto results = torch::jit::last(stack, op.schema().returns().size());
    for (const IValue& value : results) {
      eachTensor(value, [&](const Tensor& result) {
        eachPiece(
            result, [&](const Tensor& piece) { launch.give(piece.storage()); });
      });
    }
    if (captured) {
      const auto key = keyOf(spec_.layer, device.type());
      captured->add(op, key, results, spec_.reach == Reach::kCopy);
    }
    launch.end();
  }

  void work(
      const c10::OperatorHandle& op,
      Stack& stack,
      const Checks& checks,
      Device device,
      Launch* launch) const {
    if (!spec_.trigger || !checks.meets(*spec_.trigger)) {
      return run(op, stack, checks, device);
    }
    const auto& machine = checks.machine;
    const auto wait = [launch](Wait how) {
      launch ? launch->wait(how) : void();
    };
    const auto plainly = [this, op, machine, device](Stack& given) {
      run(op, given, checksOf(op, given, machine), device);
    };
    // Autograd must follow what a composite operator does.
    c10::impl::ExcludeDispatchKeyGuard plain(
        spec_.way == Way::kComposite ? DispatchKeySet() : kUpperLayers);
    auto arguments = torch::jit::pop(stack, op.schema().arguments().size());
    for (IValue& result :
         consult({op.schema(), device, std::move(arguments), plainly, wait})) {
      stack.push_back(std::move(result));
    }
  }

  void run(
      const c10::OperatorHandle& op,
      Stack& stack,
      const Checks& checks,
      Device device) const {
    if (spec_.way == Way::kDirect) {
      // The card's own kernel would call no operator for autocast to change.
      c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset);
      op.redispatchBoxed(onCpu_, &stack);
    } else if (spec_.way == Way::kComposite) {
      op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, stack);
    } else if (spec_.way == Way::kGpuOnly) {
      fail({Matter::kGpuOnly, device, spec_.op});
    } else {
      runOnHost(op, stack, checks, device);
    }
  }

  void runOnHost(
      const c10::OperatorHandle& op,
      Stack& stack,
      const Checks& checks,
      Device device) const {
    Machine& machine = *checks.machine;
    const Card& card = machine.cards[device.index()];
    Views views(checks.machine, device, memory_);
    Widening widening(spec_, checks.arguments);
    c10::impl::ExcludeDispatchKeyGuard plain(kUpperLayers);

    auto value = stack.end() - checks.parameters.size();
    for (const c10::Argument& parameter : checks.parameters) {
      if (value->isStorage()) {
        checkStorage(machine, device, value->toStorage());
        *value = views.toHost(value->toStorage());
      } else if (value->isDevice()) {
        *value = Device(DeviceType::CPU);
      } else if (value->isBool() && parameter.name() == "pin_memory") {
        TORCH_CHECK(!value->toBool(), "Only dense CPU tensors can be pinned");
      } else if (
          value->isGenerator() ||
          (value->isNone() && parameter.name() == "generator")) {
        *value = draw(*value, card);
      }
      changeTensors(*value++, [&](Tensor tensor) {
        return widening.widen(views.toHost(std::move(tensor)), parameter);
      });
    }
    {
      const auto outer = std::exchange(
          WatchedHost::target, {&machine, device.index(), widening.factor()});
      const auto back =
          c10::make_scope_exit([&] { WatchedHost::target = outer; });
      compute(op, stack, device);
    }
    if (op.schema().is_mutable()) {
      widening.writeBack();
      views.settle();
    }
    for (value = stack.end() - op.schema().returns().size();
         value != stack.end();
         ++value) {
      changeTensors(*value, [&](Tensor result) {
        if (result.is_quantized()) {
          fail({Matter::kQuantized, device, spec_.op});
        }
        Tensor moved = views.toDevice(widening.narrow(std::move(result)));
        if (card.lacking && !moved.is_cpu()) {
          checks.checkDtype(card, moved);
        }
        return moved;
      });
    }
  }

  void compute(
      const c10::OperatorHandle& op, Stack& stack, Device device) const {
    try {
      op.redispatchBoxed(onCpu_, &stack);
    } catch (const c10::Error& error) {
      notify({Matter::kCpuError, device, spec_.op, 0, error.msg()});
      throw;
    } catch (const std::runtime_error& error) { // Through the stable ABI.
      notify({Matter::kCpuError, device, spec_.op, 0, error.what()});
      throw;
    }
  }

  static void checkStorage(
      Machine& machine, Device device, const Storage& storage) {
    TORCH_CHECK(
        storage.device() == device,
        "Attempted to set the storage of a tensor on device \"",
        device,
        "\" to a storage on different device \"",
        storage.device(),
        "\"");
    checkOwner(machine, storage);
  }

  at::Generator draw(const IValue& given, const Card& card) const {
    const bool isGiven = given.isGenerator() && given.toGenerator().defined();
    const auto generator = isGiven ? given.toGenerator() : card.generator;
    TORCH_CHECK(
        generator.device().type() == memory_.type,
        "Expected a '",
        memory_.type,
        "' device type for generator but found '",
        generator.device().type(),
        "'");
    auto* random = dynamic_cast<Random*>(generator.unsafeGetGeneratorImpl());
    if (!random) {
      fail({Matter::kRealGenerator, generator.device()});
    }
    return random->draw();
  }

  KernelSpec spec_;
  DispatchKeySet onCpu_;
  Name name_;
  CardMemory& memory_;
};

} // namespace torch_accel_ext::fake
