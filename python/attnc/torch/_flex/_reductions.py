"""Torch's reductions, unrolled over the elements of a small vector.

A rule takes the builder, the result's dtype and the elements.
"""

from collections.abc import Callable, Sequence

import torch

from attnc.torch._flex._expression import ExpressionBuilder, Scalar

Elements = Sequence[Scalar]


def _reduce_pairwise(builder: ExpressionBuilder, form: str, terms: list[str]) -> str:
    """A balanced tree stays far below the limit on nesting."""
    while len(terms) > 1:
        pairs = [
            builder.bind_text(form.format(terms[n], terms[n + 1]))
            for n in range(0, len(terms) - 1, 2)
        ]
        terms = pairs + terms[2 * len(pairs) :]
    return terms[0]


def make_reduction_rule(form: str, bool_form: str) -> Callable[..., Scalar]:
    def rule(builder: ExpressionBuilder, dtype: torch.dtype, elements: Elements) -> Scalar:
        terms = [builder.cast(x, dtype).text for x in elements]
        if dtype == torch.bool:
            return Scalar(_reduce_pairwise(builder, bool_form, terms), dtype)
        return builder.bind_narrowed(_reduce_pairwise(builder, form, terms), dtype)

    return rule


def reduce_mean(builder: ExpressionBuilder, dtype: torch.dtype, elements: Elements) -> Scalar:
    if not dtype.is_floating_point:
        builder.reject(f"the operation mean on {dtype}")
    total = _reduce_pairwise(builder, "{0} + {1}", [builder.cast(x, dtype).text for x in elements])
    return builder.bind_narrowed(f"{total} / {len(elements)}", dtype)


def reduce_dot(builder: ExpressionBuilder, dtype: torch.dtype, elements: Elements) -> Scalar:
    """`elements` has those of the first vector, then those of the second."""
    count = len(elements) // 2
    products = [f"{elements[n].text} * {elements[count + n].text}" for n in range(count)]
    return builder.bind_narrowed(_reduce_pairwise(builder, "{0} + {1}", products), dtype)


def reduce_extreme(
    builder: ExpressionBuilder, dtype: torch.dtype, elements: Elements, function: str
) -> Scalar:
    """`function` is "min" or "max"."""
    form = function + "({0}, {1})"
    if not dtype.is_floating_point:
        bool_form = "{0} & {1}" if function == "min" else "{0} | {1}"
        return make_reduction_rule(form, bool_form)(builder, dtype, elements)
    extreme = _reduce_pairwise(builder, form, [x.text for x in elements])
    # Torch divides the gradient evenly among ties. Adding their mean difference, 0, does the same.
    differences = [builder.bind_text(f"{x.text} - {extreme}") for x in elements]
    total = _reduce_pairwise(builder, "{0} + {1}", [f"({x} == 0 ? {x} : 0)" for x in differences])
    tie_count = _reduce_pairwise(builder, "{0} + {1}", [f"({x} == 0)" for x in differences])
    return builder.bind(f"{extreme} + {total} / max({tie_count}, 1)", dtype)
