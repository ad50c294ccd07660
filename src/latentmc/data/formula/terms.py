"""Expansion of a formula into its response and its fixed, random and structured terms.

The algebra is Wilkinson and Rogers's (1973), as R's ?formula states it. A term is a set of
variables, and a variable is a column or any expression that the algebra does not expand.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from latentmc.data.formula.functions import NAMED_CONSTANTS, validate_and_list_variable_names
from latentmc.data.formula.syntax import SyntaxNode, make_name_node, parse_syntax_tree
from latentmc.settings.errors import InputError

EXAMPLE_FORMULA = "y ~ x + (1|group)"
MAX_TERM_COUNT = 2000  # before terms are removed with -
DOT_NODE = make_name_node(".")
SPECIAL_CALLS = ("offset", "ar1", "spatial")
PRODUCT_OPERATORS = (":", "*", "/", "^", "%in%")

VariableSet = frozenset[SyntaxNode]


class LinearPredictorTerms(NamedTuple):
    """The terms of one linear predictor, main effects first."""

    has_intercept: bool
    terms: list[tuple[SyntaxNode, ...]]  # each with its variables in the formula's order
    variables: list[SyntaxNode]  # also of removed terms, whose incomplete rows R drops too
    notes: list[str]


class RandomTermSpec(NamedTuple):
    """A term (effects | factors), with one group for each combination of `factors`."""

    effects: LinearPredictorTerms
    factors: tuple[SyntaxNode, ...]
    is_correlated: bool


class StructuredTermSpec(NamedTuple):
    """ar1(time | series) or spatial(coordinates)."""

    node: SyntaxNode
    positions: tuple[SyntaxNode, ...]
    series: tuple[SyntaxNode, ...] = ()


class RightHandSide(NamedTuple):
    fixed: LinearPredictorTerms
    random: list[RandomTermSpec]
    offsets: list[SyntaxNode]
    structured: list[StructuredTermSpec]


class Formula:
    """A parsed formula with validated functions and operators, not yet bound to data."""

    def __init__(self, text: str) -> None:
        tree = parse_syntax_tree(text) if text.count("~") and text.strip()[0] != "~" else None
        if tree is None or sum(node.is_operator("~") for node in tree.iter_nodes()) != 1:
            raise InputError(f"needs a response, one ~ and terms, as in {EXAMPLE_FORMULA}")
        if not tree.is_operator("~"):
            raise InputError(f"has its ~ inside brackets; write it as in {EXAMPLE_FORMULA}")
        left, self._right_node = tree.arguments[0].unbracketed, tree.arguments[1]
        self.response = left.arguments if left.is_call("cbind") else (left,)
        if left.is_call("cbind") and len(self.response) != 2:
            raise InputError("cbind takes the successes and the failures")
        self.has_dot = DOT_NODE in self._right_node.iter_nodes()
        right = self.expand_right_hand_side()
        if self.response in right.fixed.terms:
            raise InputError(f"has its response {left} among the terms too")
        self.response_columns = list_referenced_columns(self.response)
        self.predictor_columns = list_referenced_columns(
            [*list_non_grouping_variables(right), *list_grouping_variables(right)]
        )
        self.columns = list(dict.fromkeys(self.response_columns + self.predictor_columns))

    def expand_right_hand_side(
        self, dot_columns: Sequence[str] = (), aliases: Mapping[str, str] = {}
    ) -> RightHandSide:
        """Expand the right-hand side into terms, with `.` replaced by `dot_columns`.

        `aliases` maps each spelling of a column's name to its canonical spelling.
        """
        expander = _TermExpander([make_name_node(column) for column in dot_columns], aliases)
        right_side = RightHandSide(expander.expand_linear_predictor(self._right_node), [], [], [])
        for node in expander.special_nodes:
            if node.is_call("offset"):
                right_side.offsets.extend(_get_positional_arguments(node, 1))
            elif node.is_call("spatial"):
                right_side.structured.append(
                    StructuredTermSpec(node, _get_positional_arguments(node, 3))
                )
            elif node.is_call("ar1"):
                right_side.structured.append(_parse_ar1_term(node))
            else:
                right_side.random.extend(_parse_random_terms(node, aliases))
        return right_side


parse_formula = lru_cache(maxsize=64)(Formula)


def list_non_grouping_variables(right_side: RightHandSide) -> list[SyntaxNode]:
    """Return the variables of `right_side` that are covariates, offsets or positions."""
    slopes = (node for term in right_side.random for node in term.effects.variables)
    positions = (node for term in right_side.structured for node in term.positions)
    return list(
        dict.fromkeys([*right_side.fixed.variables, *right_side.offsets, *slopes, *positions])
    )


def list_grouping_variables(right_side: RightHandSide) -> list[SyntaxNode]:
    """Return the variables of `right_side` that label groups or series."""
    groups = [
        *(term.factors for term in right_side.random),
        *(term.series for term in right_side.structured),
    ]
    return list(dict.fromkeys(node for factors in groups for node in factors))


def list_referenced_columns(variables: Iterable[SyntaxNode]) -> list[str]:
    """Return the columns that `variables` require, omitting pi, T and F inside expressions.

    Those three names are constants unless the data have a column of exactly that name.
    """
    names = []
    for variable in variables:
        inner = [
            name
            for name in validate_and_list_variable_names(variable)
            if name not in NAMED_CONSTANTS
        ]
        names += [variable.token] if variable.kind == "name" else inner
    return list(dict.fromkeys(names))


def _get_positional_arguments(call: SyntaxNode, max_count: int) -> tuple[SyntaxNode, ...]:
    if any(call.keywords) or not 1 <= len(call.arguments) <= max_count:
        expected = "one column" if max_count == 1 else f"1 to {max_count} columns"
        raise InputError(f"cannot read {call}; {call.token} takes {expected} and no option")
    return call.arguments


def _parse_ar1_term(call: SyntaxNode) -> StructuredTermSpec:
    argument = call.arguments[0] if len(call.arguments) == 1 and not any(call.keywords) else call
    time, *series = argument.arguments if argument.is_operator("|") else (argument,)
    nested = _expand_nested_groupings(series[0]) if series else [()]
    if time is call or time.is_operator("+") or time.is_call("factor") or len(nested) > 1:
        raise InputError(f"cannot read {call}; write ar1(time) or ar1(time|series)")
    return StructuredTermSpec(call, (time,), nested[0])


def _parse_random_terms(bar: SyntaxNode, aliases: Mapping[str, str]) -> list[RandomTermSpec]:
    expander = _TermExpander(None, aliases)
    effects = expander.expand_linear_predictor(bar.arguments[0])
    if expander.special_nodes:
        raise InputError(f"cannot read ({bar}); {expander.special_nodes[0]} is added on its own")
    return [
        RandomTermSpec(effects, factors, bar.token == "|")
        for factors in _expand_nested_groupings(bar.arguments[1])
    ]


def _expand_nested_groupings(node: SyntaxNode) -> list[tuple[SyntaxNode, ...]]:
    """Return the factors of each grouping in `node`: a/b gives [(a,), (a, b)]."""
    node = node.unbracketed
    if node.is_operator("/", ":"):
        outer, inner = map(_expand_nested_groupings, node.arguments)
        if node.token == "/":
            return [*outer, *(outer[-1] + factors for factors in inner)]
        if len(outer) == len(inner) == 1:
            return [outer[0] + inner[0]]
    if node.kind not in ("name", "call") or node == DOT_NODE:
        raise InputError(f"cannot group by {node}; groups are written g, a:b or a/b")
    return [(unwrap_factor_call(node),)]


def unwrap_factor_call(node: SyntaxNode) -> SyntaxNode:
    """Return g if `node` is factor(g), as.factor(g) or C(g), and otherwise `node`."""
    is_wrapper = node.is_call("factor", "as.factor", "C") and len(node.arguments) == 1
    return node.arguments[0] if is_wrapper and node.arguments[0].kind == "name" else node


def _remove_duplicate_terms(terms: Iterable[VariableSet]) -> list[VariableSet]:
    unique_terms: dict[VariableSet, None] = {}
    for term in terms:
        unique_terms[term] = None
        if len(unique_terms) > MAX_TERM_COUNT:
            raise InputError(f"expands to over {MAX_TERM_COUNT:,} terms, which is the limit")
    return list(unique_terms)


def _build_pairwise_interactions(
    left: list[VariableSet], right: list[VariableSet]
) -> list[VariableSet]:
    return _remove_duplicate_terms(a | b for a in left for b in right)


class _TermExpander:
    """An expander of one linear predictor. Terms other than fixed effects go to `special_nodes`."""

    def __init__(self, dot_variables: list[SyntaxNode] | None, aliases: Mapping[str, str]) -> None:
        self.dot_variables, self.column_aliases = dot_variables, aliases
        self.has_intercept = True
        self.variable_order: dict[SyntaxNode, int] = {}
        self.special_nodes: list[SyntaxNode] = []
        self.notes: list[str] = []

    def expand_linear_predictor(self, node: SyntaxNode) -> LinearPredictorTerms:
        terms = sorted(self.expand_sum(node, adding=True), key=len)
        ordered = [tuple(sorted(term, key=self.variable_order.__getitem__)) for term in terms]
        return LinearPredictorTerms(
            self.has_intercept, ordered, list(self.variable_order), self.notes
        )

    def expand_sum(
        self, node: SyntaxNode, adding: bool, parent: SyntaxNode | None = None
    ) -> list[VariableSet]:
        """Return the terms of the sum `node`.

        `adding` is false if the sum is subtracted. `parent` is the enclosing product, if any.
        """
        bracketed, node = node.kind == "brackets", node.unbracketed
        if node.is_operator("+", "-"):
            first = self.expand_sum(node.arguments[0], adding, parent) if node.arguments[1:] else []
            last = self.expand_sum(node.arguments[-1], adding == (node.token == "+"), parent)
            if node.token == "+":
                return _remove_duplicate_terms(first + last)
            return [term for term in first if term not in last]
        if node.is_operator(*PRODUCT_OPERATORS):
            return self.expand_product(node, adding)
        if node.is_operator("|", "||") and not bracketed:
            raise InputError(f"cannot read {node}; a random term looks like (1 + x|group)")
        if node.is_operator("|", "||") or node.is_call(*SPECIAL_CALLS):
            if parent or not adding:
                raise InputError(f"cannot read {parent or node}; such a term is added on its own")
            self.special_nodes += [] if node in self.special_nodes else [node]
            return []
        if node.kind == "number" and float(node.token) in (0, 1) and not parent:
            self.has_intercept = adding == (float(node.token) == 1)
            return []
        if node.kind not in ("name", "call") and not (node.kind == "sign" and bracketed):
            raise InputError(f"cannot read {parent or node} as terms; arithmetic goes inside I(…)")
        if node == DOT_NODE and self.dot_variables is None:
            raise InputError("has a dot inside a random term; name its columns")
        return [
            self.register_and_make_main_effect(variable)
            for variable in (self.dot_variables or [] if node == DOT_NODE else [node])
        ]

    def register_and_make_main_effect(self, node: SyntaxNode) -> VariableSet:
        """Record the order of first appearance of `node`, and return its main-effect term."""
        if node.kind == "name":
            node = make_name_node(self.column_aliases.get(node.token, node.token))
        self.variable_order.setdefault(node, len(self.variable_order))
        return frozenset([node])

    def expand_product(self, node: SyntaxNode, adding: bool) -> list[VariableSet]:
        left = self.expand_sum(node.arguments[0], adding, node)
        if node.token == "^":
            power = node.arguments[1]
            if power.kind != "number" or float(power.token) % 1 != 0 or float(power.token) < 1:
                raise InputError(f"cannot read {node} as terms; a power goes inside I(…)")
            if len(left) == 1:
                self.notes.append(f"as in R, {node} is no power; for that write I({node})")
            terms = left
            for _ in range(1, int(min(float(power.token), len(left)))):
                terms = _build_pairwise_interactions(left, terms)
            return terms
        right = self.expand_sum(node.arguments[1], adding, node)
        if node.token == ":":
            return _build_pairwise_interactions(left, right)
        if node.token == "*":
            return _remove_duplicate_terms(left + right + _build_pairwise_interactions(left, right))
        if node.token == "/":
            return _remove_duplicate_terms(
                left + _build_pairwise_interactions([frozenset().union(*left)], right)
            )
        return _build_pairwise_interactions(left, [frozenset().union(*right)])
