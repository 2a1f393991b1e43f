// Fake devices: a c10 backend with the host's memory and the CPU's kernels.
// This is what it offers to bindings.cpp. It knows nothing of Python.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Stream.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

namespace torch_accel_ext::fake {

using c10::Device;
using c10::DeviceIndex;
using c10::DeviceType;

// A bit for each ScalarType.
using Dtypes = uint64_t;

// Python words the errors. This throws, unless the matter is a watched dtype
// that the card has. testing/_machine/refusals.py lists the matters.
using Report = void (*)(
    const char* matter,
    Device,
    const std::string& op,
    const std::string& detail);
extern Report report;

struct CardSpec {
  size_t capacity;
  Dtypes watched;
};

struct MachineSpec {
  std::optional<DeviceType> type; // Without one, torch has no accelerator.
  int slots;
  size_t hostRoom;
  uint64_t seed;
};

// Hides the earlier machine until `leave`. A machine on PrivateUse1 stands
// apart from that stack, and lasts until the next one replaces it. `farewell`
// is the error for tensors that outlive the machine.
void enter(const MachineSpec&, const std::string& farewell);
void leave();
// Fills the first slots. A mask may change them until the runtime starts.
void showCards(DeviceType, const std::vector<CardSpec>&);
// Whether a tensor or event of this type has outlived its machine.
bool hasSurvivors(DeviceType);
// Removes the type's guard, allocator and kernels, which `leave` does not.
void withdraw(DeviceType);

// How an operator runs. The first three give the CPU's kernel host views.
enum class Way {
  kSameDevice, // All tensors are on one device.
  kOrScalars,  // An input may also be a scalar or indices on the CPU.
  kAnywhere,
  kDirect, // The CPU's kernel suits any device, and gets the tensors as given.
  kComposite, // The same for the kernel that is made of other operators.
  kCpuOnly,   // The card lacks it.
  kRefused,   // Only a real card has it.
};

struct KernelSpec {
  std::string op, overload;
  c10::DispatchKey cpuKey; // Such as SparseCPU, for SparseCUDA.
  Way way;
  Dtypes watched;
  Dtypes widened; // The card has these, and the CPU computes them as doubles.
};

// Skips an operator and key that have our kernel already.
void addKernels(DeviceType, const std::vector<KernelSpec>&);

// Makes a device the current one in every thread.
void selectEverywhere(Device);
// From now on every operator fails, as in a fork of a process that has begun.
void breakRuntime(DeviceType);
// From now on this thread counts the real devices.
void showRealCount();

at::Generator defaultGenerator(Device);
at::Generator newGenerator(Device);

struct Gauge {
  int64_t current = 0, peak = 0, allocated = 0, freed = 0;
};
enum Measure { kBlocks, kAllocated, kRequested, kReserved, kMeasures };
enum Pool { kAll, kSmall, kLarge, kPools };
struct Usage {
  std::array<std::array<Gauge, kPools>, kMeasures> gauges;
  int64_t failures = 0, growths = 0, shrinks = 0, emptyings = 0;
};

void resize(c10::StorageImpl*, size_t size);
Usage usage(Device);
void limitMemory(Device, size_t capacity);
void emptyCache(DeviceType);
void resetPeaks(Device);
void resetTotals(Device);

} // namespace torch_accel_ext::fake
