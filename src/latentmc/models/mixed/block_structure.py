"""The ordering of the effects and the rows, and their partition into independent blocks.

The grouped term with the most levels is *inner*: its levels are independent given all other
effects, which are *outer*. Inner effects come first. Outer effects follow in block order, so that
their precision is a band matrix. Rows are sorted by *group*: the inner level or, if there is no
inner term, the block.
"""

from functools import cached_property

import numpy as np
from scipy import sparse

from latentmc.models.continuous import Grouping
from latentmc.models.mixed.covariance import CovarianceTerm, GroupedTerm
from latentmc.numerics import Array
from latentmc.numerics.sparse_rows import SparseRowMatrix
from latentmc.progress import exclude_from_timing
from latentmc.settings.errors import InputError

MAX_INNER_DIMENSION = 3  # in higher dimensions a lattice rule is no better than joint draws
MAX_COUPLED_EFFECT_COUNT = 3000
DENSE_BANDWIDTH_FRACTION = 0.4


class BlockStructure:
    """The index arrays that relate the rows, groups, blocks and effects of `terms`.

    Arrays with one entry per row follow `row_order`, the permutation that sorts the data rows.
    """

    def __init__(self, terms: list[CovarianceTerm]) -> None:
        candidates = [
            t for t in terms if isinstance(t, GroupedTerm) and t.dimension <= MAX_INNER_DIMENSION
        ]
        self.inner_term = inner = max(candidates, key=lambda term: len(term.levels), default=None)
        self.inner_dimension = inner.dimension if inner else 0
        self.inner_effect_count = len(inner.levels) * inner.dimension if inner else 0
        block_count, level_blocks = _find_block_count_and_level_blocks(terms)
        blocks = {term: level_blocks[term].repeat(term.dimension) for term in terms}
        outer = [term for term in terms if term is not inner]
        outer_blocks = np.concatenate([np.empty(0, dtype=int), *(blocks[term] for term in outer)])
        ranks = self.inner_effect_count + np.argsort(np.argsort(outer_blocks, kind="stable"))
        ends = np.cumsum([len(blocks[term]) for term in outer], dtype=int)
        # The indices of each term's effects in the latent vector, ordered by level.
        self.effect_indices = dict(zip(outer, np.split(ranks, ends), strict=False))
        if inner:
            self.effect_indices = {inner: np.arange(self.inner_effect_count)} | self.effect_indices
        self.effect_count = self.inner_effect_count + len(ranks)
        effect_blocks = np.empty(self.effect_count, dtype=int)
        for term, indices in self.effect_indices.items():
            effect_blocks[indices] = blocks[term]
        self.latent_blocks = Grouping(effect_blocks, block_count)
        self.outer_blocks = Grouping(effect_blocks[self.inner_effect_count :], block_count)

        row_blocks = level_blocks[terms[0]][terms[0].codes]
        groups = inner.codes if inner else row_blocks
        self.row_order = np.argsort(groups, kind="stable")
        self.group_starts = np.append(0, np.bincount(groups).cumsum())
        self.row_blocks = Grouping(row_blocks[self.row_order], block_count)
        self.group_blocks = Grouping(
            self.row_blocks.group_indices[self.group_starts[:-1]], block_count
        )
        codes = {term: term.codes[self.row_order] for term in terms}
        columns = [i.reshape(-1, t.dimension)[codes[t]] for t, i in self.effect_indices.items()]
        self.row_effect_indices = np.ascontiguousarray(np.hstack(columns))
        self.z_by_term = {term: term.z[self.row_order] for term in self.effect_indices}
        self.row_groups = Grouping(groups[self.row_order], len(self.group_starts) - 1)
        self.inner_z = self.z_by_term[inner] if inner else np.empty((len(groups), 0))
        self.row_outer_indices = (
            self.row_effect_indices[:, self.inner_dimension :] - self.inner_effect_count
        )
        self.bandwidth = self._compute_outer_precision_bandwidth(outer)
        if (
            len(ranks) * self.bandwidth**2 > MAX_COUPLED_EFFECT_COUNT**3
            or len(ranks) * self.bandwidth > 5e7
        ):
            raise InputError(
                f"couples {self.bandwidth + 1:,} of the {len(ranks):,} effects of "
                f"{', '.join(term.label for term in outer)}; the limit is "
                f"{MAX_COUPLED_EFFECT_COUNT:,} for a single block, and lower for several blocks"
            )
        # At full bandwidth, band storage is also a dense matrix, which is much faster to solve.
        self.is_dense = bool(self.bandwidth > DENSE_BANDWIDTH_FRACTION * len(ranks))
        self.bandwidth = len(ranks) if self.is_dense else self.bandwidth
        self.group_outer_pattern = self._build_csr_outer_indices_by_group()
        self._terms = terms
        self.has_only_scalar_terms = all(
            isinstance(term, GroupedTerm) and term.dimension == 1 for term in terms
        )

    def _build_csr_outer_indices_by_group(self) -> tuple[Array, Array, Array]:
        """Return the sorted outer effect indices of each group, in compressed sparse row form.

        The arrays are the concatenated indices, each group's start offset in them, and the index
        within its group's list of each entry of `row_outer_indices`.
        """
        size = max(len(self.outer_blocks.group_indices), 1)
        groups = self.row_groups.group_indices[:, None]
        pairs, inverse = np.unique(groups * size + self.row_outer_indices, return_inverse=True)
        starts = np.searchsorted(pairs, np.arange(len(self.group_starts)) * size)
        return pairs % size, starts, inverse.reshape(self.row_outer_indices.shape) - starts[groups]

    def _compute_outer_precision_bandwidth(self, outer_terms: list[CovarianceTerm]) -> int:
        """Return the bandwidth of the outer precision after the inner effects are eliminated."""
        if not outer_terms:
            return 0
        low, high = self.row_outer_indices.min(axis=1), self.row_outer_indices.max(axis=1)
        if self.inner_term:
            starts = self.group_starts[:-1]
            low, high = np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
        prior_bandwidths = (
            np.ptp(self.effect_indices[term][term.dependent_level_pairs], axis=0).max(initial=0)
            for term in outer_terms
        )
        return int(max((high - low).max(), *prior_bandwidths))

    @cached_property
    def block_term_grouping(self) -> Grouping:
        """The grouping of the effects by (block, term), with the term varying fastest."""
        indices = self.latent_blocks.group_indices * len(self._terms)
        for term_index, term in enumerate(self._terms):
            indices[self.effect_indices[term]] += term_index
        return Grouping(indices, self.latent_blocks.count * len(self._terms))

    @cached_property
    def stacked_z(self) -> Array:
        """The covariates that multiply the effects at `row_effect_indices`."""
        return np.ascontiguousarray(np.hstack(list(self.z_by_term.values())))

    @cached_property
    def outer_z(self) -> SparseRowMatrix:
        """The matrix that maps the outer effects u to linear predictors."""
        z = self.stacked_z[:, self.inner_dimension :].copy()
        return SparseRowMatrix(self.row_outer_indices, z, len(self.outer_blocks.group_indices))

    @cached_property
    def scale_column_and_value_indices(self) -> tuple[Array, Array]:
        """The column indices and the value indices of the block diagonal Λ, with a row per effect.

        Value indices refer to the terms' flattened and concatenated scale matrices. Rows of a term
        of lower dimension are padded with the value index −1, at which the caller puts a 0.
        """
        max_dimension, offset = max(term.dimension for term in self.effect_indices), 0
        columns = np.arange(self.effect_count)[:, None].repeat(max_dimension, axis=1)
        entries = np.full(columns.shape, -1)
        for term, indices in self.effect_indices.items():
            levels, dimension = indices.reshape(-1, term.dimension), term.dimension
            columns[levels, :dimension] = levels[:, None, :]
            entries[levels, :dimension] = offset + np.arange(dimension**2).reshape(
                dimension, dimension
            )
            offset += dimension**2
        return columns, entries


def _find_block_count_and_level_blocks(
    terms: list[CovarianceTerm],
) -> tuple[int, dict[CovarianceTerm, Array]]:
    """Return the block count, and the block index of each level of each of `terms`.

    A block is a connected component of the graph in which rows and priors link levels.
    """
    if len(terms) == 1 and isinstance(terms[0], GroupedTerm):
        return len(terms[0].levels), {terms[0]: np.arange(len(terms[0].levels))}
    with exclude_from_timing():
        from scipy.sparse.csgraph import connected_components

    offsets = np.cumsum([0, *(len(term.levels) for term in terms)])
    edges = np.hstack(
        [
            np.hstack([[terms[0].codes, term.codes + offset], term.dependent_level_pairs + offset])
            for term, offset in zip(terms, offsets, strict=False)
        ]
    )
    graph = sparse.coo_array((np.ones(edges.shape[1], dtype=bool), edges), (offsets[-1],) * 2)
    block_count, blocks = connected_components(graph, directed=False)
    return block_count, dict(zip(terms, np.split(blocks.astype(int), offsets[1:]), strict=False))
