"""Finding a short sum of products of features that explains a quantity, such as 4096 + 8*n*n + 4*n*m.

Arrays make memory exactly such a sum, so the search must tell a true formula from chance after three or four tasks. It
minimises a description length: each term is charged for the choices that it takes to name it.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from operator import gt, mul
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuflow.models.arrays import Floats, Indices
from gpuflow.models.features import Encoding

#: Positions of the factors in a product. A negative one, ~position, divides. The empty product is the constant.
Term: TypeAlias = tuple[int, ...]

#: A relative error below this is exact: finer detail is not worth another term.
_EXACT = 1e-4
#: No error is stated more finely than this, so that an exact fit has a finite length.
_PRECISION = 1e-6
#: In nats, what a term is charged apart from its factors.
_TERM_COST = 0.5
#: The terms of a true formula may each gain little until the last of them is in, so this many may bring no gain.
_PATIENCE = 3
#: The most factors in a term: the four axes of a tensor, and the size of an element.
_MAX_DEGREE = 5
#: These bound the work of a search: the numbers whose products of three are all tried, and the latest rows.
_CUBIC_FEATURES, _SEARCH_ROWS = 7, 256


@dataclass(frozen=True, slots=True)
class Formula:
    terms: tuple[Term, ...]
    coefficients: tuple[float, ...]
    #: Negative terms must not carry a prediction below this.
    least: float
    #: Weights are capped here, so that a few tiny values do not rule the fit.
    small: float
    #: Its product with a row of terms has the square root of that row's leverage as its length.
    whitener: Floats
    #: Each column's largest value, if a term is negative. That only bends a curve, which must not fall beyond it.
    edges: tuple[float, ...] | None

    def value(self, row: list[float]) -> float:
        return max(self._sum(self._products(row)), self._at_edge(row))

    def value_and_leverage(self, row: list[float]) -> tuple[float, float]:
        products = self._products(row)
        value = max(self._sum(products), self._at_edge(row))
        whitened = self.whitener.dot(products)
        return value, float(whitened.dot(whitened)) / max(value, self.small) ** 2

    def _at_edge(self, row: list[float]) -> float:
        if self.edges is None or not any(map(gt, row, self.edges)):
            return 0.0
        return self._sum(self._products(list(map(min, row, self.edges))))

    def _products(self, row: list[float]) -> list[float]:
        products = []
        for term in self.terms:
            product = 1.0
            for factor in term:
                product *= row[factor] if factor >= 0 else 1 / (row[~factor] or math.nan)
            products.append(product if product == product else 0.0)
        return products

    def _sum(self, products: list[float]) -> float:
        return max(self.least, sum(map(mul, self.coefficients, products)))

    def positions(self) -> set[int]:
        return {max(factor, ~factor) for term in self.terms for factor in term}

    def describe(self, encoding: Encoding) -> str:
        def product(term: Term) -> str:
            above = "*".join(encoding.describe(factor) for factor in term if factor >= 0)
            return "/".join([above or "1", *(encoding.describe(~factor) for factor in term if factor < 0)])

        products = [product(term) for term in self.terms if term]
        return ", ".join(products[:2]) + (f" and {len(products) - 2} more" if len(products) > 2 else "")


def fit_formula(
    matrix: Floats, count_of_numbers: int, values: Floats, max_terms: int
) -> tuple[Formula, Floats, Floats]:
    """The formula, what it would have said of each row without that row, and each such row's leverage."""
    factors = _Factors(matrix, count_of_numbers)
    small = max(float(np.sort(values)[len(values) // 8]), float(values.mean()) * 1e-3, 1e-9)
    weights = 1 / np.maximum(values, small)
    for is_last in (False, True):
        terms = _TermSearch(factors, values, weights, max_terms).run()
        design = factors.products(terms)
        for _ in range(2):
            coefficients, whitener = _solve(design, values, weights)
            weights, trust = _robust_weights(values, coefficients @ design, small)
        if is_last or trust.min() > 0.2:
            break
    coefficients, whitener = _solve(design, values, weights)

    fitted = coefficients @ design
    leverages = np.minimum(np.square(whitener @ design * weights).sum(axis=0), 0.99)
    least = float(values.min()) / 2 if (coefficients < 0).any() else 0.0
    subtracts = any(term and coefficient < 0 for term, coefficient in zip(terms, coefficients, strict=True))
    edges = tuple(np.nan_to_num(matrix).max(axis=0).tolist()) if subtracts else None
    held_out = np.maximum(values - (values - fitted) / (1 - leverages), least)
    formula = Formula(tuple(terms), tuple(coefficients.tolist()), least, small, whitener, edges)
    return formula, held_out, leverages / (1 - leverages)


def _solve(design: Floats, values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    weighted = design * weights
    lengths = np.sqrt(np.square(weighted).sum(axis=1)) + 1e-300
    unit = weighted / lengths[:, None]
    whitener = np.linalg.inv(np.linalg.cholesky(unit @ unit.T + 1e-13 * np.eye(len(unit)))) / lengths
    return whitener.T @ (whitener @ (weighted @ (values * weights))), whitener


def _robust_weights(values: Floats, fitted: Floats, small: float) -> tuple[Floats, Floats]:
    """Weights for relative error, and the part of them that plays down outliers."""
    sizes = np.maximum(np.maximum(fitted, values / 2), small)
    errors = np.abs(values - fitted) / sizes
    typical = np.sort(errors)[len(errors) * 3 // 4] + _EXACT
    trust = 1 / np.sqrt(1 + np.square(errors / (3 * typical)))
    return trust / sizes, trust


class _Factors:
    """Every column that can be a factor of a term."""

    def __init__(self, matrix: Floats, count_of_numbers: int) -> None:
        columns = np.where(np.isnan(matrix), 0.0, matrix).T
        divisors = np.flatnonzero((columns[:count_of_numbers] > 0).all(axis=1))
        self.count_of_numbers = count_of_numbers
        self.names: list[int] = [*range(len(columns)), *(~divisors).tolist()]
        self.values = np.vstack([columns, 1 / columns[divisors]])
        self.row_of = {name: row for row, name in enumerate(self.names)}
        self.flags = range(count_of_numbers, len(columns))
        cost = math.log(1 + count_of_numbers) + 0.2
        flag_cost = math.log(1 + len(self.flags)) + 0.2
        self.costs = np.array([flag_cost if name in self.flags else cost + 2 * (name < 0) for name in self.names])

    def costs_after(self, term: Term) -> Floats:
        """Of each factor that could lengthen a term. A divisor needs another number above it."""
        has_number = any(0 <= factor < self.count_of_numbers for factor in term)
        barred = [name < 0 and (not has_number or ~name in term) for name in self.names]
        return np.where(barred, np.inf, self.costs)

    def products(self, terms: list[Term]) -> Floats:
        products = np.ones((len(terms), self.values.shape[1]))
        for product, term in zip(products, terms, strict=True):
            for factor in term:
                product *= self.values[self.row_of[factor]]
        return products

    def cost(self, term: Term) -> float:
        return _TERM_COST + sum(float(self.costs[self.row_of[factor]]) for factor in term)


class _TermPool(NamedTuple):
    terms: list[Term]
    columns: Floats
    costs: Floats


@cache
def _monomials(count_of_numbers: int) -> tuple[list[Term], Indices]:
    """All products of up to two numbers, and of three among the first few; and the same padded with -1."""
    terms = [
        term
        for degree, count in enumerate((0, count_of_numbers, count_of_numbers, min(count_of_numbers, _CUBIC_FEATURES)))
        for term in combinations_with_replacement(range(count), degree)
    ]
    return terms, np.array([(*term, -1, -1, -1)[:3] for term in terms]).T


class _TermSearch:
    """Adds the best term from a pool that grows round the chosen ones, and removes those no longer needed."""

    def __init__(self, factors: _Factors, values: Floats, weights: Floats, max_terms: int) -> None:
        self._factors = factors
        self._weights = weights[-_SEARCH_ROWS:]
        self._target = values[-_SEARCH_ROWS:] * self._weights
        self._values = factors.values[:, -_SEARCH_ROWS:]
        self._max_terms = min(max_terms, len(self._target) - 1)

    def run(self) -> list[Term]:
        if not self._factors.names or self._max_terms < 1:
            return [()]
        pool = self._monomials()
        # With very few rows, a formula without a constant may be all that they can confirm.
        found = [
            self._grow(pool, with_constant) for with_constant in ((True, False) if len(self._target) <= 4 else (True,))
        ]
        return min(found, key=lambda formula: formula[0])[1]

    def _monomials(self) -> _TermPool:
        count = self._factors.count_of_numbers
        terms, padded = _monomials(count)
        numbers = np.vstack([self._values[:count], np.ones_like(self._weights)])
        columns = (numbers * self._weights)[padded[0]] * numbers[padded[1]] * numbers[padded[2]]
        return _TermPool(terms, columns, _TERM_COST + np.append(self._factors.costs[:count], 0)[padded].sum(axis=0))

    def _grow(self, pool: _TermPool, with_constant: bool) -> tuple[float, list[Term]]:
        terms: list[Term] = []
        basis, residual = np.empty((0, len(self._target))), self._target
        term, column, cost = ((), self._weights, 0.0) if with_constant else self._best(pool, basis, residual)
        spent, shortest, kept = 0.0, math.inf, 0
        while cost < math.inf:
            direction = column - (basis @ column) @ basis
            direction /= math.sqrt(direction @ direction)
            basis, residual = np.vstack([basis, direction]), residual - (residual @ direction) * direction
            terms.append(term)
            spent += cost
            squares = float(residual @ residual)
            if (length := spent + float(self._length(squares, len(terms)))) < shortest:
                shortest, kept = length, len(terms)
            if len(terms) >= min(self._max_terms, kept + _PATIENCE) or squares < _EXACT**2:
                break
            if len(term) < _MAX_DEGREE:
                # A term that extends a chosen one takes fewer choices to name.
                pool = _TermPool(
                    pool.terms + [(*term, name) for name in self._factors.names],
                    np.vstack([pool.columns, self._values * column]),
                    np.concatenate([pool.costs, _TERM_COST + min(cost, 2) + self._factors.costs_after(term)]),
                )
            term, column, cost = self._best(pool, basis, residual)
        return self._prune(terms[:kept] or [()])

    def _best(self, pool: _TermPool, basis: Floats, residual: Floats) -> tuple[Term, Floats, float]:
        """The pool's best term, lengthened for as long as that pays. Its cost is infinite if none is new."""
        lengths = self._lengths_with(pool.columns, basis, residual) + pool.costs
        best = int(lengths.argmin())
        term, column, cost, length = pool.terms[best], pool.columns[best], float(pool.costs[best]), lengths[best]
        while len(term) < _MAX_DEGREE:
            longer = self._values * column
            lengths = self._lengths_with(longer, basis, residual) + cost + self._factors.costs_after(term)
            best = int(lengths.argmin())
            if lengths[best] >= length:
                break
            term, column, length = (*term, self._factors.names[best]), longer[best], lengths[best]
            cost += float(self._factors.costs[best])
        return term, column, cost if length < math.inf else math.inf

    def _length(self, squares: Floats | float, count_of_terms: int) -> Floats:
        """Nats needed to state the residuals."""
        freedom = max(1, len(self._target) - count_of_terms)
        lengths: Floats = 0.5 * freedom * np.log(np.maximum(squares, 0) / freedom + _PRECISION**2)
        return lengths

    def _lengths_with(self, candidates: Floats, basis: Floats, residual: Floats) -> Floats:
        whole = np.einsum("ij,ij->i", candidates, candidates)
        explained = candidates @ basis.T
        fresh = whole - np.einsum("ij,ij->i", explained, explained)
        overlap = candidates @ residual
        is_new = fresh > 1e-9 * whole
        squares = residual @ residual - overlap * overlap / np.where(is_new, fresh, np.inf)
        # Memory adds up, so a term that subtracts needs more evidence.
        lengths = self._length(squares, len(basis) + 1) + 2 * (overlap < 0)
        return np.where(is_new, lengths, np.inf)

    def _prune(self, terms: list[Term]) -> tuple[float, list[Term]]:
        while True:
            design = self._factors.products(terms)[:, -_SEARCH_ROWS:] * self._weights
            coefficients, whitener = _solve(design, self._target, np.ones_like(self._weights))
            squares = float(np.square(self._target - coefficients @ design).sum())
            costs = np.array([self._factors.cost(term) for term in terms])
            length = float(self._length(squares, len(terms)))
            without = squares + coefficients**2 / np.square(whitener).sum(axis=0)
            lengths = self._length(without, len(terms) - 1) - np.minimum(costs, 4)
            lengths[[not term for term in terms]] = np.inf  # the constant stays
            if len(terms) == 1 or lengths.min() >= length:
                return length + float(costs.sum()), terms
            terms = [term for position, term in enumerate(terms) if position != lengths.argmin()]
