// RUN: attnc-opt %s --cpu-promote-matmul-operands --set=cpu_level=avx2 | FileCheck %s --check-prefix=WIDE
// RUN: attnc-opt %s --cpu-promote-matmul-operands --set=cpu_level=avx512_bf16 | FileCheck %s --check-prefix=PAIRS

// WIDE-NOT: tile.truncf
// WIDE: tile.dot {{.*}} : (tensor<32x8xf32>, tensor<8x8xf32>)
// PAIRS: tile.truncf
// PAIRS: tile.dot {{.*}} : (tensor<32x8xbf16>, tensor<8x8xbf16>)
// A single row is too few for the pair instruction.
// PAIRS: tile.dot {{.*}} : (tensor<1x8xf32>, tensor<8x8xf32>)
tile.kernel "products" {
  %i = arith.constant 0 : i32
  %n = tile.parameter "n" : i32
  %p = tile.parameter "p" : i64
  %view = tile.view %p sizes[%n, %n] strides[%p, %p] : !tile.view<bf16>
  tile.grid(%n) {
  ^bb0(%item: i32):
    %right = tile.load %view[%i, %i] : !tile.view<bf16> -> tensor<8x8xbf16>
    %wide = tile.load %view[%item, %i] : !tile.view<bf16> -> tensor<32x8xf32>
    %tall = tile.truncf %wide : tensor<32x8xf32> -> tensor<32x8xbf16>
    %x = tile.dot %tall, %right : (tensor<32x8xbf16>, tensor<8x8xbf16>) -> tensor<32x8xf32>
    tile.store %x, %view[%item, %i] : tensor<32x8xf32> -> !tile.view<bf16>
    %row = tile.load %view[%item, %i] : !tile.view<bf16> -> tensor<1x8xbf16>
    %y = tile.dot %row, %right : (tensor<1x8xbf16>, tensor<8x8xbf16>) -> tensor<1x8xf32>
    tile.store %y, %view[%item, %i] : tensor<1x8xf32> -> !tile.view<bf16>
  }
}
