// Fake devices: a c10 backend with the host's memory and the CPU's kernels.
// This is what it offers to bindings.cpp. It knows nothing of Python.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/function_schema.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>
#include <torch/version.h>

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "work.h"

// Each method that replaces one of torch's is marked `override`, so that a
// rename does not compile. This marks those that older releases lack.
#define TORCH_SINCE(minor) \
  (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace torch_accel_ext::fake {

using c10::Device;
using c10::DeviceIndex;
using c10::DeviceType;
using c10::ScalarType;
using c10::Storage;
using c10::CachingDeviceAllocator::DeviceStats;

// A bit for each ScalarType.
using Dtypes = uint64_t;

inline Dtypes bitOf(ScalarType dtype) {
  return Dtypes{1} << static_cast<int>(dtype);
}

// What Python is told of. It words the errors, and so throws, except as noted.
enum class Matter {
  kUsed,     // An operator runs, the first since `awaitUse`. No error.
  kWait,     // The host waits, in torch's debug mode. Python may only warn.
  kCpuError, // The CPU's kernel has failed. Its own error follows, if no other.
  kLackingDtype, // An operator has met a dtype that the card lacks.
  kNoMachine,
  kBadIndex,
  kCardMemory,
  kHostMemory,
  kForked,
  kOtherMachine,
  kRealTensor,
  kRealGenerator,
  kShrunkStorage,
  kEventsApart,
  kCpuOnly,
  kGpuOnly,
  kQuantized,
  kCaptureOfSparse,
  kCaptureOfPageable,
  // These are errors of CUDA's runtime.
  kIllegalState,
  kCaptureUnsupported,
  kCaptureInvalidated,
  kCaptureMerge,
  kCaptureUnjoined,
  kCaptureIsolation,
  kCaptureImplicit,
  kCapturedEvent,
  kCaptureWrongThread,
};

struct Notice {
  Matter matter;
  Device device;
  std::string op = "";
  size_t size = 0;
  std::string words = "";
};

extern void (*notify)(const Notice&);
void awaitUse();

struct CardSpec {
  size_t capacity;
  Dtypes lacking;
};

struct MachineSpec {
  std::optional<DeviceType> type; // Without one, torch has no accelerator.
  int slots;
  size_t hostRoom;
  uint64_t seed;
  std::string farewell; // The error for tensors that outlive the machine.
};

// Hides the earlier machine until `leave`. A machine on PrivateUse1 stands
// apart from that stack, and lasts until the next one replaces it.
void enter(const MachineSpec&);
void leave();
// Fills the first slots. A mask may change them until the runtime starts.
void showCards(DeviceType, const std::vector<CardSpec>&);
// Whether a tensor or event of this type has outlived its machine.
bool hasSurvivors(DeviceType);
// Removes the type's guard, allocator and kernels, which `leave` does not.
void withdraw(DeviceType);

// How an operator runs. The first four give the CPU's kernel host views.
enum class Way {
  kSameDevice, // All tensors are on one device.
  kOrScalars,  // An input may also be a scalar or indices on the CPU.
  kAnywhere,
  kReshaping, // As the first, but it may get a tensor whose storage has shrunk.
  kDirect, // The CPU's kernel suits any device, and gets the tensors as given.
  kComposite, // The same for the kernel that is made of other operators.
  kCpuOnly,   // The card lacks it.
  kGpuOnly,   // Only a real card has it.
};

// Where a kernel stands in the dispatcher, beside the type of device.
enum class Layer { kDense, kNested, kCoo, kCompressed, kQuantized, kAutograd };

// Where an argument may be, if that is an exception to the operator's way.
enum class Place { kOnCard, kOrScalar, kOrAnyScalar, kAnywhere };

// Which memory of its arguments an operator uses.
enum class Reach {
  kNone, // It launches nothing, though it may allocate.
  kCopy,
  kWhole,
  kPart,    // Of the first, only what the values of the others choose.
  kIndices, // The same, with a list of indices.
};

// The dtypes of the arguments that hold tensors, in their order.
using Signature = uint64_t;

inline Signature extended(Signature signature, ScalarType dtype) {
  return signature * 67 + static_cast<int>(dtype) + 1;
}

// The calls of an operator that its rules must see. No other call leaves C++.
struct Trigger {
  bool always;
  bool ifDeterministic;
  bool ifStrided;        // An argument is not contiguous.
  bool ifOnCpu;          // An argument is a tensor of the CPU's.
  Dtypes dtypes;         // An argument has one of these.
  int64_t leastElements; // An argument has so many, unless this is 0.
  std::set<Signature> signatures;
};

// When the CPU computes half precision in float32, and rounds once.
enum class Widens { kNever, kForLargeNumbers, kAlways };

struct KernelSpec {
  std::string op, overload;
  Layer layer;
  Way way;
  std::map<std::string, Place> places;
  Widens widens;
  std::optional<Trigger> trigger;
  Reach reach;
  Wait wait; // In each call. A rule may say that one waits more.
};

// A call that has passed the checks of its devices, for the rules in Python.
struct Call {
  const c10::FunctionSchema& schema;
  Device device;
  std::vector<c10::IValue> arguments;
  // Replaces the arguments on the stack by the results, as without rules.
  std::function<void(std::vector<c10::IValue>&)> run;
  std::function<void(Wait)> wait;
};

// Returns the call's results.
extern std::vector<c10::IValue> (*consult)(Call);

// Skips an operator and layer that have our kernel already.
void addKernels(DeviceType, const std::vector<KernelSpec>&);

// Makes a device the current one in every thread.
void selectEverywhere(Device);
// From now on every operator fails, as in a fork of a process that has begun.
void breakRuntime(DeviceType);
// From now on this thread counts the real devices.
void showRealCount();
int priorityOf(c10::Stream);

at::Generator defaultGenerator(Device);
at::Generator newGenerator(Device);

void resize(const Storage&, size_t size);
// Moves a card's storage into memory of the host's that processes share.
void moveInto(const Storage&, const Storage& shared);
// A card's storage for such memory of another process.
Storage receive(Device, const Storage& shared);
// A size of 0 undoes it.
void pin(const void* address, size_t size);

struct Span {
  Device device;
  uintptr_t start;
  size_t size;
};
// The allocation on a card that holds this address.
std::optional<Span> findSpan(DeviceType, const void* address);

DeviceStats statistics(Device);
void limitMemory(Device, size_t capacity);
void emptyCache(DeviceType);
void resetPeaks(Device);
void resetTotals(Device);

} // namespace torch_accel_ext::fake
