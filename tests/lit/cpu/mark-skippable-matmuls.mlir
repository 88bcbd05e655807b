// RUN: attnc-opt %s --cpu-fuse-elementwise --cpu-mark-skippable-matmuls | FileCheck %s

// The first product stays in registers, and is not needed above the diagonal. The second has a left
// factor with zeros there.
// CHECK: tile.dot {{.*}} transposed {cpu.fused}
// CHECK: arith.select {{.*}} {cpu.guard}
// CHECK: tile.dot {{.*}} {cpu.sparse}
tile.kernel "triangle" {
  %i = arith.constant 0 : i32
  %zero = arith.constant 0.0 : f32
  %n = tile.parameter "n" : i32
  %p = tile.parameter "p" : i64
  %view = tile.view %p sizes[%n, %n] strides[%p, %p] : !tile.view<f32>
  tile.grid(%n) {
  ^bb0(%item: i32):
    %a = tile.load %view[%item, %i] : !tile.view<f32> -> tensor<8x8xf32>
    %x = tile.dot %a, %a transposed : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %lower = tile.map %x : (tensor<8x8xf32>) -> tensor<8x8xf32> {
    ^bb0(%element: f32):
      %row = tile.position 0
      %column = tile.position 1
      %below = arith.cmpi sle, %column, %row : i32
      %kept = arith.select %below, %element, %zero : f32
      tile.yield %kept : f32
    }
    %y = tile.dot %lower, %a : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    tile.store %y, %view[%item, %i] : tensor<8x8xf32> -> !tile.view<f32>
  }
}
