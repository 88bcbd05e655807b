#include "runtime/device/Executor.h"

#include "runtime/device/Limits.h"
#include "support/Errors.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace attnc {
namespace {

/// A persistent kernel launches min(tile count, SM count) blocks, but indexes its tiles in 32 bits.
int64_t getTileCount(const LaunchExpression& blocks, std::span<const int64_t> parameters) {
  if (blocks.op != LaunchExpression::Op::Min) return blocks.evaluate(parameters);
  return std::max(getTileCount(blocks.operands[0], parameters),
                  getTileCount(blocks.operands[1], parameters));
}

} // namespace

std::unique_ptr<Executor> Executor::create(Artifact artifact, const Compiler* compiler) {
  if (artifact.target.isCuda()) return createCudaExecutor(std::move(artifact));
  if (!compiler) throw SystemError("CPU kernels need the compiler, which this library lacks");
  return createCpuExecutor(std::move(artifact), *compiler);
}

Executor::Executor(Artifact artifact) : artifact_(std::move(artifact)) {
  const std::vector<std::string>& names = artifact_.parameters;
  const auto hasTooManyArguments = [](const Kernel& kernel) {
    return kernel.arguments.size() > kMaxParameterCount;
  };
  if (names.size() > kMaxParameterCount ||
      std::ranges::any_of(artifact_.kernels, hasTooManyArguments))
    fail<CompilerError>("the artifact has more than ", kMaxParameterCount,
                        " parameters or arguments");
  if (const auto entry = std::ranges::find(names, kProcessorCountParameter); entry != names.end())
    processorCountIndex_ = entry - names.begin();
}

void Executor::run(const std::map<std::string, int64_t>& parameters,
                   const LaunchContext& launchContext) const {
  std::vector<int64_t> values;
  for (const std::string& name : artifact_.parameters) {
    if (name != kProcessorCountParameter && !parameters.contains(name))
      fail<InputError>("the parameter ", name, " has no value");
    values.push_back(name == kProcessorCountParameter ? 0 : parameters.at(name));
  }
  launch(values, launchContext);
}

void Executor::setProcessorCount(std::span<int64_t> parameters, int processorCount) const {
  if (processorCountIndex_) parameters[*processorCountIndex_] = processorCount;
}

int64_t Executor::workspaceBytes(std::span<const int64_t> parameters) const {
  const int64_t bytes = artifact_.workspaceBytes.evaluate(parameters);
  if (bytes > kMaxSpanBytes)
    fail<UnsupportedError>("the call needs more workspace than the limit of 2^56 bytes");
  return bytes;
}

void Executor::checkTileCounts(std::span<const int64_t> parameters) const {
  for (const Kernel& kernel : artifact_.kernels)
    if (const int64_t tileCount = getTileCount(kernel.blocks, parameters); tileCount > INT32_MAX)
      fail<UnsupportedError>("the call needs ", tileCount, " tiles, but the limit is ", INT32_MAX,
                             ". Split the batch");
}

void Executor::storeScalar(const Argument& argument, std::span<const int64_t> parameters,
                           int64_t& slot) {
  slot = argument.value.evaluate(parameters);
  if (argument.kind == Argument::Kind::I32) {
    const auto truncated = static_cast<int32_t>(slot);
    if (truncated != slot)
      fail<UnsupportedError>("the call is too large: its kernel would have to count to ", slot,
                             ", but the limit is ", INT32_MAX);
    std::memcpy(&slot, &truncated, sizeof truncated);
  } else if (argument.kind == Argument::Kind::F32) {
    const auto truncated = static_cast<float>(std::bit_cast<double>(slot));
    std::memcpy(&slot, &truncated, sizeof truncated);
  }
}

} // namespace attnc
