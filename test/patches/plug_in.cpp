// An out-of-tree backend with two devices. Unless IMPLEMENTS_IDENTITY is
// defined, it overrides only what torch 2.16.0 requires.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <utility>

namespace {

using c10::Device;
using c10::Stream;

int identityCalls = 0;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  explicit Guard(c10::DeviceType type) : current(type, 0) {}

  c10::DeviceType type() const override {
    return current.type();
  }
  Device exchangeDevice(Device device) const override {
    return std::exchange(current, device);
  }
  Device getDevice() const override {
    return current;
  }
  void setDevice(Device device) const override {
    current = device;
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    current = device;
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    return stream;
  }
  c10::DeviceIndex deviceCount() const noexcept override {
    return 2;
  }

#ifdef IMPLEMENTS_IDENTITY
  std::string getDeviceName(Device device) const override {
    return "Guard's name " + std::to_string(asked(device));
  }
  std::optional<c10::DeviceUuid> getDeviceUuid(Device device) const override {
    return c10::DeviceUuid{0xac, 0, asked(device)};
  }
  uint8_t asked(Device device) const {
    ++identityCalls;
    const auto index = device.index();
    TORCH_CHECK(index >= 0 && index < deviceCount(), "Index out of range");
    return index;
  }
#endif

  mutable Device current;
};

} // namespace

extern "C" {

void plugInRegister(const char* deviceType) {
  const auto type = Device(deviceType).type();
  c10::impl::DeviceGuardImplRegistrar(type, new Guard(type));
}

void plugInRegisterNoOp() {
  using NoOp = c10::impl::NoOpDeviceGuardImpl<c10::kPrivateUse1>;
  c10::impl::DeviceGuardImplRegistrar(c10::kPrivateUse1, new NoOp());
}

int plugInIdentityCalls() {
  return identityCalls;
}

} // extern "C"
