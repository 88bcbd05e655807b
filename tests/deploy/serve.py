"""Calls a causal spec in the ways that users do, and checks each result against the reference.

Usage: serve.py DEVICE DTYPE HEAD_DIM [backward]. Prints attnc's counts.
"""

import json
import sys

import numpy as np
from devices import DEVICES
from harness import BSHD, Layout, check, normal, random_inputs
from training import check_step, random_d_lse, random_d_out

import attnc

device, dtype, dim = DEVICES[sys.argv[1]](), sys.argv[2], int(sys.argv[3])
rng = np.random.default_rng(0)
SPEC = {"causal": True, "align": "bottom_right"}


def inputs(q_len, kv_len):
    return random_inputs(rng, dtype, 2, 2, q_len, dim, kv_heads=1, kv_len=kv_len)


def cases():
    for lengths in (1, 1), (1, 300), (3, 50), (0, 5), (5, 0), (40, 77), (270, 130):
        yield inputs(*lengths)
    for layout in BSHD, Layout(offset=1), Layout(steps=(1, 1, 1, 2)):
        yield tuple(map(layout, inputs(33, 35)))
    yield tuple(normal(rng, (2, 19, 3, 2, dim), dtype).transpose(2, 0, 3, 1, 4))


for q, k, v in cases():
    check(device, q, k, v, **SPEC)
check(device, *inputs(9, 20))
attnc.attention(*map(device.put, inputs(9, 9)), causal=True, return_lse=True)

if "backward" in sys.argv:
    for q, k, v in cases():
        check_step(device, q, k, v, None, random_d_out(rng, q, v), **SPEC)
    q, k, v = inputs(21, 30)
    d_out = random_d_out(rng, q, v)
    for wrt in "q", "k", "v", "qv":
        check_step(device, q, k, v, None, d_out, wrt=list(wrt), **SPEC)
    check_step(device, q, k, v, None, d_out, random_d_lse(rng, q), deterministic=True, **SPEC)
    check_step(device, q, k, v, None, np.broadcast_to(d_out[:1, :1, :1, :1], d_out.shape), **SPEC)

print(json.dumps(attnc.stats()))
