// RUN: attnc-opt %s --cpu-transpose-mask-reductions | FileCheck %s

// The view is column-major, so the reduction reads its transpose, whose rows are contiguous.
// CHECK: tile.view %p sizes{{ ?}}[%n, %m] strides{{ ?}}[%stride, %c1_i64]
// CHECK: tile.load {{.*}} -> tensor<16x8xi8>
// CHECK: tile.position 1
// CHECK: tile.any {{.*}} : tensor<16x8xi32>
tile.kernel "scan" {
  %one = arith.constant 1 : i64
  %m = tile.parameter "m" : i32
  %n = tile.parameter "n" : i32
  %p = tile.parameter "p" : i64
  %stride = tile.parameter "stride" : i64
  %view = tile.view %p sizes[%m, %n] strides[%one, %stride] : !tile.view<i8>
  tile.grid(%n) {
  ^bb0(%index: i32):
    %mask = tile.load %view[%index, %index] : !tile.view<i8> -> tensor<8x16xi8>
    %kept = tile.map %mask : (tensor<8x16xi8>) -> tensor<8x16xi32> {
    ^bb0(%x: i8):
      %row = tile.position 0
      %wide = arith.extui %x : i8 to i32
      %result = arith.muli %wide, %row : i32
      tile.yield %result : i32
    }
    %any = tile.any %kept : tensor<8x16xi32>
    %flag = arith.extui %any : i1 to i32
    tile.store_scalar %flag, %p[%index] : i32
  }
}
