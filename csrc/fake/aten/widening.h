// Has the CPU compute a call of half precision in float32. The copies are the
// host's, and count against no card.
#pragma once

#include "../fake.h"
#include "arguments.h"

namespace torch_accel_ext::fake {

class Widening {
 public:
  // Floats that differ are left as they are, for the kernel to refuse.
  Widening(const KernelSpec& spec, c10::ArrayRef<IValue> arguments) {
    if (spec.widens == Widens::kNever ||
        (spec.widens == Widens::kForLargeNumbers &&
         std::none_of(arguments.begin(), arguments.end(), isLargeNumber))) {
      return;
    }
    Dtypes floats = 0;
    for (const IValue& value : arguments) {
      eachTensor(value, [&](const Tensor& tensor) {
        const auto real = c10::toRealValueType(tensor.scalar_type());
        floats |=
            c10::isFloatingType(real) && !isNumber(tensor) ? bitOf(real) : 0;
        narrow_ = real == c10::kHalf || real == c10::kBFloat16 ? real : narrow_;
      });
    }
    narrow_ = narrow_ && !(floats & ~bitOf(*narrow_)) ? narrow_ : std::nullopt;
  }

  size_t factor() const {
    return narrow_ ? 2 : 1;
  }

  Tensor widen(Tensor tensor, const c10::Argument& parameter) {
    if (!narrow_) {
      return tensor;
    }
    Tensor wide = cast(tensor, *narrow_, c10::kFloat);
    if (parameter.alias_info() && !wide.is_same(tensor)) {
      written_.emplace_back(std::move(tensor), wide);
    }
    return wide;
  }

  void writeBack() const {
    for (const auto& [given, wide] : written_) {
      if (given.sizes() != wide.sizes()) {
        given.resize_as_(
            wide.to(given.scalar_type()),
            wide.is_sparse() ? std::nullopt
                             : std::optional(c10::MemoryFormat::Preserve));
      }
      given.copy_(wide);
    }
  }

  Tensor narrow(Tensor result) const {
    for (const auto& [given, wide] : written_) {
      if (wide.is_same(result)) {
        return given;
      }
    }
    return narrow_ ? cast(result, c10::kFloat, *narrow_) : std::move(result);
  }

 private:
  static bool isNumber(const Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->is_wrapped_number();
  }

  // Whether it is a number beyond float16's range.
  static bool isLargeNumber(const IValue& value) {
    double number = value.isDouble() ? value.toDouble()
                    : value.isInt()  ? value.toInt()
                                     : 0;
    if (value.isTensor() && isNumber(value.toTensor())) {
      const Tensor& tensor = value.toTensor();
      if (tensor.scalar_type() == c10::kDouble) {
        number = *tensor.const_data_ptr<double>();
      } else if (tensor.scalar_type() == c10::kLong) {
        number = *tensor.const_data_ptr<int64_t>();
      }
    }
    return std::abs(number) > 65504;
  }

  static Tensor cast(const Tensor& tensor, ScalarType from, ScalarType to) {
    if (c10::toRealValueType(tensor.scalar_type()) != from) {
      return tensor;
    }
    return tensor.to(tensor.is_complex() ? c10::toComplexType(to) : to);
  }

  std::optional<ScalarType> narrow_;
  std::vector<std::pair<Tensor, Tensor>> written_; // As given, and wide.
};

} // namespace torch_accel_ext::fake
