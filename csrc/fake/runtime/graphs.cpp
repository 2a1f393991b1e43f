// Capturing and replaying: graph.h has the design.

#include "graph.h"

#include <c10/util/ScopeExit.h>

#include "../aten/views.h"

namespace torch_accel_ext::fake {
namespace {

// The captures that are under way on a machine, with a stream of each.
std::vector<std::pair<std::shared_ptr<Graph>, Lane*>> capturing(
    Machine& machine) {
  std::vector<std::pair<std::shared_ptr<Graph>, Lane*>> found;
  Locked locked;
  for (Lane& lane : machine.order.lanes) {
    if (auto graph = lane.capture.lock()) {
      found.emplace_back(std::move(graph), &lane);
    }
  }
  return found;
}

void giveTwin(Block& block) {
  Storage twin(Storage::use_byte_size_t(), block.size, c10::DataPtr());
  auto* impl = twin.unsafeGetStorageImpl();
  impl->set_received_cuda(true); // So that no card counts it.
  impl->set_data_ptr_noswap(adopt(
      block.machine, block.index, std::move(block.host), block.size, twin));
  Locked locked;
  block.twin = std::move(twin);
  owner(block).storage.reset(); // It stays usable: only graphs have it.
  owner(block).history = std::move(block.history);
  owner(block).captured = std::move(block.captured);
}

void takeBack(Graph& graph) {
  // A result holds no values before the first replay.
  for (auto& [impl, memory] : graph.memories) {
    if (memory.isNew) {
      std::memset(memory.storage.mutable_data(), 0, memory.storage.nbytes());
    }
  }
  for (auto& [impl, memory] : graph.memories) {
    if (const auto before = std::exchange(memory.before, std::nullopt)) {
      std::memcpy(
          memory.storage.mutable_data(), before->data(), before->size());
    }
    if (Block* twin = blockOf(memory.storage)) {
      (void)(Locked(), twin->captured.clear());
    }
  }
  for (auto& [position, draws] : graph.draws) {
    Locked locked;
    draws.count = std::exchange(position->offset, draws.first) - draws.first;
  }
}

} // namespace

void failCapture(
    Graph* graph, Matter matter, Device device, const std::string& op) {
  if (graph) {
    graph->isSpoiled = true;
  }
  fail({matter, device, op});
}

void checkCapture(Graph& graph, const std::string& op) {
  if (graph.isSpoiled) {
    fail({Matter::kCaptureInvalidated, graph.stream.device(), op});
  }
}

// Another thread's wait for another stream may fail too, but only by luck.
void checkCapturesForWait(
    Machine& machine,
    Device device,
    std::optional<c10::Stream> stream,
    const std::string& op) {
  for (const auto& [graph, lane] : capturing(machine)) {
    const bool isOwn = graph->thread == std::this_thread::get_id();
    if (stream == lane->stream ||
        (isOwn && graph->mode != CaptureMode::kRelaxed) ||
        (isOwn && !stream && device == lane->stream.device())) {
      failCapture(graph.get(), Matter::kCaptureUnsupported, device, op);
    }
  }
}

// A block that its pool's graphs have freed is used again, as on the card.
void placeInPool(Graph& graph, const Storage& storage) {
  Block& block = *blockOf(storage);
  const auto stream = currentStream(graph.machine, storage.device());
  c10::DataPtr left; // Freed after the lock is released.
  if (Locked locked; !block.twin) {
    block.pool.emplace(graph.pool);
    auto& free = graph.pool->free;
    const auto found = free.find({&laneOf(*graph.machine, stream), block.size});
    if (found != free.end()) {
      block.twin = std::move(free.extract(found).mapped());
      hold(owner(block), false);
      left = std::move(block.host);
      std::memcpy(owner(block).host.get(), left.get(), block.size);
      relocate(block, storage, owner(block).host.get());
    }
  }
  const Storage twin = graph.keep(storage, nameOf("an allocation"), false);
  (void)(Locked(), graph.memories.at(twin.unsafeGetStorageImpl()).isNew = true);
}

Storage Graph::keep(const Storage& storage, Name op, bool isWritten) {
  Block* block = blockOf(storage);
  if (!storage.nbytes()) {
    return storage;
  } else if (block && !block->twin) {
    giveTwin(*block);
  }
  Storage kept = block ? block->twin : storage;
  Locked locked;
  const auto* key = kept.unsafeGetStorageImpl();
  Memory& memory = memories.try_emplace(key, Memory{kept, op}).first->second;
  if (isWritten && !memory.isNew && !memory.before) {
    const auto* data = static_cast<const char*>(kept.data());
    memory.before.emplace(data, data + kept.nbytes());
  }
  return kept;
}

std::pair<at::Generator, std::function<void()>> Graph::follow(
    const at::Generator& generator) {
  at::Generator twin = generator.graphsafe_get_state();
  const auto position = twin.get<Random>()->position;
  Locked locked;
  const Draws& own =
      draws.try_emplace(position, Draws{position->offset, 0, 0}).first->second;
  return {twin, [position, &own, since = position->offset - own.first] {
            (void)(Locked(), position->offset = own.base + since);
          }};
}

std::shared_ptr<Pool> newPool() {
  return std::make_shared<Pool>();
}

std::shared_ptr<Graph> captureOn(c10::Stream stream) {
  return captureOn(*machineOf(stream.device_type()), stream);
}

std::shared_ptr<Graph> beginCapture(
    c10::Stream stream, CaptureMode mode, std::shared_ptr<Pool> pool) {
  const auto machine = machineOf(stream.device_type());
  if (const auto other = captureOn(*machine, stream)) {
    fail({Matter::kIllegalState, stream.device(), "capture_begin"});
  }
  std::shared_ptr<Graph> graph(
      new Graph{machine, stream, mode, std::move(pool), locate()});
  ++machine->captures;
  (void)(Locked(), laneOf(*machine, stream).capture = graph);
  graph->follow(defaultGenerator(stream.device()));
  return graph;
}

size_t endCapture(Graph& graph) {
  const Device device = graph.stream.device();
  if (!graph.isActive) {
    fail({Matter::kIllegalState, device, "capture_end"});
  } else if (
      graph.mode != CaptureMode::kRelaxed &&
      graph.thread != std::this_thread::get_id()) {
    failCapture(&graph, Matter::kCaptureWrongThread, device, "capture_end");
  }
  bool isJoined = true;
  for (const auto& [other, lane] : capturing(*graph.machine)) {
    if (Locked locked; other.get() == &graph) {
      const Clock& end = laneOf(*graph.machine, graph.stream).clock;
      isJoined &= lane->clock.at(lane->number) <=
                  std::max(end.at(lane->number), lane->joinedAt);
      lane->capture.reset();
    }
  }
  graph.isActive = false;
  --graph.machine->captures;
  takeBack(graph);
  checkCapture(graph, "capture_end");
  if (!isJoined) {
    failCapture(&graph, Matter::kCaptureUnjoined, device, "capture_end");
  }
  return graph.launches;
}

void addNode(Graph& graph, std::function<void()> node) {
  checkCapture(graph, "a launch");
  Locked locked;
  graph.nodes.push_back(std::move(node));
  ++graph.launches;
}

at::Tensor twinOf(
    Graph& graph, const at::Tensor& tensor, Name op, bool isWritten) {
  return Views::like(tensor, graph.keep(tensor.storage(), op, isWritten));
}

void replay(Graph& graph) {
  const auto machine = machineOf(graph.stream.device_type());
  if (machine != graph.machine) {
    fail({Matter::kOtherMachine, graph.stream.device()});
  }
  const c10::DeviceGuard guard(graph.stream.device());
  const auto stream = currentStream(machine, graph.stream.device());
  if (const auto other = captureOn(*machine, stream)) {
    failCapture(
        other.get(), Matter::kCaptureUnsupported, stream.device(), "replay");
  }
  for (const auto& [impl, memory] : graph.memories) {
    const Block* twin = blockOf(memory.storage);
    if (twin && (Locked(), twin->isFreed)) {
      const Side side{{memory.op, false, graph.line, Role::kGraph}, stream};
      report({Hazard::kFreedInput, side, side});
    }
  }
  for (auto& [position, draws] : graph.draws) {
    draws.base = (Locked(), position->offset);
  }
  ownThread.isReplaying = true;
  const auto end = c10::make_scope_exit([&] {
    ownThread.isReplaying = false;
    for (const auto& [position, draws] : graph.draws) {
      (void)(Locked(), position->offset = draws.base + draws.count);
    }
  });
  // No mode sees a replay.
  const c10::impl::ExcludeDispatchKeyGuard plain(kUpperLayers | c10::python_ks);
  for (const auto& node : graph.nodes) {
    node();
  }
}

} // namespace torch_accel_ext::fake
