// RUN: attnc-opt %s --cpu-expand-math | FileCheck %s --implicit-check-not=math.exp2 --implicit-check-not=math.tanh

// Each function becomes a polynomial, which vectorizes without a library call.
// CHECK: math.fma
// CHECK: tile.yield
tile.kernel "functions" {
  %n = tile.parameter "n" : i32
  %p = tile.parameter "p" : i64
  %view = tile.view %p sizes[%n, %n] strides[%p, %p] : !tile.view<f32>
  tile.grid(%n) {
  ^bb0(%index: i32):
    %input = tile.load %view[%index, %index] : !tile.view<f32> -> tensor<8x8xf32>
    %output = tile.map %input : (tensor<8x8xf32>) -> tensor<8x8xf32> {
    ^bb0(%x: f32):
      %power = math.exp2 %x : f32
      %result = math.tanh %power : f32
      tile.yield %result : f32
    }
    tile.store %output, %view[%index, %index] : tensor<8x8xf32> -> !tile.view<f32>
  }
}
