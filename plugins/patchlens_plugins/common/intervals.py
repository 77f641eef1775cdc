"""The SQL of summaries whose errors count related examples once.

Examples with one `problem`, or with the same prompt, form a cluster. The variance of a mean is a jackknife's: the sum
of the squared moves of the mean as one of G clusters at a time is left out, times (G - 1) / G. For clusters of one
size, that is the usual formula, applied to the clusters' means. A ratio r of the means of a and b has the standard
error of the mean of a - r * b, over the size of b's mean, and Fieller's interval, which allows for the noise in b.

    summary("ablation", "layer, head", Count("n", "value"), Mean("mean", "value", stderr="stderr"))

The result is plain SQL, so that any DuckDB client can read a view that is made of it.
"""

from dataclasses import dataclass, field
from itertools import combinations_with_replacement


@dataclass(frozen=True)
class Count:
    """The column `name`: the number of rows in which the expression `value` is not null."""

    name: str
    value: str = "example_id"


@dataclass(frozen=True)
class Mean:
    """The column `name`: the mean of the expression `value`, where that is not null.

    `stderr` names a column for its standard error. `interval` adds a 95% interval, as NAME_low and NAME_high. All three
    are null if there is only one cluster.
    """

    name: str
    value: str
    stderr: str | None = None
    interval: bool = False


@dataclass(frozen=True)
class Ratio:
    """The column `name`: the mean of `numerator` over that of `denominator`, in the rows that have both.

    It comes with NAME_stderr and a 95% interval, NAME_low and NAME_high. The interval is -inf to inf if the denominator
    cannot be told from 0. All four are null if the denominator is 0: that is, no larger than the mean of `rounding`.
    """

    name: str
    numerator: str
    denominator: str
    rounding: str = "0"


def summary(rows: str, by: str, *columns: Count | Mean | Ratio, per_subset: bool = True) -> str:
    """A query that gives `run_id`, `subset`, the columns that `by` lists with commas, and then `columns`.

    `rows` is a table, or a query in parentheses. It has `run_id` and `example_id`, but no `subset`, and gives each
    value once per example and group. Without `per_subset`, a run's subsets are pooled.
    """
    scope = "run_id, subset" if per_subset else "run_id"
    keys = f"{scope}, {by}" if by else scope
    stages = _Stages()
    for column in columns:
        if isinstance(column, Count):
            stages.shown.append(f"{stages.total(f'count({column.value})')}::BIGINT AS {column.name}")
        elif isinstance(column, Mean):
            _add_mean(stages, column)
        else:
            _add_ratio(stages, column)

    # Every stage groups or partitions by run_id, so a filter on that column reaches the tables.
    source = f"{rows} JOIN ({_clusters(scope)}) USING (run_id, example_id)"
    stage = f"SELECT {keys}, _cluster, {_join(stages.per_cluster)}\nFROM {source} GROUP BY ALL"
    stage = f"SELECT {keys}, {_join(stages.per_size)}\nFROM ({stage}) GROUP BY ALL"
    stage = f"SELECT {_join(['*', *stages.beside_size])}\nFROM ({stage}) WINDOW whole AS (PARTITION BY {keys})"
    stage = f"SELECT {keys}, {_join(stages.per_group)}\nFROM ({stage}) GROUP BY ALL"
    stage = f"SELECT {_join(['*', *stages.derived])}\nFROM ({stage})"
    return f"SELECT {keys}, {_join(stages.shown)}\nFROM ({stage})"


def _join(columns: list[str]) -> str:
    return ",\n".join(columns)


