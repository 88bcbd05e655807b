// The reader for format version 1 of tuning records and bundles.
//
// Each function is a pure conversion from version 1 JSON to the JSON that Serialize.h reads. It
// throws InputError for an unknown key or a value of the wrong type.
#pragma once

#include "support/Json.h"

namespace attnc::v1 {

Json upgradeRecord(const Json& record);

/// Converts the `key` of a bundle entry to the members that identify an entry in version 2.
Json upgradeKernelKey(const Json& key);

Json upgradeArtifact(const Json& artifact);

} // namespace attnc::v1
