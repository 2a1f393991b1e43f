// Host memory that is labelled with a device and counted against its card.
#pragma once

#include <c10/core/CPUAllocator.h>

#include "../intrusions.h"
#include "statistics.h"

namespace torch_accel_ext::fake {

// What there is too little of, if anything. The caller holds the lock.
inline std::optional<Matter> shortage(
    Machine& machine, DeviceIndex index, size_t onCard, size_t onHost) {
  Card& card = machine.cards[index];
  // A capture may use its pool's again, and a replay allocates nothing.
  const size_t used = card.stats.allocated_bytes[kAll].current +
                      (machine.captures ? 0 : card.held[kAll]);
  onCard = ownThread.isReplaying ? 0 : onCard;
  if (onCard > card.capacity ||
      (onCard && used + rounded(onCard) > card.capacity)) {
    ++card.stats.num_ooms;
    return Matter::kCardMemory;
  }
  return onHost > machine.hostRoom ? std::optional(Matter::kHostMemory)
                                   : std::nullopt;
}

inline void checkRoom(
    Machine& machine, DeviceIndex index, size_t onCard, size_t onHost) {
  if (const auto matter =
          (Locked(), shortage(machine, index, onCard, onHost))) {
    fail({*matter, Device(*machine.type, index), "", onCard});
  }
}

inline void release(void* context);

// Memory that has come back in another wrapper, as through DLPack, has none.
inline Block* blockOf(const Storage& storage) {
  return storage.data_ptr().cast_context<Block>(&release);
}

// The one that has the block's memory and history.
inline Block& owner(Block& block) {
  return block.twin ? *blockOf(block.twin) : block;
}

inline Bytes bytesOf(const Block& block) {
  return Bytes::of(uintptr_t(block.place->first), block.size);
}

// The caller holds the lock, as for the next two.
inline void record(Block& block, const Lane& lane) {
  auto& all = block.recorded;
  if (std::find(all.begin(), all.end(), &lane) == all.end()) {
    all.push_back(&lane);
  }
}

inline void relocate(Block& block, const Storage& storage, void* address) {
  auto node = block.machine->blocks.extract(block.place);
  node.key() = address;
  block.place = block.machine->blocks.insert(std::move(node));
  storage.set_data_ptr({address, &block, &release, storage.device()})
      .release_context();
}

inline void returnToPool(Block& block, Pool& pool) {
  hold(owner(block), true);
  for (Use& use : owner(block).captured) {
    use.hazard = Hazard::kReuse;
  }
  // A capture cannot ask when the streams that were recorded are done with it.
  pool.free.emplace(
      std::pair(block.recorded.empty() ? block.home : nullptr, block.size),
      block.twin);
}

inline void release(void* context) {
  Block& block = *static_cast<Block*>(context);
  Machine& machine = *block.machine;
  if (const auto* trace = tracer(*machine.type);
      trace && block.size && !block.isUncounted) {
    (*trace)->trace_gpu_memory_deallocation(
        *machine.type, bytesOf(block).start);
  }
  // Both are destroyed after the lock is released.
  const auto pool = block.pool ? block.pool->lock() : nullptr;
  Blocks::node_type gone;
  Locked locked;
  account(block, -1);
  hold(block, false);
  if (pool) {
    returnToPool(block, *pool);
  } else if (!block.pool) {
    owner(block).isFreed = true;
    if (block.home) {
      machine.order.free(
          *block.home,
          rounded(block.size),
          owner(block).history,
          block.recorded);
    }
  }
  gone = machine.blocks.extract(block.place);
}

// Makes host memory the card's. It may be told the storage that will hold it.
inline c10::DataPtr adopt(
    const std::shared_ptr<Machine>& machine,
    DeviceIndex index,
    c10::DataPtr host,
    size_t size,
    const Storage& storage = {}) {
  const Device device(*machine->type, index);
  const bool isUncounted =
      ownThread.isReplaying ||
      (storage && storage.unsafeGetStorageImpl()->received_cuda());
  size = host ? size : 0; // A tensor that is known to be zero has no memory.
  void* address = host.get();
  const size_t counted = isUncounted ? 0 : size;
  Block* block = nullptr;
  std::optional<Matter> matter;
  if (Locked locked; !(matter = shortage(*machine, index, counted, counted))) {
    const auto place = machine->blocks.emplace(
        std::piecewise_construct,
        std::tuple(address),
        std::forward_as_tuple(
            std::move(host), size, isUncounted, index, machine));
    block = &place->second;
    block->place = place;
    if (storage) {
      block->storage = storage.getWeakStorageImpl();
    }
    account(*block, 1);
  }
  if (!block) {
    fail({*matter, device, "", size});
  } else if (const auto* trace = counted ? tracer(device.type()) : nullptr) {
    (*trace)->trace_gpu_memory_allocation(device.type(), uintptr_t(address));
  }
  return {address, block, &release, device};
}

// The storage's memory, labelled as the host's. It keeps the storage alive.
inline c10::DataPtr lend(Storage storage) {
  void* data = storage.mutable_data();
  const auto drop = [](void* impl) {
    c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(impl));
  };
  return {data, storage.unsafeReleaseStorageImpl(), drop, DeviceType::CPU};
}