def _clusters(scope: str) -> str:
    """Each example's `_cluster`: null if no other example in its scope is related to it.

    A problem joins the first problem with which it shares a prompt. Unrelated examples, the usual kind, are all summed
    under the null, since a group for each would cost as much memory as the whole table.
    """
    own = "CASE WHEN problem IS NULL THEN hash(token_ids) ELSE hash(problem) END"
    stage = f"SELECT run_id, example_id, subset, hash(token_ids) AS prompt, {own} AS own FROM examples"
    stage = f"SELECT *, min(own) OVER (PARTITION BY run_id, prompt) AS by_prompt FROM ({stage})"
    stage = f"SELECT *, min(by_prompt) OVER (PARTITION BY run_id, own) AS family FROM ({stage})"
    cluster = f"CASE WHEN count(*) OVER (PARTITION BY {scope}, family) > 1 THEN family END"
    return f"SELECT run_id, example_id, subset, {cluster} AS _cluster FROM ({stage})"


@dataclass
class _Stages:
    """The columns of each nested query, from the innermost out. Those whose names start with `_` are not shown."""

    per_cluster: list[str] = field(default_factory=list)
    per_size: list[str] = field(default_factory=list)  # Clusters of one size weigh the same, so they are added up.
    beside_size: list[str] = field(default_factory=list)  # The whole group's count and means.
    per_group: list[str] = field(default_factory=list)
    derived: list[str] = field(default_factory=list)
    shown: list[str] = field(default_factory=list)

    def total(self, aggregate: str) -> str:
        """Carry a count or a sum up to the group, and return the name of its column."""
        name = f"_total{len(self.per_group)}"
        self.per_cluster.append(f"{aggregate} AS {name}")
        self.per_size.append(f"sum({name}) AS {name}")
        self.per_group.append(f"sum({name}) AS {name}")
        return name

    def mean(self, value: str) -> str:
        """An expression for the group's mean of a value."""
        return f"{self.total(f'sum(({value})::DOUBLE)')} / {self.total(f'count({value})')}"

    def moments(self, name: str, **values: str) -> str:
        """Work out the means and covariances of values that are null together. Return the prefix P of their columns.

        For the values `a` and `b`, the group gets their means P_a and P_b, the covariances of those means P_aa, P_ab
        and P_bb, and P_t, the number of standard errors in half a 95% interval.
        """
        p = f"_{name}"
        values = {letter: f"({value})::DOUBLE" for letter, value in values.items()}
        self.per_cluster.append(f"count({values['a']}) AS {p}_n")
        self.per_size += [
            f"if(_cluster IS NULL, 1, {p}_n) AS {p}_size",
            f"sum(if(_cluster IS NULL, {p}_n, sign({p}_n))) AS {p}_clusters",
        ]
        self.beside_size.append(f"sum({p}_size * {p}_clusters) OVER whole AS {p}_n")
        self.per_group.append(f"nullif(sum({p}_clusters) - 1, 0)::DOUBLE AS {p}_freedom")
        self.derived.append(f"{t_quantile(f'{p}_freedom')} AS {p}_t")

        for x, value in values.items():
            self.per_cluster.append(f"sum({value}) AS {p}_sum_{x}")
            self.per_size.append(f"sum({p}_sum_{x}) AS {p}_sums_{x}")
            self.beside_size.append(f"sum({p}_sums_{x}) OVER whole / {p}_n AS {p}_mean_{x}")
            self.per_group.append(f"any_value({p}_mean_{x}) AS {p}_{x}")

        for x, y in combinations_with_replacement(values, 2):
            products = f"{p}_products_{x}{y}"
            self.per_cluster.append(f"sum({values[x]} * {values[y]}) AS {products}")
            self.per_size.append(f"sum(if(_cluster IS NULL, {products}, {p}_sum_{x} * {p}_sum_{y})) AS {products}")
            # Leaving out a cluster moves a mean by (size * mean - the cluster's sum) / (n - size). These are the
            # products of two such moves, multiplied out and added over the clusters of one size.
            moves = (
                f"({products} - {p}_size * ({p}_mean_{x} * {p}_sums_{y} + {p}_mean_{y} * {p}_sums_{x})"
                f" + {p}_clusters * ({p}_size * {p}_mean_{x}) * ({p}_size * {p}_mean_{y}))"
                f" / nullif({p}_n - {p}_size, 0) ** 2"
            )
            self.per_group.append(f"sum({moves}) AS {p}_moves_{x}{y}")
            self.derived.append(f"{p}_moves_{x}{y} * {p}_freedom / ({p}_freedom + 1) AS {p}_{x}{y}")
        return p


