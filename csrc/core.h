// Finds the device that a query means and remembers the answer. Nothing here
// knows of Python, and nothing takes a lock: a query cannot deadlock with the
// GIL, and a fork cannot catch one half way.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace torch_accel_ext {

// What is known of one device. A cached record is never freed, so references
// to it stay valid without a lock.
struct Record {
  virtual ~Record() = default;
  std::string name;
  std::optional<std::string> uuid; // In canonical text form.
};

// A device as the caller gave it. An absent part means the current one. The
// index is wide because c10::DeviceIndex wraps 256 around to 0.
struct Query {
  std::optional<c10::DeviceType> type;
  std::optional<int64_t> index;
};

inline Query toQuery(c10::Device device) {
  if (device.has_index()) {
    return {device.type(), device.index()};
  }
  return {device.type(), std::nullopt};
}

// The slow path: what the core asks when c10 and the cache have no answer.
// Any method may be called from any thread, and may throw.
struct Host {
  virtual ~Host() = default;
  // Throws if there is no accelerator.
  virtual c10::DeviceType accelerator() const = 0;
  virtual Query parse(const std::string& device) const = 0;
  // Starts the backend, so that its guard can be read.
  virtual void start(c10::DeviceType type) const = 0;
  // Only asked for a type that has no guard.
  virtual int64_t currentIndex(c10::DeviceType type) const = 0;
  // Throws for an index that is out of range or beyond c10::DeviceIndex.
  virtual std::unique_ptr<Record> describe(
      c10::DeviceType type, int64_t index) const = 0;
};

// Must be called once, before any query. The host must never be destroyed.
void setHost(const Host* host);

// May start the backend. Creates no context and switches no device.
const Record& lookup(const Query& query);
const Record& lookup(const std::string& device);

// The name of this thread's current device on the current accelerator.
const std::string& getDeviceName();

// Drops the cached answers for a type whose provider has changed.
void forget(c10::DeviceType type);

// The number of devices that the type's guard reports, if it has a guard.
std::optional<int> guardDeviceCount(c10::DeviceType type);

// The guard's own answer, on a torch whose guards can name their devices.
std::optional<std::string> guardDeviceName(c10::Device device);

} // namespace torch_accel_ext
