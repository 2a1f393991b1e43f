// The calls of fake.h that read or change a machine.

#include "guard.h"
#include "host_memory.h"
#include "random.h"

namespace torch_accel_ext::fake {

void awaitUse() {
  state.awaitsUse = true;
}

void showCards(DeviceType type, const std::vector<CardSpec>& specs) {
  const auto machine = machineOf(type);
  Locked locked;
  for (size_t i = 0; i < specs.size(); ++i) {
    static_cast<CardSpec&>(machine->cards.at(i)) = specs[i];
  }
  machine->count = static_cast<DeviceIndex>(specs.size());
}

void selectEverywhere(Device device) {
  const auto machine = machineOf(device.type());
  machine->selected = indexOn(machine, device);
  ++machine->selections;
}

void breakRuntime(DeviceType type) {
  machineOf(type)->isBroken = true;
}

void showRealCount() {
  countsRealDevices = true;
}

int priorityOf(c10::Stream stream) {
  return withCard(stream.device(), [&](Card& card) {
    return card.streams[stream.id()].priority;
  });
}

at::Generator defaultGenerator(Device device) {
  return withCard(device, [](Card& card) { return card.generator; });
}

at::Generator newGenerator(Device device) {
  return at::make_generator<Random>(device, c10::default_rng_seed_val);
}

void resize(const Storage& storage, size_t size) {
  TORCH_CHECK(
      storage.resizable(), "Trying to resize storage that is not resizable");
  const auto machine = machineOf(storage.device_type());
  const auto index = indexOn(machine, storage.device());
  checkOwner(*machine, storage);
  checkRoom(*machine, index, size, size);
  auto* impl = storage.unsafeGetStorageImpl();
  auto fresh = adopt(
      machine, index, c10::GetCPUAllocator()->allocate(size), size, storage);
  static const Name name = nameOf("resize_");
  Launch launch(
      machine, currentStream(machine, {storage.device_type(), index}), name);
  if (const size_t kept = std::min(size, storage.nbytes())) {
    launch.begin(
        {{nullptr, Bytes::of(uintptr_t(storage.data()), kept), false}});
    std::memcpy(fresh.get(), storage.data(), kept);
  }
  impl->set_data_ptr_noswap(std::move(fresh));
  impl->set_nbytes(size);
  launch.give(storage);
}

void moveInto(const Storage& storage, const Storage& shared) {
  // These are torch's words.
  TORCH_CHECK(
      !storage.unsafeGetStorageImpl()->received_cuda(),
      "Attempted to send CUDA tensor received from another process; this is "
      "not currently supported. Consider cloning before sending.");
  const auto machine = machineOf(storage.device_type());
  checkOwner(*machine, storage);
  auto* block = blockOf(storage);
  TORCH_CHECK(block, "only memory from torch's allocator can be shared");
  c10::DataPtr memory = lend(shared);
  // A queue calls this from its own thread. While we hold the lock no kernel
  // begins, and none may be using the old address.
  for (;; std::this_thread::yield()) {
    if (Locked locked; state.runningKernels == 0) {
      std::memcpy(memory.get(), storage.data(), block->size);
      relocate(*block, storage, memory.get());
      if (block->twin) {
        relocate(owner(*block), block->twin, memory.get());
      }
      std::swap(memory, owner(*block).host);
      return;
    }
  }
}

Storage receive(Device device, const Storage& shared) {
  const auto machine = machineOf(device.type());
  Storage storage(Storage::use_byte_size_t(), 0, c10::DataPtr());
  storage.unsafeGetStorageImpl()->set_received_cuda(true);
  fill(machine, indexOn(machine, device), storage, shared);
  return storage;
}

void pin(const void* address, size_t size) {
  Locked locked;
  if (size) {
    HostRanges::all[uintptr_t(address)] = {address, size, true};
    return;
  }
  // torch's allocator uses such memory again only when its copies have ended.
  HostRanges::all.erase(uintptr_t(address));
  for (const auto& machine : state.stack) {
    machine->order.ofHost.erase(address);
  }
  if (state.simulated) {
    state.simulated->order.ofHost.erase(address);
  }
}

std::optional<Span> findSpan(DeviceType type, const void* address) {
  return findSpan(*machineOf(type), address);
}

DeviceStats statistics(Device device) {
  return withCard(device, [](Card& card) { return completed(card.stats); });
}

void limitMemory(Device device, size_t capacity) {
  withCard(device, [&](Card& card) { card.capacity = capacity; });
}

void emptyCache(DeviceType type) {
  const auto machine = machineOf(type);
  for (DeviceIndex index = 0; index < machine->count; ++index) {
    // To free memory, the runtime waits for the device.
    Card& card = machine->cards[index];
    if (Locked(), unreserved(card, kAll) < 0 && !machine->captures) {
      waitFor({type, index}, std::nullopt, Wait::kPerhaps, "empty_cache");
    }
    (void)(Locked(), dropCache(card));
  }
}

void resetPeaks(Device device) {
  withCard(device, [](Card& card) {
    eachStat(card.stats, [](auto& stat) { stat.reset_peak(); });
  });
}

void resetTotals(Device device) {
  withCard(device, [](Card& card) {
    DeviceStats& stats = card.stats;
    eachStat(stats, [](auto& stat) { stat.reset_accumulated(); });
    stats.num_ooms = stats.num_sync_all_streams = 0;
    stats.num_device_alloc = stats.num_device_free = 0;
  });
}

} // namespace torch_accel_ext::fake
