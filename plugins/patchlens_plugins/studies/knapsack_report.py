"""The knapsack study's report: counterparts of the paper's Figures 1 to 26."""

from collections.abc import Callable, Mapping

import polars as pl

from patchlens import Lab, Report, Run, Section
from patchlens.figures import Figure, facets, heatmaps, lines, panels
from patchlens_plugins.studies.knapsack_findings import findings

_NAMES = "['0 W1', '1 W2', '2 W3', '3 W4', '4 P1', '5 P2', '6 P3', '7 P4', '8 C']"


def write(lab: Lab, runs: Mapping[str, Run]) -> Report:
    ids = {name: f"run_id = '{run.run_id}'" for name, run in runs.items()}

    def rows(step: str) -> str:
        return f"{runs[step].sql('SELECT count(*) FROM examples WHERE run_id = $run').item():,} rows."

    def grid(x: str, y: str, value: str, *by: str) -> Callable[[pl.DataFrame, Figure], None]:
        return lambda frame, figure: heatmaps(frame, figure, x, y, value, *by, size=(2.8, 3), columns=4)

    def bars(where: str, name: str) -> str:
        return f"""SELECT head, {name} AS token, avg(weight) AS attention FROM attention_patterns
            WHERE {ids["attention"]} AND {where} GROUP BY ALL ORDER BY ALL"""

    pattern = (
        f"SELECT head, {_NAMES}[query_index + 1] AS query, {_NAMES}[key_index + 1] AS key, avg(weight) AS attention"
    )
    first = (
        runs["attention"]
        .sql("SELECT example_id, token_ids FROM examples WHERE run_id = $run ORDER BY example_id LIMIT 1")
        .row(0)
    )
    trained = ", ".join(f"'{run.run_id}'" for run in runs.values() if run.method == "toy")
    name = "concat_ws(', ', task, 'by ' || (task_options->>'split'), 'seed ' || seed)"
    spectra = f"""SELECT CASE WHEN {ids["spectrum"]} THEN 'knapsack' ELSE 'modular' END AS embedding,
        * EXCLUDE (run_id, weight)
        FROM {{}} WHERE ({ids["spectrum"]} OR {ids["spectrum-modular"]})"""
    patches = " OR ".join(ids[f"patch-{part}"] for part in ("capacity", "weight", "price"))
    embeddings = "The rows of the numbers: 11 for knapsack, 113 for modular."
    sections = [
        Section(
            "Figures 1 and 2. Prices and weights",
            "The exhaustive set, on which the model is trained, and the high-variance generator.",
            f"Exhaustive: {rows('exhaustive')} Random: {rows('random')}",
            f"""SELECT task_options->>'generator' AS data,
                CASE tag[1] WHEN 'P' THEN 'price' ELSE 'weight' END AS quantity, value::INT AS value, sum(n) AS items
            FROM histogram JOIN runs USING (run_id) WHERE ({ids["exhaustive"]} OR {ids["random"]})
                AND tag <> 'capacity' GROUP BY ALL""",
            _bars("value", "items", "data", "quantity", same_scale=False),
        ),
        Section(
            "Figure 3. Training",
            "Loss and accuracy. By row, nearly every test row has a reordered twin in training; by problem, none has.",
            "30% of 6,336 rows, or of 12,769 for modular, are for training.",
            f"SELECT {name} AS model, training.* EXCLUDE (run_id) FROM training JOIN runs USING (run_id) "
            f"WHERE run_id IN ({trained}) AND epoch > 0 ORDER BY 1, epoch",
            _draw_training,
        ),
        Section(
            "Figure 4. Mean attention",
            "Each head's pattern, averaged over rows.",
            rows("attention"),
            f"{pattern} FROM attention_patterns WHERE {ids['attention']} GROUP BY ALL",
            grid("key", "query", "attention", "head"),
        ),
        Section(
            "Figure 5. Singular values",
            "Of the embedding, beside a random matrix of the same shape and norm.",
            embeddings,
            spectra.format("spectrum"),
            _draw_spectra,
        ),
        Section(
            "Figures 6, 25 and 26. Principal components",
            "Each token's coordinate along the first three components.",
            embeddings,
            spectra.format("spectrum_components") + " AND component < 3",
            _draw_components,
        ),
        Section(
            "Figure 7. Logit lens",
            "The last token's residual after the embedding (resid_pre), "
            "attention (resid_mid) and the MLP (resid_post), on test rows.",
            rows("lens"),
            "SELECT site, layer, answer_prob, median_rank, "
            f"top_share FROM logit_lens_summary WHERE {ids['lens']} ORDER BY layer, "
            "list_position(['resid_pre', 'resid_mid'], site)",
        ),
        Section(
            "Figure 8. Probes at every position",
            "R² of a linear regression from a head's output to each input, on held-out rows. "
            "Before the last token, those begin like training rows, so R² there is a fit and no test of new inputs. "
            "Causal masking hides all that lies ahead of a token, "
            "so the column of token 3 is what the paper's table shows: four inputs, and nothing of the other five.",
            rows("probes"),
            f"""SELECT head, token_index, {_NAMES}[list_position({runs["probes"].params["label"]}, label)] AS input,
                greatest(score, 0) AS r2
            FROM probes WHERE {ids["probes"]} AND layer = 0""",
            grid("token_index", "input", "r2", "head"),
        ),
        Section(
            "Figure 9. Activation patching",
            "The loss on training rows when one input's residual is taken from a row with another value there.",
            rows("patch-capacity"),
            f"""SELECT position, avg(clean) AS original_loss, avg(value) AS patched_loss, avg(value - clean) AS change
            FROM patching JOIN patching_baselines USING (run_id, example_id, position) WHERE ({patches}) AND layer = 0
            GROUP BY ALL ORDER BY ALL""",
        ),
        Section(
            "Figure 10. Configuration",
            "4 heads, an MLP four times as wide as the residual, ReLU and no norms. "
            "The paper gives no optimizer settings, so these are the usual "
            "ones for grokking: full batch, betas 0.9 and 0.98.",
            "One row per model.",
            f"""SELECT {name} AS model, params->>'epochs' AS epochs, params->>'layers' AS layers,
                params->>'width' AS width,
                params->>'learning_rate' AS learning_rate, params->>'weight_decay' AS weight_decay, train_accuracy,
                    test_accuracy
            FROM runs JOIN training_summary USING (run_id) WHERE run_id IN ({trained}) ORDER BY ALL""",
        ),
        Section(
            "Figure 11. Attention on one row",
            f"The input is {first[1]}.",
            "One row.",
            f"{pattern} FROM attention_patterns WHERE {ids['attention']} AND example_id = '{first[0]}' GROUP BY ALL",
            grid("key", "query", "attention", "head"),
        ),
        Section(
            "Figures 12 to 16 and 21 to 24. Attention from the capacity",
            "The capacity is the last token, so its attention to weights and prices is also the attention "
            "behind the prediction.",
            rows("attention"),
            bars("query_index = 8", f"{_NAMES}[key_index + 1]"),
            _bars("token", "attention", "head"),
        ),
        Section(
            "Figures 17 to 20. Attention from a price to its item's weight",
            "The later token attends to the earlier. With one layer, "
            "attention at these tokens cannot reach the prediction.",
            rows("attention"),
            bars("query_index = key_index + 4 AND key_index < 4", "'item ' || (key_index + 1)"),
            _bars("token", "attention", "head"),
        ),
        Section(
            "Ablating each head",
            "Test accuracy with one head at its mean.",
            rows("ablation"),
            f"SELECT layer, head, baseline, mean AS ablated FROM ablation_summary WHERE {ids['ablation']} ORDER BY ALL",
        ),
    ]
    intro = (
        f"The paper's analyses on {runs['lens'].info['model']}. Unless a figure says otherwise, "
        "it shows that one model."
    )
    return Report("A one-layer transformer on 0-1 knapsack", intro, sections, findings(runs))


