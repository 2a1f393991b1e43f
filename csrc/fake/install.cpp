// Puts the parts into torch's registries, and takes them out again. Python
// makes one such change at a time.

#ifndef _WIN32
#include <pthread.h>
#endif

#include "guard.h"
#include "hooks.h"
#include "kernel.h"

namespace torch_accel_ext::fake {

Report report = nullptr;

namespace {

// One device type's parts. Never destroyed: storages and events point to them.
struct Backend {
  explicit Backend(DeviceType type) : guard(type), memory(type) {}

  Guard guard;
  CardMemory memory;
  c10::Allocator* realMemory = nullptr;
  bool isInstalled = false;
  std::list<std::weak_ptr<Machine>>
      ended; // Its blocks and events keep one alive.
  std::map<
      std::tuple<std::string, std::string, DispatchKey>,
      c10::RegistrationHandleRAII>
      kernels;
};

auto& backends = *new std::map<DeviceType, Backend>();
auto& shown = *new std::list<Shown>();

Backend& backendOf(DeviceType type) {
  return backends.try_emplace(type, type).first->second;
}

auto& guardSlot(DeviceType type) {
  return c10::impl::device_guard_impl_registry[static_cast<size_t>(type)];
}

void install(DeviceType type) {
  Backend& backend = backendOf(type);
  if (const auto* found = guardSlot(type).load(); found != &backend.guard) {
    backend.guard.real = found;
    guardSlot(type) = &backend.guard;
  }
  if (!std::exchange(backend.isInstalled, true)) {
    try {
      backend.realMemory = c10::GetAllocator(type);
    } catch (const c10::Error&) { // The type has none.
    }
    c10::SetAllocator(type, &backend.memory);
  }
  if (c10::GetCPUAllocator() != &watchedHost) {
    watchedHost.real = c10::GetCPUAllocator();
    c10::SetCPUAllocator(&watchedHost);
  }
}

void prepareForForks() {
#ifndef _WIN32
  const auto unlock = [] { state.mutex.unlock(); };
  [[maybe_unused]] static const int once =
      pthread_atfork([] { state.mutex.lock(); }, unlock, unlock);
#endif
}

// The dispatcher warns that a kernel is overridden, which here is the purpose.
struct Quiet final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

template <typename Change>
auto withCard(Device device, const Change& change) {
  const auto machine = machineOf(device.type());
  Card& card = machine->cards[indexOn(machine, device)];
  Locked locked;
  return change(card);
}

template <typename Change>
void eachGauge(Usage& usage, const Change& change) {
  for (auto& pools : usage.gauges) {
    std::for_each(pools.begin(), pools.end(), change);
  }
}

} // namespace

void enter(const MachineSpec& spec, const std::string& farewell) {
  prepareForForks();
  auto machine = std::make_shared<Machine>();
  machine->type = spec.type;
  machine->hostRoom = spec.hostRoom;
  machine->farewell = farewell;
  for (int i = 0; i < spec.slots; ++i) {
    const Device device(*spec.type, static_cast<DeviceIndex>(i));
    machine->cards.push_back(
        {{}, at::make_generator<Random>(device, spec.seed), {}});
  }
  if (spec.type != DeviceType::PrivateUse1) {
    (void)(Locked(), state.stack.push_back(machine));
    shown.emplace_back(spec.type);
  } else if (const auto earlier = findMachine(*spec.type)) {
    (void)(Locked(), state.simulated = machine);
    bar(*earlier);
  } else {
    TORCH_CHECK(
        !guardSlot(*spec.type) && !at::isPrivateUse1HooksRegistered(),
        "cannot simulate devices: another backend has taken PrivateUse1");
    (void)(Locked(), state.simulated = machine);
    at::RegisterPrivateUse1HooksInterface(new SimulatedHooks());
    at::globalContext().lazyInitDevice(*spec.type);
  }
  if (spec.type) {
    install(*spec.type);
  }
}

void leave() {
  shown.pop_back();
  const auto machine = state.stack.back();
  (void)(Locked(), state.stack.pop_back());
  bar(*machine);
  if (machine->type) {
    backendOf(*machine->type).ended.push_back(machine);
  }
  if (state.stack.empty() && !state.simulated &&
      c10::GetCPUAllocator() == &watchedHost) {
    c10::SetCPUAllocator(watchedHost.real);
  }
}

void showCards(DeviceType type, const std::vector<CardSpec>& specs) {
  const auto machine = machineOf(type);
  Locked locked;
  for (size_t i = 0; i < specs.size(); ++i) {
    static_cast<CardSpec&>(machine->cards.at(i)) = specs[i];
  }
  machine->count = static_cast<DeviceIndex>(specs.size());
}

bool hasSurvivors(DeviceType type) {
  auto& ended = backendOf(type).ended;
  ended.remove_if([](const auto& machine) { return machine.expired(); });
  return !ended.empty();
}

void withdraw(DeviceType type) {
  Backend& backend = backendOf(type);
  if (std::exchange(backend.isInstalled, false)) {
    backend.kernels.clear();
    c10::SetAllocator(type, backend.realMemory);
    const c10::impl::DeviceGuardImplInterface* ours = &backend.guard;
    guardSlot(type).compare_exchange_strong(ours, backend.guard.real);
  }
}

void addKernels(DeviceType type, const std::vector<KernelSpec>& specs) {
  Backend& backend = backendOf(type);
  Quiet quiet;
  c10::WarningUtils::WarningHandlerGuard silence(&quiet);
  for (const KernelSpec& spec : specs) {
    const auto key = c10::toRuntimePerBackendFunctionalityKey(
        c10::toFunctionalityKey(spec.cpuKey), backendBit(type));
    auto name = std::make_tuple(spec.op, spec.overload, key);
    if (!backend.kernels.count(name)) {
      auto kernel = c10::KernelFunction::makeFromBoxedFunctor(
          std::make_unique<Kernel>(spec, backend.memory));
      backend.kernels.emplace(
          std::move(name),
          c10::Dispatcher::singleton().registerImpl(
              {spec.op, spec.overload},
              key,
              std::move(kernel),
              std::nullopt,
              nullptr,
              "torch_accel_ext's fake"));
    }
  }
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

at::Generator defaultGenerator(Device device) {
  return withCard(device, [](Card& card) { return card.generator; });
}

at::Generator newGenerator(Device device) {
  return at::make_generator<Random>(device, c10::default_rng_seed_val);
}

void resize(c10::StorageImpl* storage, size_t size) {
  TORCH_CHECK(
      storage->resizable(), "Trying to resize storage that is not resizable");
  const auto machine = machineOf(storage->device_type());
  const auto index = indexOn(machine, storage->device());
  checkOwner(
      *machine, c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
  checkRoom(*machine, index, size);
  auto fresh = adopt(
      machine, index, c10::GetCPUAllocator()->allocate(size), size, storage);
  if (const size_t kept = std::min(size, storage->nbytes())) {
    std::memcpy(fresh.get(), storage->data(), kept);
  }
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(size);
}

Usage usage(Device device) {
  return withCard(device, [](Card& card) { return card.usage; });
}

void limitMemory(Device device, size_t capacity) {
  withCard(device, [&](Card& card) { card.capacity = capacity; });
}

void emptyCache(DeviceType type) {
  const auto machine = machineOf(type);
  Locked locked;
  for (Card& card : machine->cards) {
    dropCache(card.usage);
  }
}

void resetPeaks(Device device) {
  withCard(device, [](Card& card) {
    eachGauge(card.usage, [](Gauge& gauge) { gauge.peak = gauge.current; });
  });
}

void resetTotals(Device device) {
  withCard(device, [](Card& card) {
    card.usage = {card.usage.gauges};
    eachGauge(
        card.usage, [](Gauge& gauge) { gauge.allocated = gauge.freed = 0; });
  });
}

} // namespace torch_accel_ext::fake
