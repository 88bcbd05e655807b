#pragma once

#include "machine/Lanes.h"

#include <vector>

namespace gpusim {

/// A vector clock: for each agent, the last of its epochs that is known to have happened.
/// Agents are the block's threads, followed by its asynchronous engines.
struct Clock {
  Clock() = default;
  explicit Clock(int threads) : seen(threads), fenced(threads) {}

  void join(const Clock& other);
  void observe(int agent, uint32_t epoch);
  bool hasSeen(int agent, uint32_t epoch) const {
    return agent < static_cast<int>(seen.size()) && seen[agent] >= epoch;
  }

  std::vector<uint32_t> seen;
  /// Of those, the epochs with a proxy fence on the way here: what the async proxy can see.
  std::vector<uint32_t> fenced;
};

/// The clocks of a warp's threads. Lanes that know the same things share one, and mostly all do.
class WarpClock {
public:
  struct View {
    Lanes lanes;
    Clock clock;
  };

  WarpClock(int firstThread, int threads)
      : firstThread(firstThread), views{{allLanes, Clock(threads)}} {}

  /// The stamp of the accesses that this warp makes now.
  uint32_t epoch() const { return now; }
  void startEpoch() { ++now; }
  const View& viewOf(int lane) const {
    const View* view = views.data();
    while (!hasLane(view->lanes, lane)) ++view;
    return *view;
  }

  void release(Lanes lanes, Clock& into);
  void acquire(Lanes lanes, const Clock& from);
  void observe(Lanes lanes, int agent, uint32_t epoch);
  /// Orders `lanes` with each other.
  void synchronise(Lanes lanes);
  void proxyFence(Lanes lanes);

private:
  /// Leaves every view wholly inside or wholly outside `lanes`.
  void separate(Lanes lanes);
  void stamp(Lanes lanes, std::vector<uint32_t>& epochs) const;

  int firstThread;
  uint32_t now = 1;
  std::vector<View> views;
};

} // namespace gpusim
