// RUN: %opt %s --rescale-f16-underflow | FileCheck %s

// CHECK-LABEL: "f16"
// CHECK: %[[LARGE:.*]] = tile.dot {{.*}} plus
// CHECK: arith.mulf
// CHECK: %[[SMALL:.*]] = tile.dot
// CHECK-NOT: plus
// CHECK: tile.map %[[SMALL]], %[[LARGE]]
tile.kernel "f16" {
  %p, %v, %sum = "test.tiles"() : () -> (tensor<16x16xf32>, tensor<16x16xf16>, tensor<16x16xf32>)
  %narrow = tile.truncf %p : tensor<16x16xf32> -> tensor<16x16xf16>
  %out = tile.dot %narrow, %v plus %sum
      : (tensor<16x16xf16>, tensor<16x16xf16>, tensor<16x16xf32>) -> tensor<16x16xf32>
  "test.use"(%out) : (tensor<16x16xf32>) -> ()
}

// bf16 has the range of f32.
// CHECK-LABEL: "bf16"
// CHECK: tile.dot
// CHECK-NOT: tile.dot
tile.kernel "bf16" {
  %p, %v = "test.tiles"() : () -> (tensor<16x16xf32>, tensor<16x16xbf16>)
  %narrow = tile.truncf %p : tensor<16x16xf32> -> tensor<16x16xbf16>
  %out = tile.dot %narrow, %v : (tensor<16x16xbf16>, tensor<16x16xbf16>) -> tensor<16x16xf32>
  "test.use"(%out) : (tensor<16x16xf32>) -> ()
}
