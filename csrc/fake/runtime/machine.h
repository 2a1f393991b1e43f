// The state of the fake machines, which all the other parts share.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "order.h"

namespace torch_accel_ext::fake {

struct Machine;

struct Block;
using Blocks = std::multimap<const void*, Block>; // By address.

// One allocation on a card.
struct Block {
  Block(
      c10::DataPtr host,
      size_t size,
      bool isUncounted,
      DeviceIndex index,
      std::shared_ptr<Machine> machine)
      : host(std::move(host)),
        size(size),
        isUncounted(isUncounted),
        index(index),
        machine(std::move(machine)) {}

  c10::DataPtr host;
  size_t size;
  bool isUncounted; // It is another process's, a twin, or a replay's.
  DeviceIndex index;
  std::shared_ptr<Machine> machine;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
  Blocks::iterator place;

  Lane* home = nullptr; // The stream that it was allocated on.
  History history;
  c10::SmallVector<const Lane*, 1> recorded; // By record_stream.

  // For graphs. A block with a twin has given it its memory and history.
  Storage twin;
  std::optional<std::weak_ptr<Pool>> pool; // If a capture has made it.
  History captured;
  bool isFreed = false; // Of a twin: its block is gone, and was in no pool.
  bool isHeld = false;  // Of a twin: it is free in its pool.
};

// The twins that the graphs of a pool have freed, by their stream and size.
struct Pool {
  std::multimap<std::pair<const Lane*, size_t>, Storage> free;
};

// As in torch, a card has a default stream and a pool for each priority, from
// which new streams are dealt in turn. Only default streams share an id.
struct Streams {
  static constexpr int kPriorities = 4, kPerPool = 32;
  struct Stream {
    int priority = 0;
    Lane* lane = nullptr;
  };

  Stream& operator[](c10::StreamId id) {
    return all[size_t(id) % all.size()];
  }

  c10::StreamId deal(DeviceIndex index, int priority) {
    const int pool = std::clamp(-priority, 0, kPriorities - 1);
    const auto id = 1 + pool * kPerPool + dealt[pool]++ % kPerPool;
    all[id].priority = -pool;
    return index * all.size() + id;
  }

  std::array<Stream, 1 + kPriorities * kPerPool> all;
  std::array<unsigned, kPriorities> dealt{};
};

struct Card : CardSpec {
  at::Generator generator;
  DeviceStats stats;
  Streams streams;
  std::array<int64_t, 3> held{}; // In graphs' pools, as the statistics count.
};

struct Machine : MachineSpec {
  explicit Machine(const MachineSpec& spec) : MachineSpec(spec) {}

  std::vector<Card> cards;
  std::atomic<DeviceIndex> count{0}; // Of those in sight.
  Blocks blocks;
  Order order;
  std::atomic<int> captures{0};
  std::atomic<bool> announcesWaits{false};
  std::atomic<bool> isBroken{false};
  // Where each thread begins. A thread's own choice is void once `selections`
  // has moved on.
  std::atomic<DeviceIndex> selected{0};
  std::atomic<int> selections{0};
};

// Each operator locks a few times, briefly. std::mutex takes twice as long.
struct SpinLock {
  void lock() {
    while (isHeld.exchange(true, std::memory_order_acquire)) {
      std::this_thread::yield();
    }
  }
  void unlock() {
    isHeld.store(false, std::memory_order_release);
  }
  std::atomic<bool> isHeld{false};
};

struct State {
  // Guards this, and each machine's blocks, cards, order and room. Nothing that
  // may wait for the GIL runs under it, and a fork takes it first.
  SpinLock mutex;
  std::vector<std::shared_ptr<Machine>> stack;
  std::shared_ptr<Machine> simulated;
  std::atomic<int> runningKernels{0};
  std::atomic<bool> awaitsUse{false};
};

// Never destroyed: tensors may be freed while the process exits.
inline State& state = *new State();

struct [[maybe_unused]] Locked {
  std::lock_guard<SpinLock> guard{state.mutex};
};

struct OwnThread {
  int depth; // How many launches it is in.
  bool isReplaying;
};
inline thread_local OwnThread ownThread{};

// torch's own sanitizer listens here.
inline const c10::impl::PyInterpreter* tracer(DeviceType type) {
  const bool isTraced = type == DeviceType::CUDA || type == DeviceType::XPU;
  return isTraced ? c10::impl::GPUTrace::get_trace() : nullptr;
}

[[noreturn]] inline void fail(const Notice& notice) {
  notify(notice);
  TORCH_INTERNAL_ASSERT(false, "Python has not worded an error");
}

// The machine that has this type's devices now, or null.
inline std::shared_ptr<Machine> findMachine(DeviceType type) {
  Locked locked;
  if (type == DeviceType::PrivateUse1) {
    return state.simulated;
  }
  const bool isShown = !state.stack.empty() && state.stack.back()->type == type;
  return isShown ? state.stack.back() : nullptr;
}

inline std::shared_ptr<Machine> machineOf(DeviceType type) {
  auto machine = findMachine(type);
  if (!machine) {
    fail({Matter::kNoMachine, type});
  }
  return machine;
}

// What one thread has selected on one machine.
struct Selection {
  std::weak_ptr<Machine> machine;
  int selections;
  DeviceIndex device;
  std::vector<c10::StreamId> streams;
};

inline Selection& selectionOn(const std::shared_ptr<Machine>& machine) {
  thread_local std::list<Selection> all;
  auto own = std::find_if(all.begin(), all.end(), [&](const Selection& other) {
    // Unlike lock(), this changes no atomic count.
    return !other.machine.owner_before(machine) &&
           !machine.owner_before(other.machine);
  });
  if (own == all.end()) {
    all.remove_if([](const Selection& old) { return old.machine.expired(); });
    std::vector<c10::StreamId> streams(machine->cards.size());
    own = all.insert(all.end(), {machine, -1, 0, std::move(streams)});
  }
  if (const int now = machine->selections; own->selections != now) {
    own->selections = now;
    own->device = machine->selected;
  }
  return *own;
}

// An index from 128 on has wrapped around.
inline bool hasCard(const Machine& machine, DeviceIndex index) {
  return index >= 0 && index < machine.count;
}

// The index that a device stands for, which is checked.
inline DeviceIndex indexOn(
    const std::shared_ptr<Machine>& machine, Device device) {
  const auto index =
      device.has_index() ? device.index() : selectionOn(machine).device;
  if (!hasCard(*machine, index)) {
    fail({Matter::kBadIndex, Device(device.type(), index)});
  }
  return index;
}

inline c10::Stream currentStream(
    const std::shared_ptr<Machine>& machine, Device device) {
  const auto id = selectionOn(machine).streams[device.index()];
  return c10::Stream(c10::Stream::UNSAFE, device, id);
}

// The caller holds the lock.
inline Lane& laneOf(Machine& machine, c10::Stream stream) {
  Lane*& lane =
      machine.cards.at(stream.device_index()).streams[stream.id()].lane;
  if (!lane) {
    auto& all = machine.order.lanes;
    lane = &all.emplace_back(Lane{stream, all.size()});
  }
  return *lane;
}

// Runs a function on a card, under the lock.
template <typename Use>
auto withCard(Device device, const Use& use) {
  const auto machine = machineOf(device.type());
  Card& card = machine->cards[indexOn(machine, device)];
  Locked locked;
  return use(card);
}

} // namespace torch_accel_ext::fake
