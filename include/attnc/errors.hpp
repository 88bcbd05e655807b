#pragma once

#include <stdexcept>

#pragma GCC visibility push(default)

namespace attnc {

/// The caller's spec, tensors or files are invalid.
struct InputError : std::runtime_error {
  using runtime_error::runtime_error;
};

/// The input is valid, but not supported on this target.
struct UnsupportedError : InputError {
  using InputError::InputError;
};

/// A library or device is unavailable, or a system or driver call failed.
struct SystemError : std::runtime_error {
  using runtime_error::runtime_error;
};

/// An internal error in attnc.
struct CompilerError : std::runtime_error {
  using runtime_error::runtime_error;
};

} // namespace attnc

#pragma GCC visibility pop
