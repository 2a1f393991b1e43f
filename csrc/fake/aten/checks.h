// What a card requires of a call's arguments.
#pragma once

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/op_registration/adaption.h>

#include "../runtime/memory.h"
#include "arguments.h"
#include "sparse.h"

namespace torch_accel_ext::fake {

struct Checks {
  struct Named {
    std::optional<Device> device;
    bool isMixed = false; // Whether they also name another, or the CPU.
  };

  // Checks each argument by itself. Returns the device that they name.
  Named admit() const {
    const DeviceType type = *machine->type;
    if (machine->isBroken) {
      fail({Matter::kForked, type});
    }
    Named named;
    for (const IValue& value : arguments) {
      eachTensor(value, [&](const Tensor& tensor) {
        const Device own = tensor.device();
        if (own.type() == type) {
          checkMemory(isSparse(tensor) ? piecesOf(tensor).back() : tensor);
          checkDtype(machine->cards[indexOn(machine, own)], tensor);
          named.device = named.device.value_or(own);
        }
        named.isMixed |= named.device != own;
      });
      if (value.isDevice() && value.toDevice().type() == type) {
        named = {value.toDevice(), true};
      }
    }
    return named;
  }

  void checkDevices(Device device) const {
    if (spec.way == Way::kOrScalars) {
      checkOrScalars(device);
    } else if (
        spec.way == Way::kSameDevice || spec.way == Way::kReshaping ||
        spec.way == Way::kGpuOnly) {
      checkSameDevice(device);
    }
  }

  void checkDtype(const Card& card, const Tensor& tensor) const {
    if (card.lacking & bitOf(tensor.scalar_type())) {
      fail({Matter::kLackingDtype, tensor.device(), spec.op});
    }
  }

  bool meets(const Trigger& trigger) const {
    bool isMet =
        trigger.always || (trigger.ifDeterministic &&
                           at::globalContext().deterministicAlgorithms());
    Signature signature = 0;
    for (const IValue& value : arguments) {
      bool isFirst = true;
      eachTensor(value, [&](const Tensor& tensor) {
        if (!tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
          isMet |= (trigger.dtypes & bitOf(tensor.scalar_type())) != 0;
          isMet |= trigger.ifOnCpu && tensor.is_cpu();
          isMet |= trigger.ifStrided && tensor.layout() == c10::kStrided &&
                   !tensor.is_contiguous();
          isMet |=
              trigger.leastElements && tensor.numel() >= trigger.leastElements;
          if (std::exchange(isFirst, false)) {
            signature = extended(signature, tensor.scalar_type());
          }
        }
      });
    }
    return isMet || trigger.signatures.count(signature);
  }

  const KernelSpec& spec;
  const std::shared_ptr<Machine>& machine;
  const std::vector<c10::Argument>& parameters;
  c10::ArrayRef<IValue> arguments;

 private:
  void checkMemory(const Tensor& tensor) const {
    if (!tensor.has_storage()) {
      return;
    }
    checkOwner(*machine, tensor.storage());
    if (spec.way >= Way::kReshaping || tensor.is_nested() || !tensor.numel()) {
      return;
    }
    const size_t needed =
        tensor.is_contiguous()
            ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
            : at::detail::computeStorageNbytes(
                  tensor.sizes(),
                  tensor.strides(),
                  tensor.itemsize(),
                  tensor.storage_offset());
    if (needed > tensor.storage().nbytes()) {
      fail({Matter::kShrunkStorage, tensor.device(), spec.op, needed});
    }
  }

  // Whether the argument has a place of its own, which is then checked.
  bool hasOwnPlace(size_t i, const Tensor& tensor, Device device) const {
    if (tensor.device() == device ||
        tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      return false;
    }
    const auto found = spec.places.find(parameters[i].name());
    if (found == spec.places.end()) {
      return false;
    }
    const auto needed = tensor.dim()      ? Place::kAnywhere
                        : tensor.is_cpu() ? Place::kOrScalar
                                          : Place::kOrAnyScalar;
    requireTogether(found->second >= needed, device, tensor);
    return true;
  }

  static void requireTogether(
      bool isFine, Device device, const Tensor& tensor) {
    TORCH_CHECK(
        isFine,
        "Expected all tensors to be on the same device, but found at least two "
        "devices, ",
        device,
        " and ",
        tensor.device(),
        "!");
  }

  void checkSameDevice(Device device) const {
    std::optional<Device> first;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const c10::Argument& parameter = parameters[i];
      eachTensor(arguments[i], [&](const Tensor& tensor) {
        if (hasOwnPlace(i, tensor, device)) {
          return;
        }
        // torch's generated wrappers overlook arguments that need a keyword.
        const bool isSeen = !parameter.kwarg_only() || parameter.is_out() ||
                            spec.places.count(parameter.name());
        if (isSeen && first.value_or(tensor.device()) != tensor.device()) {
          c10::impl::common_device_check_failure(
              *first, tensor, wrapper().c_str(), parameter.name().c_str());
        }
        first = first.value_or(tensor.device());
      });
    }
  }

  void checkOrScalars(Device device) const {
    // Indices may have chosen the device. The rest go with the indexed tensor.
    const bool isIndexed = isIndices(1);
    device = isIndexed ? arguments[0].toTensor().device() : device;
    for (size_t i = 0; i < parameters.size(); ++i) {
      eachTensor(arguments[i], [&](const Tensor& tensor) {
        if (tensor.device() == device || hasOwnPlace(i, tensor, device)) {
          return;
        }
        if (isIndices(i)) { // To write, torch moves them.
          TORCH_CHECK(
              tensor.is_cpu() || parameters[0].alias_info(),
              "indices should be either on cpu or on the same device as the "
              "indexed tensor (",
              device,
              ")");
        } else {
          const bool isScalar =
              tensor.dim() == 0 && (tensor.is_cpu() || isIndexed);
          requireTogether(
              isScalar && !parameters[i].alias_info(), device, tensor);
        }
      });
    }
  }

  // By the schema: TorchScript passes a list of another type than Python does.
  bool isIndices(size_t i) const {
    return i < arguments.size() && arguments[i].isList() &&
           parameters[i].name() == "indices";
  }

  std::string wrapper() const {
    const auto name = spec.op.substr(spec.op.rfind(':') + 1);
    return c10::str(
        "wrapper_",
        c10::DeviceTypeName(*machine->type),
        "_",
        spec.overload,
        "_",
        name);
  }
};

} // namespace torch_accel_ext::fake
