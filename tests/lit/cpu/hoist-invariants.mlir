// RUN: attnc-opt %s --cpu-hoist-invariants | FileCheck %s

// The square is the same for every element, so it leaves the map.
// CHECK: %[[SQUARE:.*]] = arith.mulf %scale, %scale
// CHECK-NEXT: tile.map
// CHECK-NEXT: ^bb0(%[[X:.*]]: f32)
// CHECK-NEXT: arith.mulf %[[X]], %[[SQUARE]]
tile.kernel "scaled" {
  %n = tile.parameter "n" : i32
  %p = tile.parameter "p" : i64
  %scale = tile.parameter "scale" : f32
  %view = tile.view %p sizes[%n, %n] strides[%p, %p] : !tile.view<f32>
  tile.grid(%n) {
  ^bb0(%index: i32):
    %input = tile.load %view[%index, %index] : !tile.view<f32> -> tensor<8x8xf32>
    %output = tile.map %input : (tensor<8x8xf32>) -> tensor<8x8xf32> {
    ^bb0(%x: f32):
      %square = arith.mulf %scale, %scale : f32
      %result = arith.mulf %x, %square : f32
      tile.yield %result : f32
    }
    tile.store %output, %view[%index, %index] : tensor<8x8xf32> -> !tile.view<f32>
  }
}
