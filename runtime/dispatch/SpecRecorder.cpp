#include "runtime/dispatch/SpecRecorder.h"

#include "runtime/storage/FormatKernelKey.h"
#include "runtime/storage/Serialize.h"
#include "runtime/storage/TuningRecord.h"
#include "support/Environment.h"
#include "support/FileUtils.h"
#include "support/StringUtils.h"

#include <atomic>

namespace attnc {

void recordUsedSpec(const Spec& spec, const Problem& problem, const ForwardArgs& args) {
  const std::filesystem::path directory = getEnvironmentString("ATTNC_RECORD_SPECS");
  if (directory.empty()) return;

  Spec recordedSpec = completeSpec(spec, problem.variant);
  const ValidatedInputs inputs(spec, args);
  const SequenceLayout& sequences = inputs.sequences;
  for (const Tensor& tensor : inputs.named.getTensors())
    recordedSpec.tensors[tensor.name] = static_cast<TensorType>(tensor.element);
  if (sequences.pageTable) recordedSpec.pageSize = sequences.ragged->pageSize;
  // A spec file cannot express that both offsets are the same array, so `align` must be set.
  if (sequences.keyOffsets) recordedSpec.align = spec.align.value_or(Align::TopLeft);
  recordedSpec.seed = std::nullopt;
  recordedSpec.batch = recordedSpec.heads = recordedSpec.kvHeads = recordedSpec.qLen =
      recordedSpec.kvLen = std::nullopt;
  const std::string digest =
      sha256(recordedSpec.toJson(), toJson(getProblemSizeBucket(problem.shape)).dump());
  const std::filesystem::path path =
      directory / concat(nameOf(*recordedSpec.dtype), "-d", *recordedSpec.headDim, "-",
                         digest.substr(0, 16), ".json");
  if (std::error_code ignored; exists(path, ignored)) return;

  recordedSpec.batch = sequences.count;
  recordedSpec.heads = inputs.q.shape[kHeads];
  recordedSpec.kvHeads = inputs.k.shape[kHeads];
  recordedSpec.qLen = sequences.getAverageLength(inputs.q.shape[kLength], sequences.queryOffsets);
  recordedSpec.kvLen = sequences.getAverageLength(sequences.maxKeyCount, sequences.keyOffsets);
  try {
    createDirectories(directory, 0777);
    writeAtomically(path, {recordedSpec.toJson(), "\n"});
  } catch (const SystemError& error) {
    static std::atomic_flag hasWarned;
    if (!hasWarned.test_and_set())
      warn(concat("warning: specs are not being recorded: ", error.what()));
  }
}

} // namespace attnc
