// What the card would have ordered. All work is done at once, so this is only a
// record: each stream and the host have a vector clock, and each allocation has
// its latest uses. The caller holds the lock.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>
#include <deque>

#include "../fake.h"

namespace torch_accel_ext::fake {

inline bool Bytes::covers(const Bytes& other) const {
  return rows == 1 && !isPartial && start <= other.start &&
         other.end() <= end();
}

inline bool Bytes::meets(const Bytes& other) const {
  if (start >= other.end() || other.start >= end()) {
    return false;
  } else if (isPartial || other.isPartial) {
    return covers(other) || other.covers(*this);
  } else if (rows > other.rows) {
    return other.meets(*this);
  }
  for (uintptr_t from = start; from < end(); from += pitch) {
    // The first of the other's rows that ends after this one begins.
    const size_t row =
        from < other.start + other.width
            ? 0
            : (from - other.start - other.width) / other.pitch + 1;
    if (row < other.rows && other.start + row * other.pitch < from + width) {
      return true;
    }
  }
  return false;
}

// For each lane, the last of its launches that is known to have ended.
class Clock {
 public:
  uint64_t at(size_t lane) const {
    return lane < ticks_.size() ? ticks_[lane] : 0;
  }
  uint64_t advance(size_t lane) {
    if (lane >= ticks_.size()) {
      ticks_.resize(lane + 1);
    }
    return ++ticks_[lane];
  }
  void join(const Clock& other) {
    ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
    for (size_t lane = 0; lane < other.ticks_.size(); ++lane) {
      ticks_[lane] = std::max(ticks_[lane], other.ticks_[lane]);
    }
  }
  bool includes(const Clock& other) const {
    size_t lane = 0;
    return std::all_of(
        other.ticks_.begin(), other.ticks_.end(), [&](auto tick) {
          return tick <= at(lane++);
        });
  }

 private:
  std::vector<uint64_t> ticks_;
};

struct Lane;

struct Use {
  Bytes bytes;
  Act act;
  const Lane* lane; // The host has none.
  uint64_t tick;
  Hazard hazard = Hazard::kUnordered; // Or it was of an earlier tensor here.
};

using History = c10::SmallVector<Use, 2>;

// A stream that has been used.
struct Lane {
  c10::Stream stream;
  size_t number;
  Line line = 0; // That made it last: torch deals each stream many times.
  Clock clock = {};
  // Other lanes' uses of blocks that this one may hand out again, by size.
  std::deque<std::pair<size_t, Use>> freed = {};
  // Its own last use of the latest block that it has freed, for a few sizes.
  struct Left {
    size_t size;
    Act act;
    uint64_t tick;
  };
  std::array<Left, 31> left = {};
  std::weak_ptr<Graph> capture = {};
  uint64_t joinedAt = 0; // Its last tick before that.
};

struct Order {
  // To forget a use may hide a race, and never shows one that is none.
  static constexpr size_t kMostUses = 64;

  bool isBefore(const Use& use, const Lane* lane) const {
    const size_t number = use.lane->number;
    return use.tick <= host.at(number) ||
           (lane && use.tick <= lane->clock.at(number));
  }

  std::optional<Race> check(const History& history, const Use& use) const {
    for (const Use& old : history) {
      if (old.lane != use.lane && (old.act.writes || use.act.writes) &&
          !isBefore(old, use.lane) && old.bytes.meets(use.bytes)) {
        return Race{
            old.hazard,
            {old.act, old.lane->stream},
            {use.act,
             use.lane ? std::optional(use.lane->stream) : std::nullopt}};
      }
    }
    return std::nullopt;
  }

  // Drops the uses with which nothing can race, unless also with this one.
  void add(History& history, const Use& use) const {
    // The first two cases are the usual ones, and only save time.
    if (history.empty()) {
      return history.push_back(use);
    } else if (history.size() == 1 && isSettled(history[0], use)) {
      history[0] = use;
      return;
    }
    erase(history, [&](const Use& old) { return isSettled(old, use); });
    if (history.size() == kMostUses) {
      const auto own =
          std::find_if(history.begin(), history.end(), [&](const Use& old) {
            return old.lane == use.lane;
          });
      history.erase(own == history.end() ? history.begin() : own);
    }
    history.push_back(use);
  }

  // torch's allocator gives a block to the next request on its own stream. It
  // waits only for the streams that were recorded.
  template <typename Lanes>
  void free(
      Lane& home, size_t size, const History& history, const Lanes& recorded) {
    for (const Use& use : history) {
      if (use.lane == &home) {
        home.left[size % home.left.size()] = {size, use.act, use.tick};
      } else if (
          !isBefore(use, &home) &&
          std::find(recorded.begin(), recorded.end(), use.lane) ==
              recorded.end()) {
        erase(home.freed, [&](const auto& old) {
          return isBefore(old.second, &home);
        });
        if (home.freed.size() == 4 * kMostUses) {
          home.freed.pop_front();
        }
        home.freed.emplace_back(size, use);
      }
    }
  }

  // A new block may be any that was freed with its size.
  void reuse(Lane& home, size_t size, const Bytes& all, History& history) {
    erase(home.freed, [&](const auto& old) {
      const auto& [itsSize, use] = old;
      if (itsSize == size && history.size() < kMostUses) {
        history.push_back({all, use.act, use.lane, use.tick, Hazard::kReuse});
      }
      return itsSize == size || isBefore(use, &home);
    });
  }

  // The lane's own work comes later. But another lane may be the first to write
  // a block that is handed out unwritten.
  void handOut(Lane& home, size_t size, const Bytes& all, History* unwritten) {
    auto& left = home.left[size % home.left.size()];
    if (std::exchange(left.size, 0) == size && unwritten) {
      unwritten->push_back(
          {all, left.act, &home, left.tick, Hazard::kHandover});
    }
  }

  void finish(const Clock& clock) {
    host.join(clock);
    for (auto each = ofHost.begin(); each != ofHost.end();) {
      erase(
          each->second, [&](const Use& use) { return isBefore(use, nullptr); });
      each = each->second.empty() ? ofHost.erase(each) : std::next(each);
    }
  }

  Clock host;
  std::deque<Lane> lanes;
  // The host's allocations that a stream is using, by their start.
  std::map<const void*, History> ofHost;

 private:
  bool isSettled(const Use& old, const Use& use) const {
    return ((use.bytes.covers(old.bytes) || use.bytes == old.bytes) &&
            (use.act.writes || (!old.act.writes && isBefore(old, use.lane)))) ||
           isBefore(old, nullptr);
  }

  template <typename All, typename Test>
  static void erase(All& all, const Test& test) {
    all.erase(std::remove_if(all.begin(), all.end(), test), all.end());
  }
};

} // namespace torch_accel_ext::fake
