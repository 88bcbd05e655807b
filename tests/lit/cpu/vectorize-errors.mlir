// RUN: attnc-opt %s --cpu-promote-matmul-operands --cpu-hoist-invariants --cpu-vectorize --split-input-file --verify-diagnostics

tile.kernel "unexpanded" {
  %n = tile.parameter "n" : i32
  %p = tile.parameter "p" : i64
  %view = tile.view %p sizes[%n, %n] strides[%p, %p] : !tile.view<f32>
  %one = arith.constant 1.0 : f32
  tile.grid(%n) {
  ^bb0(%item: i32):
    %x = tile.splat %one : tensor<8x1xf32>
    // expected-error @below {{cannot be vectorised}}
    %y = tile.normalize %x by %x : tensor<8x1xf32>, tensor<8x1xf32>
    tile.store %y, %view[%item, %item] : tensor<8x1xf32> -> !tile.view<f32>
  }
}

// -----

tile.kernel "narrow splat" {
  %n = tile.parameter "n" : i32
  %one = arith.constant 1.0 : f16
  tile.grid(%n) {
  ^bb0(%item: i32):
    // expected-error @below {{makes a 16-bit tile, which on the CPU only loads and narrows may}}
    %x = tile.splat %one : tensor<8x8xf16>
  }
}
