// An XLA backend for torch 2.16.0, for which there is no torch_xla. Its tensors
// lie in host memory, and its operators run on the CPU at once.
//
// At first it can do what torch_xla 2.9.0's guard can. stand_in.py switches on
// each further ability by name.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/XLAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <mutex>
#include <set>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::kXLA;
using c10::Stream;

constexpr DeviceIndex kDevices = 4;

std::set<std::string> abilities;
bool hasOptedIn = false;
thread_local DeviceIndex current = 0;
thread_local std::array<c10::StreamId, kDevices> currentStreams{};

void require(const char* ability) {
  TORCH_CHECK(abilities.count(ability), "The stand-in has no ", ability);
}

DeviceIndex indexOf(Device device) {
  return device.has_index() ? device.index() : current;
}

// Work is done when a call returns, so there is never anything to wait for.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override {
    return kXLA;
  }
  DeviceIndex deviceCount() const noexcept override {
    return kDevices;
  }
  Device getDevice() const override {
    return {kXLA, current};
  }
  Device exchangeDevice(Device device) const override {
    return {kXLA, std::exchange(current, indexOf(device))};
  }
  void setDevice(Device device) const override {
    current = indexOf(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    current = indexOf(device);
  }
  Stream getStream(Device device) const override {
    const auto index = indexOf(device);
    return Stream(Stream::UNSAFE, {kXLA, index}, currentStreams.at(index));
  }
  Stream exchangeStream(Stream stream) const override {
    const Stream previous = getStream(stream.device());
    currentStreams.at(stream.device_index()) = stream.id();
    return previous;
  }

  Stream getNewStream(Device device, int) const override {
    require("streams");
    static std::atomic<c10::StreamId> last{0};
    return Stream(Stream::UNSAFE, {kXLA, indexOf(device)}, ++last);
  }
  bool queryStream(const Stream&) const override {
    require("streams");
    return true;
  }
  void synchronizeStream(const Stream&) const override {
    require("streams");
  }
  void synchronizeDevice(DeviceIndex) const override {
    require("streams");
  }

  void record(
      void**, const Stream&, DeviceIndex, c10::EventFlag) const override {
    require("events");
  }
  void block(void*, const Stream&) const override {
    require("events");
  }
  bool queryEvent(void*) const override {
    require("events");
    return true;
  }
  void synchronizeEvent(void*) const override {
    require("events");
  }
};

// It caches nothing, and so has nothing to report or release.
struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, c10::free_cpu, {kXLA, current}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override {
    return true;
  }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(
      DeviceIndex) override {
    return {};
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override {}
} deviceAllocator;

// Nothing is really pinned: it remembers which memory it gave out.
struct PinnedAllocator final : c10::Allocator {
  static inline std::mutex mutex;
  static inline std::set<const void*> live;

  static void release(void* data) {
    const std::lock_guard lock(mutex);
    live.erase(data);
    c10::free_cpu(data);
  }
  c10::DataPtr allocate(size_t bytes) override {
    const std::lock_guard lock(mutex);
    void* data = c10::alloc_cpu(bytes);
    live.insert(data);
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} pinnedAllocator;

Tensor emptyStrided(
    c10::IntArrayRef size,
    c10::IntArrayRef stride,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<Device> device,
    std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      size,
      stride,
      &deviceAllocator,
      c10::DispatchKeySet(c10::DispatchKey::XLA),
      c10::dtype_or_default(dtype));
}

Tensor empty(
    c10::IntArrayRef size,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout> layout,
    std::optional<Device> device,
    std::optional<bool> pinned,
    std::optional<c10::MemoryFormat>) {
  const auto stride = c10::contiguous_strides(size);
  return emptyStrided(size, stride, dtype, layout, device, pinned);
}

Tensor onHost(const Tensor& tensor) {
  return at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
}

Tensor copyFrom(const Tensor& from, const Tensor& to, bool) {
  onHost(to).copy_(onHost(from));
  return to;
}

Tensor copyFromAndResize(const Tensor& from, const Tensor& to) {
  if (to.sizes() != from.sizes()) {
    const Tensor resized = to.new_empty(from.sizes());
    to.unsafeGetTensorImpl()->set_storage_keep_dtype(resized.storage());
    to.unsafeGetTensorImpl()->set_sizes_contiguous(from.sizes());
  }
  return copyFrom(from, to, false);
}

void runOnCpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", emptyStrided);
  m.impl("_copy_from", copyFrom);
  m.impl("_copy_from_and_resize", copyFromAndResize);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, XLA, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<runOnCpu>());
}

} // namespace

// torch looks the hooks up by this name.
namespace torch_xla::detail {

struct XLAHooks final : at::XLAHooksInterface {
  bool isBuilt() const override {
    return true;
  }
  bool hasXLA() const override {
    return true;
  }
  bool isAccelerator() const override {
    return hasOptedIn || XLAHooksInterface::isAccelerator();
  }
  bool hasPrimaryContext(DeviceIndex) const override {
    require("primary contexts");
    return true;
  }
  void init() const override {}
  c10::Allocator* getPinnedMemoryAllocator() const override {
    require("pinned memory");
    return &pinnedAllocator;
  }
  bool isPinnedPtr(const void* data) const override {
    const std::lock_guard lock(PinnedAllocator::mutex);
    return PinnedAllocator::live.count(data);
  }
};

} // namespace torch_xla::detail

extern "C" void standInProvide(const char* ability) {
  using namespace at;
  abilities.insert(ability);
  hasOptedIn = abilities.count("opt-in");
  if (ability == std::string("guard")) {
    C10_REGISTER_GUARD_IMPL(XLA, Guard)
  } else if (ability == std::string("hooks")) {
    REGISTER_XLA_HOOKS(torch_xla::detail::XLAHooks)
  } else if (ability == std::string("device allocator")) {
    c10::SetAllocator(kXLA, &deviceAllocator);
  }
}
