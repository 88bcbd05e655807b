// The attnc command. See docs/cli.md.
#include "cli/Commands.h"

#include "support/OutOfMemory.h"

#include <CLI/CLI.hpp>
#include <attnc/deploy.hpp>

#include <iostream>

namespace attnc::cli {
namespace {

/// Rejects an empty value, so that an unset shell variable is not treated as an omitted option.
std::string requireNonEmpty(const std::string& value) { return value.empty() ? "is empty" : ""; }

/// The subcommand that runs stores its exit status in `status`.
void declareSubcommands(CLI::App& app, Options& options, ExitStatus& status) {
  const auto addSubcommand = [&](const char* name, const char* summary,
                                 ExitStatus (*command)(const Options&),
                                 CLI::App* parent = nullptr) {
    return (parent ? *parent : app).add_subcommand(name, summary)->callback([&, command] {
      status = command(options);
    });
  };
  const auto addSpec = [&](CLI::App* command) {
    command->add_option("SPEC", options.spec, "A JSON spec file")->required();
  };
  const auto addInputs = [&](CLI::App* command) {
    command
        ->add_option("--inputs", options.inputs,
                     "A safetensors file with q, k, v and optionally mask, d_out and named tensors "
                     "(default: random inputs "
                     "of the spec's shape)")
        ->check(requireNonEmpty);
    command
        ->add_option("--device", options.device,
                     "cpu, cuda or cuda:N (default: a GPU if there is one)")
        ->check(requireNonEmpty);
  };
  const auto addJson = [&](CLI::App* command) {
    command->add_flag("--json", options.json, "Report as JSON");
  };

  CLI::App* run = addSubcommand("run", "Compute attention, and report time and error", runCommand);
  addSpec(run);
  addInputs(run);
  run->add_option("--output", options.output, "Write the tensor `out` here, and any gradients")
      ->check(requireNonEmpty);
  run->add_flag("--check", options.check,
                "Compare with a float64 reference; fail if out of tolerance");
  run->add_flag("--backward", options.backward,
                "Compute gradients even if there is no d_out, from a random one");
  addJson(run);

  CLI::App* emit =
      addSubcommand("emit", "Print a spec's kernel at one stage of compilation", emitCommand);
  addSpec(emit);
  emit->add_option("--target", options.target, "cpu, cuda, or sm_80, sm_86, sm_90a and so on")
      ->required();
  emit->add_option("--stage", options.stage,
                   "attn or tile; then nv, cuda or ptx for a GPU; vector or llvm for the CPU")
      ->required();
  emit->add_flag("--backward", options.backward, "Print the backward's kernels instead");

  CLI::App* bench = addSubcommand("bench", "Time specs", benchCommand);
  bench->add_option("SPEC", options.specs, "JSON spec files")->required();
  addInputs(bench);
  bench->add_option("--seconds", options.seconds, "Time to spend on each spec")
      ->capture_default_str();
  bench->add_flag("--backward", options.backward, "Time the backward instead");
  addJson(bench);

  const auto useBundle = [&](const std::string& path) { loadBundle(options.bundle = path); };
  for (CLI::App* command : {run, bench})
    command->add_option_function<std::string>("--bundle", useBundle, "Load kernels from this file")
        ->check(requireNonEmpty);

  CLI::App* tune =
      addSubcommand("tune", "Find and record the fastest schedules for a device", tuneCommand);
  tune->add_option("SPEC", options.specs, "JSON spec files, or directories of them")->required();
  addInputs(tune);
  tune->add_flag("--backward", options.backward, "Tune the training forward and the backward too");
  tune->add_option("--budget", options.budget, "Seconds for all specs (default: 60 for each)");
  addJson(tune);

  CLI::App* build =
      addSubcommand("build", "Compile specs into a bundle; needs no GPU", buildCommand);
  build->add_option("SPEC", options.specs, "JSON spec files, or directories of them")->required();
  build
      ->add_option("--target", options.targets,
                   "Such as cpu,sm_80,sm_90a; or cpu:avx2 for one level")
      ->required()
      ->delimiter(',')
      ->allow_extra_args(false);
  build->add_flag("--backward", options.backward, "Add the kernels that training needs");
  build->add_option("--records", options.records, "A tuning record, or a directory of them")
      ->allow_extra_args(false)
      ->check(requireNonEmpty);
  build->add_option("-o,--output", options.output, "The bundle to write")
      ->required()
      ->check(requireNonEmpty);
  addJson(build);

  CLI::App* cache =
      app.add_subcommand("cache", "Inspect or prune the disk cache")->require_subcommand(1);
  addJson(addSubcommand("list", "Show the entries, least recently used first", cacheListCommand,
                        cache));
  addJson(addSubcommand("verify", "Show the entries that calls ignore; fail if there are any",
                        cacheVerifyCommand, cache));
  CLI::App* prune = addSubcommand("prune", "Remove corrupt entries, then evict down to the limit",
                                  cachePruneCommand, cache);
  prune
      ->add_option("--limit", options.limitMiB,
                   "In MiB; 0 empties the cache (default: ATTNC_CACHE_LIMIT_MB)")
      ->check(CLI::Range(0, 1 << 30));
  addJson(prune);

  addJson(addSubcommand("doctor", "Show the CPU, cache, NVRTC and GPUs, and test each GPU",
                        doctorCommand));
}

ExitStatus runCommandLine(int argc, char** argv) {
  CLI::App app("Compiles attention into fused kernels for CPUs and NVIDIA GPUs.", "attnc");
  Options options;
  ExitStatus status = kSuccess;
  app.set_version_flag("--version", "attnc " + std::string(version()));
  app.require_subcommand(0, 1);
  declareSubcommands(app, options, status);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kBadInput;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kBadInput;
  }
  if (!std::cout.flush()) throw SystemError("cannot write to standard output");
  return status;
}

ExitStatus reportError(const char* message, ExitStatus status) {
  std::cerr << "attnc: error: " << message << '\n';
  return status;
}

} // namespace
} // namespace attnc::cli

int main(int argc, char** argv) {
  using namespace attnc::cli;
  try {
    return runCommandLine(argc, argv);
  } catch (const attnc::InputError& error) {
    return reportError(error.what(), kBadInput);
  } catch (const attnc::OutOfMemoryError& error) {
    return reportError(error.what(), kFailure);
  } catch (const std::bad_alloc&) {
    return reportError("out of memory", kFailure);
  } catch (const std::exception& error) {
    return reportError(error.what(), kFailure);
  }
}
