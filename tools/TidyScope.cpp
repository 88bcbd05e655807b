// A plugin for clang-tidy whose one check hides system headers from the others, as clangd does.
// Without it, the first check to ask for a node's parent walks all of MLIR, in every file.
#include <clang-tidy/ClangTidyCheck.h>
#include <clang-tidy/ClangTidyModule.h>

namespace {

using namespace clang;

struct SkipSystemHeaders : tidy::ClangTidyCheck {
  using ClangTidyCheck::ClangTidyCheck;

  void registerMatchers(ast_matchers::MatchFinder* finder) override {
    finder->addMatcher(ast_matchers::translationUnitDecl(), this);
  }

  void check(const ast_matchers::MatchFinder::MatchResult& result) override {
    std::vector<Decl*> own;
    // Precompiled headers are all system headers, so they need not be loaded.
    for (Decl* decl : result.Context->getTranslationUnitDecl()->noload_decls())
      if (decl->getLocation().isValid() &&
          !result.SourceManager->isInSystemHeader(decl->getLocation()))
        own.push_back(decl);
    result.Context->setTraversalScope(own);
  }
};

struct Module : tidy::ClangTidyModule {
  void addCheckFactories(tidy::ClangTidyCheckFactories& factories) override {
    factories.registerCheck<SkipSystemHeaders>("attnc-skip-system-headers");
  }
};

const tidy::ClangTidyModuleRegistry::Add<Module> registration("attnc", "Narrows the other checks");

} // namespace
