// Helpers that both test programs use.
#pragma once

#include <attnc/attnc.hpp>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <functional>

namespace attnc::test {

namespace fs = std::filesystem;

/// Expects `action` to throw `Error` with all of `parts` in its message.
template <typename Error = InputError>
void expectError(const std::function<void()>& action, const std::vector<std::string>& parts) {
  try {
    action();
    ADD_FAILURE() << "no error; expected one about " << parts.front();
  } catch (const Error& error) {
    for (const std::string& part : parts) EXPECT_THAT(error.what(), testing::HasSubstr(part));
  }
}

class ScopedVariable {
public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ~ScopedVariable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

private:
  const char* name_;
  std::optional<std::string> old_;
};

/// Points ATTNC_CACHE_DIR to a folder that does not exist yet.
class ScopedCache {
public:
  ScopedCache() = default;
  ScopedCache(const ScopedCache&) = delete;
  ~ScopedCache() {
    std::error_code ignored;
    fs::remove_all(parent_, ignored);
  }

  fs::path folder() const { return parent_ / "cache"; }

  std::vector<fs::path> files() const {
    std::error_code missing;
    return {fs::directory_iterator(folder(), missing), fs::directory_iterator()};
  }

private:
  static fs::path makeFolder() {
    std::string path = fs::temp_directory_path() / "attnc-test-XXXXXX";
    return mkdtemp(path.data());
  }

  fs::path parent_ = makeFolder();
  ScopedVariable variable_{"ATTNC_CACHE_DIR", folder()};
};

/// Runs `body` in a child, which exits with 0 if it returns true. A hang ends in SIGALRM.
inline pid_t startChild(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(120);
  try {
    _exit(body() ? 0 : 1);
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    _exit(2);
  }
}

inline int waitFor(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

} // namespace attnc::test