// Has a card's storage hold the memory of one of the host's.
inline void fill(
    const std::shared_ptr<Machine>& machine,
    DeviceIndex index,
    const Storage& storage,
    const Storage& host) {
  storage.set_data_ptr_noswap(
      adopt(machine, index, lend(host), host.nbytes(), storage));
  storage.set_nbytes(host.nbytes());
}

// The caller holds the lock.
inline Block* findBlock(Machine& machine, uintptr_t address) {
  auto found = machine.blocks.upper_bound(reinterpret_cast<void*>(address));
  if (found == machine.blocks.begin()) {
    return nullptr;
  }
  Block& block = (--found)->second;
  return address < bytesOf(block).end() ? &block : nullptr;
}

inline std::optional<Span> findSpan(Machine& machine, const void* address) {
  Locked locked;
  if (const Block* block = findBlock(machine, uintptr_t(address))) {
    return Span{
        {*machine.type, block->index}, bytesOf(*block).start, block->size};
  }
  return std::nullopt;
}

inline void checkOwner(Machine& machine, const Storage& storage) {
  const c10::DataPtr& memory = storage.data_ptr();
  if (const Block* block = blockOf(storage)) {
    if (block->machine.get() != &machine) {
      fail({Matter::kOtherMachine, storage.device()});
    }
  } else if (memory.get() && !findSpan(machine, memory.get())) {
    fail({Matter::kRealTensor, storage.device()});
  }
}

inline void recordStream(const c10::DataPtr& memory, c10::Stream stream) {
  Locked locked;
  Block* block = memory.cast_context<Block>(&release);
  if (block && hasCard(*block->machine, stream.device_index())) {
    record(*block, laneOf(*block->machine, stream));
  }
}

// Makes each storage that is left unusable, so that no real kernel gets it.
inline void bar(Machine& machine) {
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> left;
  if (Locked locked; true) {
    for (const auto& [address, block] : machine.blocks) {
      left.push_back(block.storage ? block.storage->lock() : nullptr);
    }
  }
  for (const auto& storage : left) {
    if (storage) {
      makeUnusable(*storage, machine.farewell);
    }
  }
}

// torch.accelerator has had memory statistics since 2.9.
#if TORCH_SINCE(9)
struct CardMemory final : c10::DeviceAllocator {
  bool initialized() override {
    return true;
  }
  void emptyCache(c10::MempoolId_t) override {
    fake::emptyCache(type);
  }
  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    fake::recordStream(memory, stream);
  }
  DeviceStats getDeviceStats(DeviceIndex index) override {
    return statistics({type, index});
  }
  void resetAccumulatedStats(DeviceIndex index) override {
    resetTotals({type, index});
  }
  void resetPeakStats(DeviceIndex index) override {
    resetPeaks({type, index});
  }
#else
struct CardMemory final : c10::Allocator {
#endif
  explicit CardMemory(DeviceType type) : type(type) {}

  c10::DataPtr allocate(size_t size) override {
    const auto machine = machineOf(type);
    const auto index = indexOn(machine, type);
    checkRoom(*machine, index, size, size);
    return adopt(machine, index, c10::GetCPUAllocator()->allocate(size), size);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  DeviceType type;
};

} // namespace torch_accel_ext::fake