def _add_mean(stages: _Stages, mean: Mean) -> None:
    if not mean.stderr and not mean.interval:
        stages.shown.append(f"{stages.mean(mean.value)} AS {mean.name}")
        return
    p = stages.moments(mean.name, a=mean.value)
    stages.derived.append(f"{_root(f'{p}_aa')} AS {p}_stderr")
    stages.shown.append(f"{p}_a AS {mean.name}")
    if mean.stderr:
        stages.shown.append(f"{p}_stderr AS {mean.stderr}")
    if mean.interval:
        stages.shown.append(f"{p}_a - {p}_t * {p}_stderr AS {mean.name}_low")
        stages.shown.append(f"{p}_a + {p}_t * {p}_stderr AS {mean.name}_high")


def _add_ratio(stages: _Stages, ratio: Ratio) -> None:
    """Fieller's interval holds each r for which the mean of a - r * b is within t standard errors of 0.

    Its ends solve a quadratic. That is written here in the distance from the ratio, and in terms of the residual
    a - ratio * b, so that it has no width where the numerator follows the denominator exactly.
    """
    p = stages.moments(
        ratio.name,
        a=f"CASE WHEN ({ratio.denominator}) IS NOT NULL THEN {ratio.numerator} END",
        b=f"CASE WHEN ({ratio.numerator}) IS NOT NULL THEN {ratio.denominator} END",
    )
    stages.derived += [
        f"CASE WHEN abs({p}_b) > {stages.mean(ratio.rounding)} THEN {p}_a / {p}_b END AS {p}_ratio",
        f"{p}_aa - 2 * {p}_ratio * {p}_ab + {p}_ratio ** 2 * {p}_bb AS {p}_residual_variance",
        f"{p}_t ** 2 * ({p}_ratio * {p}_bb - {p}_ab) AS {p}_shift",
        f"{p}_b ** 2 - {p}_t ** 2 * {p}_bb AS {p}_margin",  # Positive if the denominator is surely not 0.
        f"{p}_shift ** 2 + {p}_margin * {p}_t ** 2 * {p}_residual_variance AS {p}_discriminant",
    ]
    stages.shown += [
        f"{p}_ratio AS {ratio.name}",
        f"{_root(f'{p}_residual_variance')} / abs({p}_b) AS {ratio.name}_stderr",
    ]
    for end, sign in (("low", "-"), ("high", "+")):
        bound = f"{p}_ratio + ({p}_shift {sign} {_root(f'{p}_discriminant')}) / {p}_margin"
        stages.shown.append(
            f"CASE WHEN {p}_discriminant IS NULL THEN NULL WHEN {p}_margin > 0 THEN {bound} "
            f"ELSE '{sign}inf'::DOUBLE END AS {ratio.name}_{end}"
        )


def _root(square: str) -> str:
    """The square root of something that rounding may have left just under 0."""
    return f"sqrt(if({square} < 0, 0, {square}))"


def t_quantile(freedom: str) -> str:
    """SQL for the 97.5% point of Student's t. From 5 degrees of freedom on, a series gives it to within 0.0004."""
    series = " + ".join(
        f"{term} / {freedom} ** {power}" for power, term in enumerate((1.959964, 2.372271, 2.822499, 2.55585, 1.589534))
    )
    return (
        f"CASE {freedom} WHEN 1 THEN 12.7062 WHEN 2 THEN 4.3027 WHEN 3 THEN 3.1824 WHEN 4 THEN 2.7764 ELSE {series} END"
    )
