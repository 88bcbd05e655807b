#pragma once

#include "Gil.h"

#include <attnc/deploy.hpp>

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

namespace attnc::python {

/// Returns a list of dicts. An exception from `progress`, or KeyboardInterrupt, is raised after the
/// best schedule so far has been recorded.
inline nanobind::list tune(const Spec& spec, TuneOptions options, nanobind::handle progress) {
  namespace nb = nanobind;
  const auto toDict = [](const Tuned& tuned) {
    nb::dict fields;
    fields["kernel"] = tuned.kernel;
    fields["default_schedule"] = tuned.defaultSchedule;
    fields["best_schedule"] = tuned.bestSchedule;
    fields["default_seconds"] = tuned.defaultSeconds;
    fields["best_seconds"] = tuned.bestSeconds;
    fields["candidates"] = tuned.candidates;
    fields["tried"] = tuned.tried;
    fields["rejected"] = tuned.rejected;
    fields["record"] = tuned.record;
    return fields;
  };
  std::exception_ptr pendingException;
  options.progress = [&](const Tuned& tuned) {
    if (pendingException) return false;
    const GilAcquire gilAcquired;
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      progress(toDict(tuned));
    } catch (const nb::python_error&) {
      pendingException = std::current_exception();
    }
    return !pendingException;
  };
  const std::vector<Tuned> results = [&] {
    const GilRelease gilReleased;
    return attnc::tune(spec, options);
  }();
  if (pendingException) std::rethrow_exception(pendingException);
  nb::list list;
  for (const Tuned& tuned : results) list.append(toDict(tuned));
  return list;
}

} // namespace attnc::python
