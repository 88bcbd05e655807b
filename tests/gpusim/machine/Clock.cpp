#include "machine/Clock.h"

#include <algorithm>

namespace gpusim {
namespace {

void raise(std::vector<uint32_t>& epochs, const std::vector<uint32_t>& other, size_t count) {
  if (epochs.size() < count) epochs.resize(count);
  for (size_t i = 0; i < count; ++i) epochs[i] = std::max(epochs[i], other[i]);
}

} // namespace

void Clock::join(const Clock& other) {
  raise(seen, other.seen, other.seen.size());
  raise(fenced, other.fenced, other.fenced.size());
}

void Clock::observe(int agent, uint32_t epoch) {
  if (agent >= static_cast<int>(seen.size())) seen.resize(agent + 1);
  seen[agent] = std::max(seen[agent], epoch);
}

void WarpClock::stamp(Lanes lanes, std::vector<uint32_t>& epochs) const {
  uint32_t* own = epochs.data() + firstThread;
  const uint32_t epoch = now;
  for (int lane = 0; lane < warpSize; ++lane) own[lane] = hasLane(lanes, lane) ? epoch : own[lane];
}

void WarpClock::separate(Lanes lanes) {
  for (size_t i = 0, count = views.size(); i < count; ++i) {
    if (!(views[i].lanes & lanes) || !(views[i].lanes & ~lanes)) continue;
    views.push_back({views[i].lanes & ~lanes, views[i].clock});
    views[i].lanes &= lanes;
  }
}

void WarpClock::release(Lanes lanes, Clock& into) {
  for (const View& view : views)
    if (view.lanes & lanes) into.join(view.clock);
  stamp(lanes, into.seen);
  ++now;
}

void WarpClock::acquire(Lanes lanes, const Clock& from) {
  separate(lanes);
  for (View& view : views)
    if (view.lanes & lanes) view.clock.join(from);
}

void WarpClock::observe(Lanes lanes, int agent, uint32_t epoch) {
  separate(lanes);
  for (View& view : views)
    if (view.lanes & lanes) view.clock.observe(agent, epoch);
}

void WarpClock::synchronise(Lanes lanes) {
  separate(lanes);
  const auto merged = std::ranges::find_if(views, [&](View& view) { return view.lanes & lanes; });
  for (auto view = merged + 1; view != views.end();) {
    if (view->lanes & lanes) {
      merged->clock.join(view->clock);
      view = views.erase(view);
    } else {
      ++view;
    }
  }
  merged->lanes = lanes;
  stamp(lanes, merged->clock.seen);
  ++now;
}

void WarpClock::proxyFence(Lanes lanes) {
  separate(lanes);
  for (View& view : views) {
    if (!(view.lanes & lanes)) continue;
    raise(view.clock.fenced, view.clock.seen, view.clock.fenced.size());
    stamp(view.lanes, view.clock.fenced);
  }
  ++now;
}

} // namespace gpusim
