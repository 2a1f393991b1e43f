#include "core.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <limits>
#include <type_traits>

namespace torch_accel_ext {
namespace {

using c10::DeviceType;
using c10::impl::hasDeviceGuardImpl;
using c10::impl::VirtualGuardImpl;

constexpr int64_t kIndices = std::numeric_limits<c10::DeviceIndex>::max() + 1;

struct Table {
  std::atomic<bool> started{false};
  std::array<std::atomic<const Record*>, kIndices> records{};
};

const Host* host = nullptr;
std::array<std::atomic<Table*>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> tables{};

DeviceType accelerator() {
  if (c10::is_privateuse1_backend_registered()) {
    return DeviceType::PrivateUse1;
  }
  // Stock torch never reports XLA, so with its guard around the host decides.
  if (hasDeviceGuardImpl(DeviceType::XLA)) {
    return host->accelerator();
  }
  // Only the two above can displace an accelerator once torch has one, and
  // asking torch each time would take a quarter of a query.
  static std::atomic<DeviceType> known{DeviceType::CPU};
  if (known == DeviceType::CPU) {
    const auto type = at::getAccelerator(/*checked=*/false);
    if (!type) {
      return host->accelerator();
    }
    known = *type;
  }
  return known;
}

int64_t currentIndex(DeviceType type, Table& table) {
  if (!table.started) {
    host->start(type);
    table.started = true;
  }
  if (!hasDeviceGuardImpl(type)) {
    return host->currentIndex(type);
  }
  const c10::Device device = VirtualGuardImpl(type).getDevice();
  return device.has_index() ? device.index() : 0;
}

template <typename Guard, typename = void>
constexpr bool kCanName = false;
template <typename Guard>
constexpr bool kCanName<
    Guard,
    std::void_t<decltype(std::declval<Guard>().getDeviceName(
        std::declval<c10::Device>()))>> = true;

template <typename Guard>
std::optional<std::string> askGuard([[maybe_unused]] c10::Device device) {
  if constexpr (kCanName<Guard>) {
    // In-tree guards only. A plug-in that was built before the method existed
    // has no slot for it: the call would crash, and that cannot be detected.
    if ((device.is_cuda() || device.is_xpu() || device.is_mps()) &&
        hasDeviceGuardImpl(device.type())) {
      return Guard(device.type()).getDeviceName(device);
    }
  }
  return std::nullopt;
}

} // namespace

void setHost(const Host* newHost) {
  host = newHost;
  for (size_t type = 0; type < tables.size(); ++type) {
    forget(static_cast<DeviceType>(type));
  }
  // A runtime may not survive a fork. Let the host say so, and not only for
  // the devices that the parent happened to leave out.
  pthread_atfork(nullptr, nullptr, [] {
    for (auto& table : tables) {
      table.load()->started = false;
      for (auto& record : table.load()->records) {
        record = nullptr;
      }
    }
  });
}

const Record& lookup(const Query& query) {
  const DeviceType type = query.type ? *query.type : accelerator();
  Table& table = *tables[static_cast<size_t>(type)];
  const int64_t index = query.index ? *query.index : currentIndex(type, table);
  if (index >= 0 && index < kIndices) {
    if (const Record* known = table.records[index]) {
      return *known;
    }
  }
  // Threads that miss together each ask, and each answer is as good.
  const Record* record = host->describe(type, index).release();
  table.records.at(index) = record;
  return *record;
}

const Record& lookup(const std::string& device) {
  return lookup(host->parse(device));
}

const std::string& getDeviceName() {
  return lookup(Query{}).name;
}

void forget(DeviceType type) {
  // The old table stays allocated, about 1 KiB: a query in flight may still
  // store the old provider's answer there, where nobody will read it.
  tables[static_cast<size_t>(type)] = new Table();
}

std::optional<int> guardDeviceCount(DeviceType type) {
  if (!hasDeviceGuardImpl(type)) {
    return std::nullopt;
  }
  return VirtualGuardImpl(type).deviceCount();
}

std::optional<std::string> guardDeviceName(c10::Device device) {
  return askGuard<VirtualGuardImpl>(device);
}

} // namespace torch_accel_ext
