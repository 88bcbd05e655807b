// RUN: attnc-opt %s --cpu-promote-matmul-operands --cpu-hoist-invariants --cpu-vectorize | FileCheck %s --check-prefix=AVX2
// RUN: attnc-opt %s --cpu-hoist-invariants --cpu-vectorize --set=cpu_level=avx512_bf16 | FileCheck %s --check-prefix=PAIRS
// RUN: attnc-opt %s --cpu-hoist-invariants --cpu-vectorize --set=cpu_level=avx512_bf16 | attnc-opt --cpu-legalize-float16 \
// RUN:   | FileCheck %s --check-prefix=LEGAL --implicit-check-not=dpbf16ps

// A register block of 2 x 6 vectors, with four steps of the sum in one iteration.
// AVX2-COUNT-48: vector.fma {{.*}} : vector<8xf32>
// AVX2-NEXT: scf.yield
// AVX2-NOT: tensor
// PAIRS: llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"
// LEGAL: vector.fma {{.*}} : vector<16xf32>
tile.kernel "product" {
  %i = arith.constant 0 : i32
  %unit = arith.constant 1 : i64
  %n = tile.parameter "n" : i32
  %p = tile.parameter "p" : i64
  %view = tile.view %p sizes[%n, %n] strides[%p, %unit] : !tile.view<bf16>
  tile.grid(%n) {
  ^bb0(%item: i32):
    %a = tile.load %view[%item, %i] : !tile.view<bf16> -> tensor<32x16xbf16>
    %b = tile.load %view[%i, %i] : !tile.view<bf16> -> tensor<16x24xbf16>
    %x = tile.dot %a, %b : (tensor<32x16xbf16>, tensor<16x24xbf16>) -> tensor<32x24xf32>
    tile.store %x, %view[%item, %i] : tensor<32x24xf32> -> !tile.view<bf16>
  }
}
