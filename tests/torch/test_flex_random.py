"""Random `score_mod` and `mask_mod` functions must have the values that they have in eager torch.

They use only documented operations, so none may be rejected.
"""

import os

import pytest
import torch
from random_modifiers import (
    BATCH,
    HEAD_COUNT,
    KV_LEN,
    Q_LEN,
    RandomModifiers,
    encode,
    evaluate_eagerly,
)
from support import launching

from attnc.torch import flex_attention

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:There is a performance drop")]

SEEDS = range(*map(int, os.environ.get("ATTNC_TEST_FLEX_SEEDS", "0:40").split(":")))


def select_by_head(h, values):
    result = values[0]
    for head, value in enumerate(values[1:], 1):
        result = torch.where(h == head, value, result)
    return result


@pytest.mark.parametrize("seed", SEEDS)
def test_random_modifiers_match_eager_torch(seed):
    dtype = torch.float64 if seed % 6 == 0 else torch.float32
    # Small integers make the scores exact, and with v = I the output is the weights.
    q, k = (torch.randint(-3, 4, (BATCH, HEAD_COUNT, n, 4)).to(dtype) for n in (Q_LEN, KV_LEN))
    v = torch.eye(KV_LEN, dtype=dtype).expand(BATCH, HEAD_COUNT, -1, -1)
    scores = q @ k.mT / 8
    modifiers = RandomModifiers(seed, scores)
    score_programs = [modifiers.draw_program(reads_score=True) for _ in range(HEAD_COUNT)]
    # A mask takes several times as long to compile as a score, so only some seeds have one.
    mask_programs = [modifiers.draw_program(reads_score=False) for _ in range(2 * (seed % 4 == 1))]

    def score_mod(s, b, h, i, j):
        return select_by_head(h, [encode(x.function(s, b, h, i, j)) for x in score_programs])

    def mask_mod(b, h, i, j):
        values = [x.function(None, b, h, i, j) * 1 for x in mask_programs]
        return select_by_head(h % 2, [(x > 0) ^ (x % 2 < 1) for x in values]) | (i % 2 == 0)

    options = {"mask_mod": mask_mod if mask_programs else None, "scale": 1 / 8, "return_lse": True}
    with launching(1):
        weights, lse = flex_attention(q, k, v, score_mod, **options)
    actual = weights.double().log() + lse[..., None]
    expected = evaluate_eagerly(score_mod, scores)
    is_kept = torch.ones_like(scores, dtype=torch.bool)
    if mask_programs:
        is_kept = evaluate_eagerly(lambda s, *position: mask_mod(*position), scores)
    assert torch.equal(weights != 0, is_kept), "\n".join(x.source for x in mask_programs)
    for head, program in enumerate(score_programs):
        errors = (actual[:, head] - expected[:, head])[is_kept[:, head]].abs()
        assert errors.max() <= 1e-5 + program.relative_error / 8, program.source
