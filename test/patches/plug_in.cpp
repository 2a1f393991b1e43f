// An out-of-tree backend with two devices. Unless IMPLEMENTS_IDENTITY is
// defined, it overrides only what torch 2.16.0 requires.

#include <c10/core/impl/DeviceGuardImplInterface.h>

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
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device);
  }
  Stream exchangeStream(Stream stream) const override {
    return stream;
  }
  c10::DeviceIndex deviceCount() const noexcept override {
    return 2;
  }

#ifdef IMPLEMENTS_IDENTITY
  std::string getDeviceName(Device device) const override {
    ++identityCalls;
    return "Guard's name " + std::to_string(device.index());
  }
  std::optional<c10::DeviceUuid> getDeviceUuid(Device) const override {
    ++identityCalls;
    return std::nullopt;
  }
#endif

  mutable Device current;
};

} // namespace

extern "C" {

void plugInRegister(const char* deviceType) {
  const auto type = Device(deviceType).type();
  c10::impl::registerDeviceGuard(type, new Guard(type));
}

int plugInIdentityCalls() {
  return identityCalls;
}

} // extern "C"
