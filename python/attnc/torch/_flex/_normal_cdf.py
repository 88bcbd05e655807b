"""The cumulative distribution function of the standard normal distribution, for `gelu`.

With z = |x| / sqrt(2) and t = 2 / (2 + z), the tail beyond |x| is t * exp(p(2 t - 1) - z^2), where
p is smooth on [-1, 1]. The coefficients are those of `mpmath.chebyfit` for p, from degree 0 up.
"""

import math

import torch

from attnc.torch._flex._expression import ExpressionBuilder

# The absolute errors of p are 1.5e-8 and 2e-16.
_FLOAT32_COEFFICIENTS = (
    -1.364941273, 0.6726432125, 0.04734394039, -0.04689478102, -0.009880431638, 0.008815156956,
    0.001795201494, -0.002303143465, -0.00022919226, 0.0005880716888, 8.50831661e-06,
    -9.246457796e-05,
)  # fmt: skip
_FLOAT64_COEFFICIENTS = (
    -1.3649412646166375, 0.6726432239776567, 0.047343306841863754, -0.046895610231160824,
    -0.00987268936410846, 0.00882493855611383, 0.0017589335075480397, -0.0023458124784660516,
    -0.0001462462885971825, 0.0006736785371369921, -9.373894209180262e-05, -0.00017430116360991256,
    7.141808767204543e-05, 3.1737328155349395e-05, -3.023780825572967e-05, 1.6080205095439494e-07,
    8.662494482986981e-06, -2.994294118363313e-06, -1.4094127307024207e-06, 1.3137199073509803e-06,
    -4.1484920834124593e-08, -3.086559820402206e-07, 7.746001345360312e-08, 3.675878538183882e-08,
    -1.2776506237493277e-08, -1.1141466421901909e-09,
)  # fmt: skip


def _build_polynomial(builder: ExpressionBuilder, coefficients: tuple[float, ...], x: str) -> str:
    """Estrin's scheme, whose nesting is shallower than Horner's."""
    terms = [f"({coefficient!r})" for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [f"({terms[n]} + {terms[n + 1]} * {x})" for n in range(0, len(terms) - 1, 2)]
        terms = pairs + terms[2 * len(pairs) :]
        x = builder.bind_text(f"{x} * {x}")
    return terms[0]


def build_normal_cdf(builder: ExpressionBuilder, x: str, dtype: torch.dtype) -> str:
    coefficients = _FLOAT64_COEFFICIENTS if dtype == torch.float64 else _FLOAT32_COEFFICIENTS
    # Unlike abs, this has a derivative of 1 at 0.
    z = builder.bind_text(f"({x} < 0 ? -{x} : {x}) * {math.sqrt(0.5)!r}")
    t = builder.bind_text(f"2 / (2 + {z})")
    polynomial = _build_polynomial(builder, coefficients, builder.bind_text(f"2 * {t} - 1"))
    tail = builder.bind_text(f"{t} * exp({polynomial} - {z} * {z})")
    return builder.bind_text(f"{x} < 0 ? {tail} : 1 - {tail}")
