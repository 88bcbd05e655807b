// Converts kernel keys and artifacts to and from the current stored format.
#pragma once

#include "ir/kernel/Artifact.h"
#include "runtime/call/CallPlan.h"
#include "support/Json.h"

#include <optional>
#include <string>

namespace attnc {

/// The version that is written to tuning records and bundles. FormatV1.h reads version 1.
inline constexpr int kFormatVersion = 2;

/// Writes every field, so a stored file does not depend on any default. Instantiated for KernelKey,
/// its member types and the problem size.
template <typename Value> Json toJson(const Value& value);

/// Reads the member `key` of `object`, ignoring letter case. Throws InputError, with the path of
/// the field, for a missing or unknown key or a value of the wrong type.
template <typename Value> Value readMember(const Json& object, std::string_view key);

std::string serialize(const KernelKey& key);
std::string serialize(const Artifact& artifact);

/// Returns nullopt if `bytes` is not an artifact of `formatVersion`.
std::optional<Artifact> deserializeArtifact(std::string_view bytes,
                                            int formatVersion = kFormatVersion);

/// Removes the first line and its newline from `text`, and returns the line.
std::string_view consumeLine(std::string_view& text);

/// Returns the hexadecimal SHA-256 digest of `first` followed by `second`.
std::string sha256(std::string_view first, std::string_view second = {});
inline constexpr size_t kDigestHexLength = 64;

} // namespace attnc
