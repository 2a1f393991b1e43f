// Events. Each is complete whenever the host asks, and from then on the host
// knows that it is.
#pragma once

#include <chrono>

#include "graph.h"

namespace torch_accel_ext::fake {

// An event's last record.
struct Mark {
  std::shared_ptr<Machine> machine; // So that an event counts as a survivor.
  Device device;
  bool isTimed;
  bool isExternal = false; // It links a graph to what is outside.
  std::chrono::steady_clock::time_point time = {};
  Clock clock = {};
  std::weak_ptr<Graph> capture = {};

  void record(c10::Stream stream) {
    const auto graph = captureOn(*machine, stream);
    Locked locked;
    time = std::chrono::steady_clock::now();
    Lane& lane = laneOf(*machine, stream);
    if (machine->captures && !graph) { // To a capture, even this is work.
      lane.clock.advance(lane.number);
    }
    clock = lane.clock;
    capture = graph;
  }

  // The capture that it was last recorded in, while that lasts.
  std::shared_ptr<Graph> activeCapture() const {
    const auto graph = (Locked(), capture.lock());
    return graph && graph->isActive && !isExternal ? graph : nullptr;
  }

  // A stream joins a capture by waiting for one of its events.
  void block(c10::Stream stream) const {
    const auto theirs = activeCapture(), own = captureOn(*machine, stream);
    const auto refuse = [&](Graph* graph, Matter matter) {
      failCapture(graph, matter, stream.device(), "a wait for another stream");
    };
    if (theirs && !own && stream.id() == 0) {
      refuse(theirs.get(), Matter::kCaptureImplicit);
    } else if (theirs && own && theirs != own) {
      refuse(own.get(), Matter::kCaptureMerge);
    } else if (
        own && !theirs && !isExternal &&
        (Locked(), capture.expired() && isUnderWay(stream))) {
      refuse(own.get(), Matter::kCaptureIsolation);
    }
    Locked locked;
    Lane& lane = laneOf(*machine, stream);
    lane.clock.join(clock);
    if (theirs && !own) {
      lane.capture = theirs;
      lane.joinedAt = lane.clock.at(lane.number);
    }
  }

  void finish(const char* call) const {
    if (const auto graph = activeCapture()) {
      failCapture(graph.get(), Matter::kCapturedEvent, device, call);
    }
    const c10::Stream noCapture(c10::Stream::DEFAULT, device);
    admitWait(*machine, device, noCapture, Wait::kSilently, call);
    (void)(Locked(), machine->order.finish(clock));
  }

 private:
  bool isUnderWay(c10::Stream waiter) const {
    Clock known = laneOf(*machine, waiter).clock;
    known.join(machine->order.host);
    return !known.includes(clock);
  }
};

// What c10::Event holds.
using Event = std::shared_ptr<Mark>;

// A replay records and awaits an event again, on its own stream.
template <typename Repeat>
void repeatInReplay(const Event& event, c10::Stream stream, Repeat repeat) {
  if (const auto graph = captureOn(*event->machine, stream)) {
    std::function<void()> node = [=, device = graph->stream.device()] {
      if (event->isExternal) {
        ((*event).*repeat)(currentStream(event->machine, device));
      }
    };
    (void)(Locked(), graph->nodes.push_back(std::move(node)));
  }
}

} // namespace torch_accel_ext::fake
