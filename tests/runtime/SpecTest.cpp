#include "tests/runtime/Support.h"

#include <fstream>

namespace attnc::test {
namespace {

void expectRefusal(const std::string& json, const std::vector<std::string>& parts) {
  SCOPED_TRACE(json.substr(0, 80));
  expectError([&] { Spec::parse(json); }, parts);
}

TEST(Spec, ReadsEveryKeyAndWritesItBack) {
  const Spec spec = Spec::parse(R"({"dtype": "bf16", "batch": 2, "heads": 32, "kv_heads": 8,
      "q_len": 100, "kv_len": 2048, "head_dim": 128, "v_head_dim": 64, "scale": -0.088,
      "causal": true, "align": "bottom_right", "window": [1024, null], "mask": "additive"})");
  const Spec expected{Dtype::BF16,
                      2,
                      32,
                      8,
                      100,
                      2048,
                      128,
                      64,
                      -0.088,
                      true,
                      Align::BottomRight,
                      {.left = 1024},
                      MaskKind::Additive};
  EXPECT_EQ(spec, expected);
  EXPECT_EQ(Spec::parse(spec.toJson()), expected);
}

TEST(Spec, NullMeansAbsent) {
  EXPECT_EQ(Spec::parse(R"({"scale": null, "window": null, "causal": null})"), Spec{});
  EXPECT_EQ(Spec::parse(R"({"window": [null, null]})"), Spec{});
}

TEST(Spec, ReadsWhatEditorsAndPeopleWrite) {
  const Spec expected{.dtype = Dtype::F16, .headDim = 64, .align = Align::TopLeft};
  for (const char* json :
       {"\xEF\xBB\xBF{\r\n\"dtype\": \"f16\",\r\n\"head_dim\": 64,\r\n\"align\": \"top_left\"}\r\n",
        R"({"DType": "FP16", "Head-Dim": 64.0, "ALIGN": "Top-Left"})",
        R"({"dtype": "torch.float16", /* small */ "head_dim": 6.4e1, "align": "upper_left"})",
        R"({"dtype": "half", "head_dim": 64, "align": "top_left"} // done)"})
    EXPECT_EQ(Spec::parse(json), expected) << json;
}

TEST(Spec, SuggestsTheNearestKey) {
  const std::map<std::string, std::string> meant{
      {"casual", "causal"},    {"is_causal", "causal"},      {"headdim", "head_dim"},
      {"num_heads", "heads"},  {"num_kv_heads", "kv_heads"}, {"attn_mask", "mask"},
      {"batch_size", "batch"}, {"window_size", "window"},    {"softmax_scale", "scale"}};
  for (const auto& [typed, key] : meant)
    expectRefusal("{\"" + typed + "\": 1}",
                  {"unknown key \"" + typed, "nearest is \"" + key + "\""});
}

TEST(Spec, NamesFieldValueAndWhatIsAllowed) {
  expectRefusal(R"({"dtype": "int8"})", {"dtype is \"int8\"", "f16, bf16, f32, f64"});
  expectRefusal(R"({"dtype": ""})", {"dtype is \"\""});
  expectRefusal(R"({"heads": "8"})", {"heads is \"8\"", "whole number"});
  expectRefusal(R"({"heads": true})", {"heads is true"});
  expectRefusal(R"({"q_len": 1.5})", {"q_len is 1.5"});
  expectRefusal(R"({"batch": -1})", {"batch is -1", "from 0 to 1073741824"});
  expectRefusal(R"({"kv_len": 1073741825})", {"kv_len is 1073741825"});
  expectRefusal(R"({"kv_len": 18446744073709551615})", {"kv_len is 18446744073709551615"});
  expectRefusal(R"({"head_dim": 0})", {"head_dim is 0", "from 1"});
  expectRefusal(R"({"heads": 4, "kv_heads": 3})", {"kv_heads is 3", "divisor of heads", "4"});
  expectRefusal(R"({"heads": 4, "kv_heads": 0})", {"kv_heads is 0"});
  expectRefusal(R"({"scale": 1e300})", {"scale is 1e+300", "finite"});
  expectRefusal(R"({"causal": "yes"})", {"causal is \"yes\"", "true or false"});
  expectRefusal(R"({"align": "left"})", {"align is \"left\"", "top_left, bottom_right"});
  expectRefusal(R"({"window": 256})", {"window is 256", "[left, right]"});
  expectRefusal(R"({"window": [-1, 0]})", {"window is [-1,0]", "null for no limit"});
  expectRefusal(R"({"mask": "causal"})", {"mask is \"causal\"", "bool, additive"});
}

TEST(Spec, RefusesRepeatedKeys) {
  expectRefusal(R"({"heads": 4, "heads": 8})", {"\"heads\" twice"});
  expectRefusal(R"({"heads": 4, "Heads": 8})", {"\"heads\" twice"});
}

TEST(Spec, RefusesWhatIsNoJsonObject) {
  expectRefusal("", {"not valid JSON"});
  expectRefusal("{\n\"heads\": 4,\n}", {"not valid JSON", "line 3"});
  expectRefusal(R"({"scale": 1e999})", {"not valid JSON", "1e999"});
  expectRefusal("{\"dtype\": \"\xFF\"}", {"not valid JSON"});
  expectRefusal("[1, 2]", {"[1,2]", "JSON object"});
  expectRefusal("\xFF\xFE{", {"UTF-16"});
  expectRefusal(std::string("{}\0{\"causal\": true}", 19), {"zero byte"});
  expectRefusal(std::string(100'000, '['), {"nested deeper"});
  expectRefusal(std::string(2 << 20, ' '), {"1 MiB"});
}

TEST(Spec, FilesNeedThreeKeys) {
  const ScopedCache scratch;
  const std::string path = scratch.folder();
  expectError([&] { Spec::load(path); }, {path, "No such file"});
  std::ofstream(path) << R"({"dtype": "f32", "head_dim": 8})";
  expectError([&] { Spec::load(path); }, {path, "heads is missing"});
  std::ofstream(path) << R"({"dtype": "f32", "heads": 2, "head_dim": 8})";
  EXPECT_EQ(Spec::load(path), (Spec{.dtype = Dtype::F32, .heads = 2, .headDim = 8}));
  expectError([&] { Spec::load(scratch.folder().parent_path()); }, {"Is a directory"});
}

TEST(Spec, FillsTheSampleShape) {
  const Spec given{.dtype = Dtype::F32, .heads = 4, .kvLen = 7, .headDim = 8};
  EXPECT_EQ(given.withSampleShape(), (Spec{Dtype::F32, 1, 4, 4, 7, 7, 8, 8}));
  expectError([] { Spec{.dtype = Dtype::F32}.withSampleShape(); }, {"head_dim is missing"});
}

TEST(Supports, GivesAReasonAndCompilesNothing) {
  const int64_t compiles = stats().compiles;
  EXPECT_TRUE(supports({.dtype = Dtype::F64, .headDim = 512}, "cpu"));
  for (const char* target : {"sm_80", "sm_86", "sm_89", "sm_90", "SM_90A", "sm_100", "sm_120"})
    EXPECT_TRUE(supports({.dtype = Dtype::BF16, .headDim = 1}, target)) << target;
  using testing::HasSubstr;
  EXPECT_THAT(supports({.dtype = Dtype::F64}, "sm_80").reason, HasSubstr("f16, bf16 or f32"));
  EXPECT_THAT(supports({.headDim = 513}, "cpu").reason, HasSubstr("head_dim is 513"));
  EXPECT_THAT(supports({.vHeadDim = 513}, "cpu").reason, HasSubstr("v_head_dim is 513"));
  EXPECT_THAT(supports({}, "sm_75").reason, HasSubstr("sm_80 or newer"));
  EXPECT_THAT(supports({.qLen = 1, .kvLen = 9, .causal = true}, "cpu").reason, HasSubstr("align"));
  expectError([] { supports({}, "tpu"); }, {"target is \"tpu\"", "sm_90a"});
  EXPECT_EQ(stats().compiles, compiles);
}

} // namespace
} // namespace attnc::test