def _bars(x: str, y: str, *by: str, same_scale: bool = True) -> Callable[[pl.DataFrame, Figure], None]:
    def draw(frame: pl.DataFrame, figure: Figure) -> None:
        for panel, part in facets(frame, figure, *by, size=(2.8, 2.6), columns=4, sharey=same_scale):
            panel.bar(part[x], part[y])
            panel.set(xlabel=x, ylabel=y)
            panel.tick_params(axis="x", rotation=0 if part[x].dtype.is_numeric() else 90)

    return draw


def _draw_training(frame: pl.DataFrame, figure: Figure) -> None:
    groups = frame.with_columns(group=pl.col("model").str.replace(", seed.*", "")).partition_by(
        "group", maintain_order=True
    )
    axes = panels(figure, 2 * len(groups), (3.7, 2.7), columns=len(groups))
    for i, panel in enumerate(axes):
        group, measure = groups[i % len(groups)], "loss" if i < len(groups) else "accuracy"
        for seed, curve in enumerate(group.partition_by("model")):
            for split, colour in (("train", "tab:blue"), ("test", "tab:orange")):
                panel.plot(
                    curve["epoch"], curve[f"{split}_{measure}"], colour, lw=0.8, label=None if i or seed else split
                )
        panel.set(xscale="log", yscale="log" if measure == "loss" else "linear", xlabel="epoch", ylabel=measure)
        panel.set_title(group["group"][0], fontsize=9)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, title="one line per seed")


def _draw_spectra(frame: pl.DataFrame, figure: Figure) -> None:
    for panel, part in facets(frame, figure, "embedding", size=(4.6, 3)):
        lines(panel, part, "component", "singular_value", "matrix")


def _draw_components(frame: pl.DataFrame, figure: Figure) -> None:
    for i, (panel, part) in enumerate(
        facets(frame.rename({"row_index": "token"}), figure, "embedding", "matrix", size=(5.2, 2.4), columns=2)
    ):
        lines(panel, part, "token", "coordinate", "component", legend=False)
        if not i:
            figure.legend(loc="outside lower center", ncols=3, title="component", frameon=False)
