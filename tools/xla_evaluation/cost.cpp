// Prints what one call of getAccelerator costs: the nanoseconds without the XLA
// patch's lines, those with them, and the allocations with them. The arguments
// are the abilities of the stand-in.

#include <ATen/DeviceAccelerator.h>
#include <ATen/detail/XLAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

extern "C" void standInProvide(const char* ability);

namespace {

using namespace at;

constexpr int kCalls = 20000;
constexpr int kRounds = 200;
size_t allocations = 0;
volatile bool answer = false;

template <bool isPatched>
double nanoseconds() {
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < kCalls; ++call) {
    auto device_type = getAccelerator(false);
    if constexpr (isPatched) {
#include "getAccelerator.inc"
    }
    answer = device_type == kXLA;
  }
  const auto time = std::chrono::steady_clock::now() - start;
  return std::chrono::duration<double, std::nano>(time).count() / kCalls;
}

} // namespace

void* operator new(size_t bytes) {
  ++allocations;
  return std::malloc(bytes);
}

int main(int count, char** arguments) {
  std::for_each(arguments + 1, arguments + count, standInProvide);
  nanoseconds<true>(); // The first call may allocate.
  allocations = 0;
  double before = 1e9, after = 1e9;
  for (int round = 0; round < kRounds; ++round) {
    before = std::min(before, nanoseconds<false>());
    after = std::min(after, nanoseconds<true>());
  }
  std::printf("%f %f %f\n", before, after, 1. * allocations / kCalls / kRounds);
}
