"""A parser for the subset of R's expression grammar that formulas use."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from latentmc.settings.errors import InputError

MAX_FORMULA_LENGTH = 20_000  # characters
MAX_TREE_DEPTH = 250  # a sum of k terms is k deep
COMPARISON_OPERATORS = ("==", "!=", "<", "<=", ">", ">=")
# From R's ?Syntax. A higher value binds more tightly.
BINARY_PRECEDENCE = {
    "~": 1, "|": 2, "||": 2, "&": 3, "+": 6, "-": 6, "*": 7, "/": 7, ":": 9, "^": 11,
    **dict.fromkeys(COMPARISON_OPERATORS, 5), "%%": 8, "%/%": 8, "%in%": 8,
}  # fmt: skip
UNARY_PRECEDENCE = {"!": 4, "+": 10, "-": 10}
UNSPACED_OPERATORS = ("/", ":", "^", "%%", "%/%")  # as R prints them
RESERVED_CONSTANTS = {"TRUE", "FALSE", "NA", "Inf"}

_IDENTIFIER_PATTERN = r"(?:[^\W\d]|\.)[\w.]*"
_TOKEN_PATTERN = re.compile(
    rf"""\s*(?:
      (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?)
    | (?P<name>`[^`]+`|{_IDENTIFIER_PATTERN})
    | (?P<text>"[^"\\]*"|'[^'\\]*')
    | (?P<sign>%[^%\s]*%|<-|&&|\*\*|\|\||[=!<>]=|\S)
    )""",
    re.VERBOSE,
)

NodeKind = Literal["number", "name", "text", "constant", "sign", "call", "brackets"]


@dataclass(frozen=True)
class SyntaxNode:
    """A leaf, an operator with its operands, or a call. Nodes are equal if their `code` is."""

    kind: NodeKind = field(compare=False)
    token: str = field(compare=False)  # the name, the literal, the operator or the function
    code: str
    arguments: tuple[SyntaxNode, ...] = field(default=(), compare=False, repr=False)
    keywords: tuple[str, ...] = field(default=(), compare=False)  # "" for an unnamed argument
    depth: int = field(default=1, compare=False)

    def __str__(self) -> str:
        return self.code.replace("`", "")

    def is_operator(self, *operators: str) -> bool:
        return self.kind == "sign" and self.token in operators

    def is_call(self, *functions: str) -> bool:
        return self.kind == "call" and self.token in functions

    @property
    def unbracketed(self) -> SyntaxNode:
        return self.arguments[0].unbracketed if self.kind == "brackets" else self

    def iter_nodes(self) -> Iterator[SyntaxNode]:
        """Yield this node and its descendants in pre-order."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += node.arguments[::-1]


def make_name_node(token: str) -> SyntaxNode:
    """Return the node for the variable `token`, in backticks unless it is a valid identifier."""
    is_identifier = re.fullmatch(_IDENTIFIER_PATTERN, token) and token not in RESERVED_CONSTANTS
    return SyntaxNode("name", token, token if is_identifier else f"`{token}`")


def parse_syntax_tree(text: str) -> SyntaxNode:
    """Parse `text` and return the root node.

    >>> print(parse_syntax_tree("y~-x**2+log( z,base=2)"))
    y ~ -x^2 + log(z, base = 2)
    """
    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(f"is longer than {MAX_FORMULA_LENGTH:,} characters, which is the limit")
    parser = _Parser(text)
    tree = parser.parse_expression(0, 1)
    if parser.tokens:
        raise parser.make_unexpected_token_error()
    return tree


def _make_parent_node(
    kind: NodeKind, token: str, code: str, *children: SyntaxNode, keywords: tuple[str, ...] = ()
) -> SyntaxNode:
    depth = _validate_depth(1 + max((node.depth for node in children), default=0))
    return SyntaxNode(kind, token, code, children, keywords, depth)


def _validate_depth(depth: int) -> int:
    if depth > MAX_TREE_DEPTH:
        raise InputError(
            f"has over {MAX_TREE_DEPTH} terms or brackets in a row, which is the limit"
        )
    return depth


class _Parser:
    """A precedence-climbing parser. `tokens` is a stack of (kind, token), the next one last."""

    def __init__(self, text: str) -> None:
        tokens = [(str(m.lastgroup), m[0].strip()) for m in _TOKEN_PATTERN.finditer(text.rstrip())]
        self.tokens = [(kind, "^" if token == "**" else token) for kind, token in tokens[::-1]]

    @property
    def next_operator(self) -> str:
        return self.tokens[-1][1] if self.tokens and self.tokens[-1][0] == "sign" else ""

    def consume_operator_if_next(self, operator: str) -> bool:
        """Consume the next token if it is `operator`, and return whether it was."""
        if matches := self.next_operator == operator:
            self.tokens.pop()
        return matches

    def parse_expression(self, outer_precedence: int, depth: int) -> SyntaxNode:
        """Parse an expression whose binary operators have precedence above `outer_precedence`."""
        left = self.parse_operand(_validate_depth(depth))
        while BINARY_PRECEDENCE.get(operator := self.next_operator, 0) > outer_precedence:
            self.tokens.pop()
            if operator in COMPARISON_OPERATORS and left.is_operator(*COMPARISON_OPERATORS):
                raise InputError("chains two comparisons; join them with &, as in 1 < x & x < 2")
            # ^ is right-associative.
            right = self.parse_expression(
                BINARY_PRECEDENCE[operator] - (operator == "^"), depth + 1
            )
            separator = operator if operator in UNSPACED_OPERATORS else f" {operator} "
            left = _make_parent_node(
                "sign", operator, left.code + separator + right.code, left, right
            )
        return left

    def parse_operand(self, depth: int) -> SyntaxNode:
        if (operator := self.next_operator) in UNARY_PRECEDENCE:
            self.tokens.pop()
            inner = self.parse_expression(UNARY_PRECEDENCE[operator], depth + 1)
            return _make_parent_node("sign", operator, operator + inner.code, inner)
        if self.consume_operator_if_next("("):
            inner = self.parse_expression(0, depth + 1)
            self.consume_closing_bracket()
            return _make_parent_node("brackets", "(", f"({inner.code})", inner)
        if operator or not self.tokens:
            raise self.make_unexpected_token_error()
        kind, token = self.tokens.pop()
        if kind == "number":
            return SyntaxNode("number", token.removesuffix("L"), token)
        if kind == "text":
            return SyntaxNode("text", token[1:-1], f'"{token[1:-1]}"')
        if self.consume_operator_if_next("("):
            return self.parse_call(token, depth)
        return (
            SyntaxNode("constant", token, token)
            if token in RESERVED_CONSTANTS
            else make_name_node(token.strip("`").strip())
        )

    def parse_call(self, function: str, depth: int) -> SyntaxNode:
        keywords: list[str] = []
        arguments: list[SyntaxNode] = []
        while self.next_operator != ")" and (not arguments or self.consume_operator_if_next(",")):
            named = len(self.tokens) > 1 and self.tokens[-2] == ("sign", "=")
            keywords.append(self.tokens[-1][1] if named else "")
            if named:
                del self.tokens[-2:]
            arguments.append(self.parse_expression(BINARY_PRECEDENCE["~"], depth + 1))
        self.consume_closing_bracket()
        pairs = zip(keywords, arguments, strict=True)
        argument_code = ", ".join(
            f"{key} = {node.code}" if key else node.code for key, node in pairs
        )
        code = f"{function}({argument_code})"
        return _make_parent_node("call", function, code, *arguments, keywords=tuple(keywords))

    def consume_closing_bracket(self) -> None:
        if not self.consume_operator_if_next(")"):
            raise (
                self.make_unexpected_token_error()
                if self.tokens
                else InputError("has unbalanced brackets")
            )

    def make_unexpected_token_error(self) -> InputError:
        if not self.tokens:
            return InputError("ends where a term should follow")
        kind, token = self.tokens[-1]
        if kind != "sign":
            hint = "put a name with spaces in `backticks`"
            return InputError(f"has no operator before {token}; {hint}")
        if token in "\"'`":
            return InputError(f"has a {token} that is not closed, or a backslash inside it")
        if token in BINARY_PRECEDENCE or token in "(),!":
            return InputError(f"has a {token} out of place, or unbalanced brackets")
        hint = {"=": "a comparison is written ==", "<-": "write x < -1 with a space"}.get(
            token, "put a name with such characters in `backticks`"
        )
        return InputError(
            f"cannot contain {token}; {hint}. The operators are {' '.join(BINARY_PRECEDENCE)} !"
        )
