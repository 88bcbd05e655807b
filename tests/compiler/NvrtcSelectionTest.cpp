#include "codegen/cuda/NvrtcSelection.h"

#include <gtest/gtest.h>

namespace attnc::test {
namespace {

const NvrtcInfo kNvrtc121{"", 12010, {75, 80, 86, 89, 90}};
const NvrtcInfo kNvrtc124{"", 12040, {75, 80, 86, 89, 90}};
const NvrtcInfo kNvrtc129{"", 12090, {75, 80, 86, 89, 90, 100, 120}};
const NvrtcInfo kNvrtc130{"", 13000, {75, 80, 86, 89, 90, 100, 110, 120}};

std::optional<NvrtcChoice> select(const std::vector<NvrtcInfo>& libraries, int driverVersion,
                                  int sm) {
  return selectNvrtc(libraries, driverVersion, sm);
}

TEST(NvrtcSelection, PrefersTheNewestThatTheDriverLoads) {
  const std::vector libraries{kNvrtc124, kNvrtc130, kNvrtc129, kNvrtc130};
  EXPECT_EQ(select(libraries, 13000, 90), (NvrtcChoice{1, 90}));
  EXPECT_EQ(select(libraries, /*driverVersion=*/0, 90), (NvrtcChoice{1, 90}));
  EXPECT_EQ(select(libraries, 12040, 90), (NvrtcChoice{2, 90}));
}

TEST(NvrtcSelection, CompilesPtxForAGpuThatNoLibraryKnows) {
  EXPECT_EQ(select({kNvrtc124}, 12080, 120), (NvrtcChoice{0, 90}));
  EXPECT_EQ(select({kNvrtc129, kNvrtc130}, 13010, 107), (NvrtcChoice{1, 100}));
  EXPECT_EQ(select({kNvrtc124, kNvrtc129}, 12080, 120), (NvrtcChoice{1, 120}));
  // A driver rejects PTX from a later minor version, although it loads its machine code.
  EXPECT_EQ(select({kNvrtc129, kNvrtc124}, 12080, 110), (NvrtcChoice{1, 90}));
}

TEST(NvrtcSelection, RejectsWhatIsTooOldOrTooNew) {
  EXPECT_EQ(select({kNvrtc121}, 13000, 90), std::nullopt);
  EXPECT_EQ(select({kNvrtc130}, 12080, 90), std::nullopt);
}

} // namespace
} // namespace attnc::test
