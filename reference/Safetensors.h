#pragma once

#include "reference/HostTensor.h"

#include <map>
#include <string>

namespace attnc::cli {

struct TensorFile {
  std::map<std::string, HostTensor> tensors;
  std::vector<std::string> skipped; ///< The names of the tensors that were not requested.
};

/// Reads the `requested` tensors that are present in the file. Throws InputError.
TensorFile readSafetensors(const std::string& path, const std::vector<std::string>& requested);

/// Writes the file atomically.
void writeSafetensors(const std::string& path,
                      const std::map<std::string, const HostTensor*>& tensors);

} // namespace attnc::cli
