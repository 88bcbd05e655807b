// Printed IR carries its settings, so attnc-opt continues from it as the compiler would.
// RUN: echo '{"dtype": "bf16", "heads": 8, "head_dim": 64, "q_len": 1024, "causal": true}' > %t.json

// RUN: attnc emit %t.json --target sm_90a --stage attn --backward | attnc-opt --lower-to-nv > %t.replayed
// RUN: attnc emit %t.json --target sm_90a --stage nv --backward | attnc-opt | diff - %t.replayed

// RUN: attnc emit %t.json --target sm_80 --stage tile | attnc-opt --lower-to-nv > %t.replayed
// RUN: attnc emit %t.json --target sm_80 --stage nv | attnc-opt | diff - %t.replayed

// RUN: attnc emit %t.json --target cpu --stage attn | attnc-opt --lower-to-lowered > %t.replayed
// RUN: attnc emit %t.json --target cpu --stage vector | attnc-opt | diff - %t.replayed

// RUN: attnc emit %t.json --target sm_80 --stage attn \
// RUN:   | attnc-opt --set=block_m=32,block_n=16 --lower-to-tile | FileCheck %s --check-prefix=OVERRIDE
// OVERRIDE: attn.settings = {block_m = 32 : i64, block_n = 16 : i64, {{.*}} sm = 80 {{.*}} stage = "tile"
// OVERRIDE: tile.dot {{.*}} -> tensor<32x16xf32>

// RUN: not attnc-opt %s --set=rows=32 --tile 2>&1 | FileCheck %s --check-prefix=KEY
// KEY: unknown setting or invalid value: rows = 32
// RUN: not attnc-opt %s --set=mma_kind=7 --tile 2>&1 | FileCheck %s --check-prefix=VALUE
// VALUE: unknown setting or invalid value: mma_kind = 7
