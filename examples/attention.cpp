// Decodes one token against a key-value cache with grouped heads and a sliding window, on the CPU.
// Link with attnc::attnc.
#include <attnc/attnc.hpp>

#include <iostream>
#include <vector>

int main() try {
  constexpr int64_t heads = 4, kvHeads = 2, cached = 100, dim = 64;
  // The keys are alike, and each value holds its position, so the result is the window's middle.
  std::vector<float> queries(heads * dim, 1), keys(kvHeads * cached * dim, 1), values(keys.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i / dim % cached);

  std::array<int64_t, 4> qShape{1, heads, 1, dim}, kvShape{1, kvHeads, cached, dim};
  const auto tensor = [](std::vector<float>& data, std::array<int64_t, 4>& shape) {
    const DLDataType f32 = attnc::dataTypeOf(attnc::Dtype::F32);
    return DLTensor{data.data(), {kDLCPU, 0}, 4, f32, shape.data(), nullptr, 0};
  };
  const DLTensor q = tensor(queries, qShape), k = tensor(keys, kvShape),
                 v = tensor(values, kvShape);

  const attnc::Spec spec{.causal = true, .align = attnc::Align::BottomRight, .window = {.left = 8}};
  attnc::ForwardArgs args{.q = &q, .k = &k, .v = &v};
  attnc::Layout layout = attnc::outputLayout(spec, args);
  std::vector<float> result(layout.bytes / sizeof(float));
  const DLTensor out = layout.view(result.data());
  args.out = &out;
  attnc::forward(spec, args);

  std::cout << "mean position seen: " << result[0] << '\n';
} catch (const std::exception& error) {
  std::cerr << "attnc: " << error.what() << '\n';
  return 1;
}
