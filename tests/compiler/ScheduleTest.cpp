// Every default GPU schedule can be compiled for its target.

#include "ir/expression/Parser.h"
#include "jit/Lowering.h"
#include "runtime/device/DeviceQuery.h"
#include "schedule/Heuristics.h"

#include <gmock/gmock.h>

#include <map>

namespace attnc::test {
namespace {

/// Each architecture, with the KiB of shared memory that CUDA's programming guide gives a block.
const std::map<int, int> kSharedKiB{{80, 163}, {86, 99},   {89, 99},
                                    {90, 227}, {100, 227}, {120, 99}};

/// Every variant that a schedule can tell from another, but for its head dims.
std::vector<Variant> kindsOfVariant() {
  std::vector<Variant> kinds;
  for (const DataType element : {DataType::F16, DataType::BF16, DataType::F32})
    for (const LayoutClass layout : {LayoutClass::Strided, LayoutClass::Aligned})
      for (const bool causal : {false, true}) {
        Variant variant;
        variant.element = element;
        variant.q = variant.k = variant.v = layout;
        variant.hasRightWindowBound = causal;
        kinds.push_back(variant);
        for (const DataType mask : {DataType::Bool, element}) {
          variant.mask = {.element = mask};
          kinds.push_back(variant);
        }
      }
  for (Variant variant : std::vector(kinds)) {
    variant.statistics = true;
    variant.backward = {.dQ = variant.q, .dK = variant.k, .dV = variant.v};
    if (variant.mask && variant.mask->element != DataType::Bool)
      variant.backward->dMask = {.batch = false, .heads = false};
    kinds.push_back(variant);
  }
  return kinds;
}

/// For each schedule, the variants whose tiles no other's contain. If these fit, all do.
class WidestVariants {
public:
  void add(const Variant& variant, const Schedule& schedule) {
    std::vector<Variant>& widest =
        bySchedule[{schedule, getByteWidth(variant.element), variant.backward.has_value()}];
    if (llvm::any_of(widest, [&](const Variant& other) { return contains(other, variant); }))
      return;
    std::erase_if(widest, [&](const Variant& other) { return contains(variant, other); });
    widest.push_back(variant);
  }

  std::map<std::tuple<Schedule, int, bool>, std::vector<Variant>> bySchedule;

private:
  /// A mask adds a load, and its gradient a kernel.
  static int maskRank(const Variant& variant) {
    return variant.mask.has_value() + (variant.backward && variant.backward->dMask);
  }

  static bool contains(const Variant& wide, const Variant& narrow) {
    return wide.headDim >= narrow.headDim && wide.valueDim >= narrow.valueDim &&
           maskRank(wide) >= maskRank(narrow);
  }
};

/// As the compiler lays it out, not as the schedule estimates it.
int sharedBytesOf(const Variant& variant, const Schedule& schedule, const Target& target) {
  const std::string ir = Lowering(variant, schedule, target).print(LoweringStage::Nv);
  llvm::SmallVector<llvm::StringRef> kernels;
  llvm::StringRef(ir).split(kernels, "{shared = ");
  EXPECT_GT(kernels.size(), 1);
  int most = 0;
  for (const llvm::StringRef kernel : llvm::drop_begin(kernels))
    most = std::max(most, std::stoi(kernel.take_front(16).str()));
  return most;
}

class Architecture : public testing::TestWithParam<int> {
protected:
  const Target target{.sm = GetParam()};
};

TEST_P(Architecture, HasRoomForEveryDefaultSchedule) {
  // Dims are padded to a multiple of 16 or more, so these are the ends of every range.
  std::vector<int> dims;
  for (int padded = 256; padded > 0; padded -= 16) dims.insert(dims.end(), {padded, padded - 15});

  WidestVariants widest;
  for (Variant variant : kindsOfVariant())
    for (const int64_t queries : {1, 16, 64, 4096})
      for (const int headDim : dims)
        for (const int valueDim : dims) {
          variant.headDim = headDim;
          variant.valueDim = valueDim;
          widest.add(variant, defaultSchedule(variant, target, classifyShape(target, queries)));
        }

  for (const auto& [key, variants] : widest.bySchedule)
    for (const Variant& variant : variants)
      EXPECT_LE(sharedBytesOf(variant, std::get<0>(key), target), kSharedKiB.at(target.sm) * 1024)
          << std::get<0>(key).blockM << "x" << std::get<0>(key).blockN << " tiles of "
          << std::get<1>(key) << "-byte elements, head dims " << variant.headDim << " and "
          << variant.valueDim;
}

TEST_P(Architecture, HasRoomForWideHeadsTangentsAndTables) {
  constexpr auto aligned = LayoutClass::Aligned;
  const Programs relative =
      parseScoreAndKeep("s + table[j - i]", "", TensorTypes{{"table", Expression::Type::Real}});
  for (const DataType element : {DataType::BF16, DataType::F32})
    for (const auto& [headDim, valueDim] :
         {std::pair(128, 128), {256, 256}, {384, 384}, {512, 512}, {128, 512}, {512, 256}}) {
      Variant forward;
      forward.element = element;
      forward.headDim = headDim;
      forward.valueDim = valueDim;
      Variant tangent = forward, backward = forward;
      tangent.statistics = backward.statistics = true;
      tangent.tangents = {.q = aligned, .k = aligned, .v = aligned};
      backward.backward = {.dQ = aligned, .dK = aligned, .dV = aligned};
      backward.score = relative.score;
      backward.tables = {{.rank = 1, .derivative = true}};
      for (const Variant& variant : {forward, tangent, backward})
        EXPECT_LE(sharedBytesOf(variant, defaultSchedule(variant, target, QueryLengthClass::Long),
                                target),
                  kSharedKiB.at(target.sm) * 1024)
            << getByteWidth(element) << "-byte elements, head dims " << headDim << " and "
            << valueDim;
    }
}

TEST_P(Architecture, CompilesAKernel) {
  Variant variant;
  variant.element = DataType::BF16;
  variant.headDim = variant.valueDim = 32;
  const Schedule schedule = defaultSchedule(variant, target, QueryLengthClass::Short);
  const Artifact artifact = Lowering(variant, schedule, target).compile();
  EXPECT_TRUE(artifact.binary.starts_with("\177ELF"));
  EXPECT_THAT(artifact.ptx, testing::HasSubstr(".target " + nameOf(target) + "\n"));
  EXPECT_THAT(artifact.ptx, testing::HasSubstr(target.sm == 90 ? "wgmma.mma_async" : "mma.sync"));
}

INSTANTIATE_TEST_SUITE_P(, Architecture, testing::Values(80, 86, 89, 90, 100, 120),
                         [](const auto& info) { return "sm_" + std::to_string(info.param); });

} // namespace
} // namespace attnc::test
