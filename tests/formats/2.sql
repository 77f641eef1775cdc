-- A store of format 2 with one run, as SQL. It never changes: a new format gets a new file.
CREATE TABLE chunks(run_id VARCHAR, chunk INTEGER, "seconds" DOUBLE);
INSERT INTO "chunks" VALUES
('aade9ff32882', '0', '0.05955197599996609');
CREATE TABLE declarations("name" VARCHAR, declared_as VARCHAR, "method" VARCHAR, query VARCHAR, outdated BOOLEAN);
INSERT INTO "declarations" VALUES
('patching', 'patching', 'patching', NULL, 'false'),
('patching_baselines', 'patching_baselines', 'patching', NULL, 'false'),
('patching_printed_scores', 'patching_printed_scores', 'patching', 'SELECT run_id, subset, layer, head, position, effect, 1 / nullif(1 - effect, 0) AS score FROM patching_summary', 'false'),
('patching_summary', 'patching_summary', 'patching', 'SELECT run_id, subset, site, layer, head, neuron, position, layout, token_index, _total0::BIGINT AS n,
_mean_a AS mean,
_mean_stderr AS stderr,
_effect_ratio AS effect,
sqrt(if(_effect_residual_variance < 0, 0, _effect_residual_variance)) / abs(_effect_b) AS effect_stderr,
CASE WHEN _effect_discriminant IS NULL THEN NULL WHEN _effect_margin > 0 THEN _effect_ratio + (_effect_shift - sqrt(if(_effect_discriminant < 0, 0, _effect_discriminant))) / _effect_margin ELSE ''-inf''::DOUBLE END AS effect_low,
CASE WHEN _effect_discriminant IS NULL THEN NULL WHEN _effect_margin > 0 THEN _effect_ratio + (_effect_shift + sqrt(if(_effect_discriminant < 0, 0, _effect_discriminant))) / _effect_margin ELSE ''+inf''::DOUBLE END AS effect_high,
_gap_a AS gap,
_gap_stderr AS gap_stderr
FROM (SELECT *,
CASE _mean_freedom WHEN 1 THEN 12.7062 WHEN 2 THEN 4.3027 WHEN 3 THEN 3.1824 WHEN 4 THEN 2.7764 ELSE 1.959964 / _mean_freedom ** 0 + 2.372271 / _mean_freedom ** 1 + 2.822499 / _mean_freedom ** 2 + 2.55585 / _mean_freedom ** 3 + 1.589534 / _mean_freedom ** 4 END AS _mean_t,
_mean_moves_aa * _mean_freedom / (_mean_freedom + 1) AS _mean_aa,
sqrt(if(_mean_aa < 0, 0, _mean_aa)) AS _mean_stderr,
CASE _effect_freedom WHEN 1 THEN 12.7062 WHEN 2 THEN 4.3027 WHEN 3 THEN 3.1824 WHEN 4 THEN 2.7764 ELSE 1.959964 / _effect_freedom ** 0 + 2.372271 / _effect_freedom ** 1 + 2.822499 / _effect_freedom ** 2 + 2.55585 / _effect_freedom ** 3 + 1.589534 / _effect_freedom ** 4 END AS _effect_t,
_effect_moves_aa * _effect_freedom / (_effect_freedom + 1) AS _effect_aa,
_effect_moves_ab * _effect_freedom / (_effect_freedom + 1) AS _effect_ab,
_effect_moves_bb * _effect_freedom / (_effect_freedom + 1) AS _effect_bb,
CASE WHEN abs(_effect_b) > _total10 / _total11 THEN _effect_a / _effect_b END AS _effect_ratio,
_effect_aa - 2 * _effect_ratio * _effect_ab + _effect_ratio ** 2 * _effect_bb AS _effect_residual_variance,
_effect_t ** 2 * (_effect_ratio * _effect_bb - _effect_ab) AS _effect_shift,
_effect_b ** 2 - _effect_t ** 2 * _effect_bb AS _effect_margin,
_effect_shift ** 2 + _effect_margin * _effect_t ** 2 * _effect_residual_variance AS _effect_discriminant,
CASE _gap_freedom WHEN 1 THEN 12.7062 WHEN 2 THEN 4.3027 WHEN 3 THEN 3.1824 WHEN 4 THEN 2.7764 ELSE 1.959964 / _gap_freedom ** 0 + 2.372271 / _gap_freedom ** 1 + 2.822499 / _gap_freedom ** 2 + 2.55585 / _gap_freedom ** 3 + 1.589534 / _gap_freedom ** 4 END AS _gap_t,
_gap_moves_aa * _gap_freedom / (_gap_freedom + 1) AS _gap_aa,
sqrt(if(_gap_aa < 0, 0, _gap_aa)) AS _gap_stderr
FROM (SELECT run_id, subset, site, layer, head, neuron, position, layout, token_index, sum(_total0) AS _total0,
nullif(sum(_mean_clusters) - 1, 0)::DOUBLE AS _mean_freedom,
any_value(_mean_mean_a) AS _mean_a,
sum((_mean_products_aa - _mean_size * (_mean_mean_a * _mean_sums_a + _mean_mean_a * _mean_sums_a) + _mean_clusters * (_mean_size * _mean_mean_a) * (_mean_size * _mean_mean_a)) / nullif(_mean_n - _mean_size, 0) ** 2) AS _mean_moves_aa,
nullif(sum(_effect_clusters) - 1, 0)::DOUBLE AS _effect_freedom,
any_value(_effect_mean_a) AS _effect_a,
any_value(_effect_mean_b) AS _effect_b,
sum((_effect_products_aa - _effect_size * (_effect_mean_a * _effect_sums_a + _effect_mean_a * _effect_sums_a) + _effect_clusters * (_effect_size * _effect_mean_a) * (_effect_size * _effect_mean_a)) / nullif(_effect_n - _effect_size, 0) ** 2) AS _effect_moves_aa,
sum((_effect_products_ab - _effect_size * (_effect_mean_a * _effect_sums_b + _effect_mean_b * _effect_sums_a) + _effect_clusters * (_effect_size * _effect_mean_a) * (_effect_size * _effect_mean_b)) / nullif(_effect_n - _effect_size, 0) ** 2) AS _effect_moves_ab,
sum((_effect_products_bb - _effect_size * (_effect_mean_b * _effect_sums_b + _effect_mean_b * _effect_sums_b) + _effect_clusters * (_effect_size * _effect_mean_b) * (_effect_size * _effect_mean_b)) / nullif(_effect_n - _effect_size, 0) ** 2) AS _effect_moves_bb,
sum(_total10) AS _total10,
sum(_total11) AS _total11,
nullif(sum(_gap_clusters) - 1, 0)::DOUBLE AS _gap_freedom,
any_value(_gap_mean_a) AS _gap_a,
sum((_gap_products_aa - _gap_size * (_gap_mean_a * _gap_sums_a + _gap_mean_a * _gap_sums_a) + _gap_clusters * (_gap_size * _gap_mean_a) * (_gap_size * _gap_mean_a)) / nullif(_gap_n - _gap_size, 0) ** 2) AS _gap_moves_aa
FROM (SELECT *,
sum(_mean_size * _mean_clusters) OVER whole AS _mean_n,
sum(_mean_sums_a) OVER whole / _mean_n AS _mean_mean_a,
sum(_effect_size * _effect_clusters) OVER whole AS _effect_n,
sum(_effect_sums_a) OVER whole / _effect_n AS _effect_mean_a,
sum(_effect_sums_b) OVER whole / _effect_n AS _effect_mean_b,
sum(_gap_size * _gap_clusters) OVER whole AS _gap_n,
sum(_gap_sums_a) OVER whole / _gap_n AS _gap_mean_a
FROM (SELECT run_id, subset, site, layer, head, neuron, position, layout, token_index, sum(_total0) AS _total0,
if(_cluster IS NULL, 1, _mean_n) AS _mean_size,
sum(if(_cluster IS NULL, _mean_n, sign(_mean_n))) AS _mean_clusters,
sum(_mean_sum_a) AS _mean_sums_a,
sum(if(_cluster IS NULL, _mean_products_aa, _mean_sum_a * _mean_sum_a)) AS _mean_products_aa,
if(_cluster IS NULL, 1, _effect_n) AS _effect_size,
sum(if(_cluster IS NULL, _effect_n, sign(_effect_n))) AS _effect_clusters,
sum(_effect_sum_a) AS _effect_sums_a,
sum(_effect_sum_b) AS _effect_sums_b,
sum(if(_cluster IS NULL, _effect_products_aa, _effect_sum_a * _effect_sum_a)) AS _effect_products_aa,
sum(if(_cluster IS NULL, _effect_products_ab, _effect_sum_a * _effect_sum_b)) AS _effect_products_ab,
sum(if(_cluster IS NULL, _effect_products_bb, _effect_sum_b * _effect_sum_b)) AS _effect_products_bb,
sum(_total10) AS _total10,
sum(_total11) AS _total11,
if(_cluster IS NULL, 1, _gap_n) AS _gap_size,
sum(if(_cluster IS NULL, _gap_n, sign(_gap_n))) AS _gap_clusters,
sum(_gap_sum_a) AS _gap_sums_a,
sum(if(_cluster IS NULL, _gap_products_aa, _gap_sum_a * _gap_sum_a)) AS _gap_products_aa
FROM (SELECT run_id, subset, site, layer, head, neuron, position, layout, token_index, _cluster, count(value) AS _total0,
count((value)::DOUBLE) AS _mean_n,
sum((value)::DOUBLE) AS _mean_sum_a,
sum((value)::DOUBLE * (value)::DOUBLE) AS _mean_products_aa,
count((CASE WHEN ((clean - unpatched) + (corrupt - unpatched)) IS NOT NULL THEN value - unpatched END)::DOUBLE) AS _effect_n,
sum((CASE WHEN ((clean - unpatched) + (corrupt - unpatched)) IS NOT NULL THEN value - unpatched END)::DOUBLE) AS _effect_sum_a,
sum((CASE WHEN (value - unpatched) IS NOT NULL THEN (clean - unpatched) + (corrupt - unpatched) END)::DOUBLE) AS _effect_sum_b,
sum((CASE WHEN ((clean - unpatched) + (corrupt - unpatched)) IS NOT NULL THEN value - unpatched END)::DOUBLE * (CASE WHEN ((clean - unpatched) + (corrupt - unpatched)) IS NOT NULL THEN value - unpatched END)::DOUBLE) AS _effect_products_aa,
sum((CASE WHEN ((clean - unpatched) + (corrupt - unpatched)) IS NOT NULL THEN value - unpatched END)::DOUBLE * (CASE WHEN (value - unpatched) IS NOT NULL THEN (clean - unpatched) + (corrupt - unpatched) END)::DOUBLE) AS _effect_products_ab,
sum((CASE WHEN (value - unpatched) IS NOT NULL THEN (clean - unpatched) + (corrupt - unpatched) END)::DOUBLE * (CASE WHEN (value - unpatched) IS NOT NULL THEN (clean - unpatched) + (corrupt - unpatched) END)::DOUBLE) AS _effect_products_bb,
sum((1e-6 * (abs(clean) + abs(corrupt)) + 1e-12)::DOUBLE) AS _total10,
count(1e-6 * (abs(clean) + abs(corrupt)) + 1e-12) AS _total11,
count((clean - corrupt)::DOUBLE) AS _gap_n,
sum((clean - corrupt)::DOUBLE) AS _gap_sum_a,
sum((clean - corrupt)::DOUBLE * (clean - corrupt)::DOUBLE) AS _gap_products_aa
FROM (
    SELECT p.* EXCLUDE (token_index), CASE WHEN p.position = ''each'' THEN p.token_index END AS token_index,
        layout, clean, corrupt, unpatched
    FROM patching p JOIN patching_baselines b
        ON p.run_id = b.run_id AND p.example_id = b.example_id AND p.position = b.position
        AND coalesce(b.token_index = p.token_index, true)
) JOIN (SELECT run_id, example_id, subset, CASE WHEN count(*) OVER (PARTITION BY run_id, subset, family) > 1 THEN family END AS _cluster FROM (SELECT *, min(by_prompt) OVER (PARTITION BY run_id, own) AS family FROM (SELECT *, min(own) OVER (PARTITION BY run_id, prompt) AS by_prompt FROM (SELECT run_id, example_id, subset, hash(token_ids) AS prompt, CASE WHEN problem IS NULL THEN hash(token_ids) ELSE hash(problem) END AS own FROM examples)))) USING (run_id, example_id) GROUP BY ALL) GROUP BY ALL) WINDOW whole AS (PARTITION BY run_id, subset, site, layer, head, neuron, position, layout, token_index)) GROUP BY ALL))', 'false');
CREATE TABLE examples(run_id VARCHAR, example_id VARCHAR, prompt VARCHAR, answer VARCHAR, wrong_answer VARCHAR, subset VARCHAR, problem VARCHAR, tags JSON, token_ids INTEGER[], tokens VARCHAR[], answer_ids INTEGER[], corrupt_ids INTEGER[], spans JSON);
INSERT INTO "examples" VALUES
('aade9ff32882', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', '[0, 277, 264, 275, 317, 273]', '{"subject": [4]}'),
('aade9ff32882', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', '[0, 277, 264, 275, 320, 273]', '{"subject": [4]}');
CREATE TABLE patching(run_id VARCHAR, example_id VARCHAR, site VARCHAR, layer BIGINT, head BIGINT, neuron BIGINT, "position" VARCHAR, token_index BIGINT, "value" DOUBLE);
INSERT INTO "patching" VALUES
('aade9ff32882', '0', 'z', '1', '0', NULL, 'all', NULL, '0.2471318542957306'),
('aade9ff32882', '0', 'z', '1', '1', NULL, 'all', NULL, '0.2823808193206787'),
('aade9ff32882', '0', 'z', '1', '2', NULL, 'all', NULL, '0.7979872226715088'),
('aade9ff32882', '0', 'z', '1', '3', NULL, 'all', NULL, '0.6766596436500549'),
('aade9ff32882', '1', 'z', '1', '0', NULL, 'all', NULL, '-1.453627347946167'),
('aade9ff32882', '1', 'z', '1', '1', NULL, 'all', NULL, '-1.314483404159546'),
('aade9ff32882', '1', 'z', '1', '2', NULL, 'all', NULL, '-1.9573527574539185'),
('aade9ff32882', '1', 'z', '1', '3', NULL, 'all', NULL, '-1.5750906467437744');
CREATE TABLE patching_baselines(run_id VARCHAR, example_id VARCHAR, subset VARCHAR, "position" VARCHAR, token_index BIGINT, layout VARCHAR, clean DOUBLE, corrupt DOUBLE, unpatched DOUBLE);
INSERT INTO "patching_baselines" VALUES
('aade9ff32882', '0', NULL, 'all', NULL, NULL, '-0.6273549795150757', '0.4429463744163513', '0.4429463744163513'),
('aade9ff32882', '1', NULL, 'all', NULL, NULL, '-1.497403860092163', '-1.711252212524414', '-1.711252212524414');
CREATE TABLE patchlens_format("version" INTEGER);
INSERT INTO "patchlens_format" VALUES
('2');
CREATE TABLE runs(run_id VARCHAR, "label" VARCHAR, "method" VARCHAR, model VARCHAR, task VARCHAR, params JSON, model_options JSON, task_options JSON, status VARCHAR, "error" VARCHAR, started_at TIMESTAMP, finished_at TIMESTAMP, n_chunks INTEGER, n_layers INTEGER, n_heads INTEGER, model_revision VARCHAR, dtype VARCHAR, device VARCHAR, seed BIGINT, versions JSON, audit_error DOUBLE, fingerprint VARCHAR, asked_at TIMESTAMP);
INSERT INTO "runs" VALUES
('aade9ff32882', 'old', 'patching', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "mean", "reference": null, "site": "z", "positions": ["all"], "metric": "logit_diff", "direction": "denoise", "against": "corrupt", "layers": [1]}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 04:04:49.206189', '2027-01-04 04:04:50.024247', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "patching": "patchlens 0.1.0"}', '7.152557373046875e-07', '5b8f796c7217a454a6e7d877a3ce98cf9f39caf6e2b8f11be45cb928fc440df7', '2027-01-04 04:04:49.206189');
CREATE TABLE study_history(study VARCHAR, step VARCHAR, run_id VARCHAR, invocation VARCHAR, linked_at TIMESTAMP);
INSERT INTO "study_history" VALUES
('a-study', 'a-step', 'aade9ff32882', '72dfc246854f', '2027-01-04 04:04:49.206189');
CREATE TABLE tensors(run_id VARCHAR, "name" VARCHAR, "data" BLOB);
INSERT INTO "tensors" VALUES
('aade9ff32882', 'vector', '@\x00\x00\x00\x00\x00\x00\x00{\x22tensor\x22:{\x22dtype\x22:\x22F32\x22,\x22shape\x22:[2],\x22data_offsets\x22:[0,8]}}     \x00\x00\x80?\x00\x00\x00@');
CREATE VIEW patching_summary AS FROM (SELECT run_id, subset, site, layer, head, neuron, position, layout, token_index, _total0::BIGINT AS n,
_mean_a AS mean,
_mean_stderr AS stderr,
_effect_ratio AS effect,
sqrt(if(_effect_residual_variance < 0, 0, _effect_residual_variance)) / abs(_effect_b) AS effect_stderr,
CASE WHEN _effect_discriminant IS NULL THEN NULL WHEN _effect_margin > 0 THEN _effect_ratio + (_effect_shift - sqrt(if(_effect_discriminant < 0, 0, _effect_discriminant))) / _effect_margin ELSE '-inf'::DOUBLE END AS effect_low,
CASE WHEN _effect_discriminant IS NULL THEN NULL WHEN _effect_margin > 0 THEN _effect_ratio + (_effect_shift + sqrt(if(_effect_discriminant < 0, 0, _effect_discriminant))) / _effect_margin ELSE '+inf'::DOUBLE END AS effect_high,
_gap_a AS gap,
_gap_stderr AS gap_stderr
FROM (SELECT *,
CASE _mean_freedom WHEN 1 THEN 12.7062 WHEN 2 THEN 4.3027 WHEN 3 THEN 3.1824 WHEN 4 THEN 2.7764 ELSE 1.959964 / _mean_freedom ** 0 + 2.372271 / _mean_freedom ** 1 + 2.822499 / _mean_freedom ** 2 + 2.55585 / _mean_freedom ** 3 + 1.589534 / _mean_freedom ** 4 END AS _mean_t,
_mean_moves_aa * _mean_freedom / (_mean_freedom + 1) AS _mean_aa,
sqrt(if(_mean_aa < 0, 0, _mean_aa)) AS _mean_stderr,
CASE _effect_freedom WHEN 1 THEN 12.7062 WHEN 2 THEN 4.3027 WHEN 3 THEN 3.1824 WHEN 4 THEN 2.7764 ELSE 1.959964 / _effect_freedom ** 0 + 2.372271 / _effect_freedom ** 1 + 2.822499 / _effect_freedom ** 2 + 2.55585 / _effect_freedom ** 3 + 1.589534 / _effect_freedom ** 4 END AS _effect_t,
_effect_moves_aa * _effect_freedom / (_effect_freedom + 1) AS _effect_aa,
_effect_moves_ab * _effect_freedom / (_effect_freedom + 1) AS _effect_ab,
_effect_moves_bb * _effect_freedom / (_effect_freedom + 1) AS _effect_bb,
CASE WHEN abs(_effect_b) > _total10 / _total11 THEN _effect_a / _effect_b END AS _effect_ratio,
_effect_aa - 2 * _effect_ratio * _effect_ab + _effect_ratio ** 2 * _effect_bb AS _effect_residual_variance,
_effect_t ** 2 * (_effect_ratio * _effect_bb - _effect_ab) AS _effect_shift,
_effect_b ** 2 - _effect_t ** 2 * _effect_bb AS _effect_margin,
_effect_shift ** 2 + _effect_margin * _effect_t ** 2 * _effect_residual_variance AS _effect_discriminant,
CASE _gap_freedom WHEN 1 THEN 12.7062 WHEN 2 THEN 4.3027 WHEN 3 THEN 3.1824 WHEN 4 THEN 2.7764 ELSE 1.959964 / _gap_freedom ** 0 + 2.372271 / _gap_freedom ** 1 + 2.822499 / _gap_freedom ** 2 + 2.55585 / _gap_freedom ** 3 + 1.589534 / _gap_freedom ** 4 END AS _gap_t,
_gap_moves_aa * _gap_freedom / (_gap_freedom + 1) AS _gap_aa,
sqrt(if(_gap_aa < 0, 0, _gap_aa)) AS _gap_stderr
FROM (SELECT run_id, subset, site, layer, head, neuron, position, layout, token_index, sum(_total0) AS _total0,
nullif(sum(_mean_clusters) - 1, 0)::DOUBLE AS _mean_freedom,
any_value(_mean_mean_a) AS _mean_a,
sum((_mean_products_aa - _mean_size * (_mean_mean_a * _mean_sums_a + _mean_mean_a * _mean_sums_a) + _mean_clusters * (_mean_size * _mean_mean_a) * (_mean_size * _mean_mean_a)) / nullif(_mean_n - _mean_size, 0) ** 2) AS _mean_moves_aa,
nullif(sum(_effect_clusters) - 1, 0)::DOUBLE AS _effect_freedom,
any_value(_effect_mean_a) AS _effect_a,
any_value(_effect_mean_b) AS _effect_b,
sum((_effect_products_aa - _effect_size * (_effect_mean_a * _effect_sums_a + _effect_mean_a * _effect_sums_a) + _effect_clusters * (_effect_size * _effect_mean_a) * (_effect_size * _effect_mean_a)) / nullif(_effect_n - _effect_size, 0) ** 2) AS _effect_moves_aa,
sum((_effect_products_ab - _effect_size * (_effect_mean_a * _effect_sums_b + _effect_mean_b * _effect_sums_a) + _effect_clusters * (_effect_size * _effect_mean_a) * (_effect_size * _effect_mean_b)) / nullif(_effect_n - _effect_size, 0) ** 2) AS _effect_moves_ab,
sum((_effect_products_bb - _effect_size * (_effect_mean_b * _effect_sums_b + _effect_mean_b * _effect_sums_b) + _effect_clusters * (_effect_size * _effect_mean_b) * (_effect_size * _effect_mean_b)) / nullif(_effect_n - _effect_size, 0) ** 2) AS _effect_moves_bb,
sum(_total10) AS _total10,
sum(_total11) AS _total11,
nullif(sum(_gap_clusters) - 1, 0)::DOUBLE AS _gap_freedom,
any_value(_gap_mean_a) AS _gap_a,
sum((_gap_products_aa - _gap_size * (_gap_mean_a * _gap_sums_a + _gap_mean_a * _gap_sums_a) + _gap_clusters * (_gap_size * _gap_mean_a) * (_gap_size * _gap_mean_a)) / nullif(_gap_n - _gap_size, 0) ** 2) AS _gap_moves_aa
FROM (SELECT *,
sum(_mean_size * _mean_clusters) OVER whole AS _mean_n,
sum(_mean_sums_a) OVER whole / _mean_n AS _mean_mean_a,
sum(_effect_size * _effect_clusters) OVER whole AS _effect_n,
sum(_effect_sums_a) OVER whole / _effect_n AS _effect_mean_a,
sum(_effect_sums_b) OVER whole / _effect_n AS _effect_mean_b,
sum(_gap_size * _gap_clusters) OVER whole AS _gap_n,
sum(_gap_sums_a) OVER whole / _gap_n AS _gap_mean_a
FROM (SELECT run_id, subset, site, layer, head, neuron, position, layout, token_index, sum(_total0) AS _total0,
if(_cluster IS NULL, 1, _mean_n) AS _mean_size,
sum(if(_cluster IS NULL, _mean_n, sign(_mean_n))) AS _mean_clusters,
sum(_mean_sum_a) AS _mean_sums_a,
sum(if(_cluster IS NULL, _mean_products_aa, _mean_sum_a * _mean_sum_a)) AS _mean_products_aa,
if(_cluster IS NULL, 1, _effect_n) AS _effect_size,
sum(if(_cluster IS NULL, _effect_n, sign(_effect_n))) AS _effect_clusters,
sum(_effect_sum_a) AS _effect_sums_a,
sum(_effect_sum_b) AS _effect_sums_b,
sum(if(_cluster IS NULL, _effect_products_aa, _effect_sum_a * _effect_sum_a)) AS _effect_products_aa,
sum(if(_cluster IS NULL, _effect_products_ab, _effect_sum_a * _effect_sum_b)) AS _effect_products_ab,
sum(if(_cluster IS NULL, _effect_products_bb, _effect_sum_b * _effect_sum_b)) AS _effect_products_bb,
sum(_total10) AS _total10,
sum(_total11) AS _total11,
if(_cluster IS NULL, 1, _gap_n) AS _gap_size,
sum(if(_cluster IS NULL, _gap_n, sign(_gap_n))) AS _gap_clusters,
sum(_gap_sum_a) AS _gap_sums_a,
sum(if(_cluster IS NULL, _gap_products_aa, _gap_sum_a * _gap_sum_a)) AS _gap_products_aa
FROM (SELECT run_id, subset, site, layer, head, neuron, position, layout, token_index, _cluster, count(value) AS _total0,
count((value)::DOUBLE) AS _mean_n,
sum((value)::DOUBLE) AS _mean_sum_a,
sum((value)::DOUBLE * (value)::DOUBLE) AS _mean_products_aa,
count((CASE WHEN ((clean - unpatched) + (corrupt - unpatched)) IS NOT NULL THEN value - unpatched END)::DOUBLE) AS _effect_n,
sum((CASE WHEN ((clean - unpatched) + (corrupt - unpatched)) IS NOT NULL THEN value - unpatched END)::DOUBLE) AS _effect_sum_a,
sum((CASE WHEN (value - unpatched) IS NOT NULL THEN (clean - unpatched) + (corrupt - unpatched) END)::DOUBLE) AS _effect_sum_b,
sum((CASE WHEN ((clean - unpatched) + (corrupt - unpatched)) IS NOT NULL THEN value - unpatched END)::DOUBLE * (CASE WHEN ((clean - unpatched) + (corrupt - unpatched)) IS NOT NULL THEN value - unpatched END)::DOUBLE) AS _effect_products_aa,
sum((CASE WHEN ((clean - unpatched) + (corrupt - unpatched)) IS NOT NULL THEN value - unpatched END)::DOUBLE * (CASE WHEN (value - unpatched) IS NOT NULL THEN (clean - unpatched) + (corrupt - unpatched) END)::DOUBLE) AS _effect_products_ab,
sum((CASE WHEN (value - unpatched) IS NOT NULL THEN (clean - unpatched) + (corrupt - unpatched) END)::DOUBLE * (CASE WHEN (value - unpatched) IS NOT NULL THEN (clean - unpatched) + (corrupt - unpatched) END)::DOUBLE) AS _effect_products_bb,
sum((1e-6 * (abs(clean) + abs(corrupt)) + 1e-12)::DOUBLE) AS _total10,
count(1e-6 * (abs(clean) + abs(corrupt)) + 1e-12) AS _total11,
count((clean - corrupt)::DOUBLE) AS _gap_n,
sum((clean - corrupt)::DOUBLE) AS _gap_sum_a,
sum((clean - corrupt)::DOUBLE * (clean - corrupt)::DOUBLE) AS _gap_products_aa
FROM (
    SELECT p.* EXCLUDE (token_index), CASE WHEN p.position = 'each' THEN p.token_index END AS token_index,
        layout, clean, corrupt, unpatched
    FROM patching p JOIN patching_baselines b
        ON p.run_id = b.run_id AND p.example_id = b.example_id AND p.position = b.position
        AND coalesce(b.token_index = p.token_index, true)
) JOIN (SELECT run_id, example_id, subset, CASE WHEN count(*) OVER (PARTITION BY run_id, subset, family) > 1 THEN family END AS _cluster FROM (SELECT *, min(by_prompt) OVER (PARTITION BY run_id, own) AS family FROM (SELECT *, min(own) OVER (PARTITION BY run_id, prompt) AS by_prompt FROM (SELECT run_id, example_id, subset, hash(token_ids) AS prompt, CASE WHEN problem IS NULL THEN hash(token_ids) ELSE hash(problem) END AS own FROM examples)))) USING (run_id, example_id) GROUP BY ALL) GROUP BY ALL) WINDOW whole AS (PARTITION BY run_id, subset, site, layer, head, neuron, position, layout, token_index)) GROUP BY ALL))) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW patching_printed_scores AS FROM (SELECT run_id, subset, layer, head, position, effect, 1 / nullif(1 - effect, 0) AS score FROM patching_summary) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW study_runs AS SELECT study, step, run_id FROM study_history
    QUALIFY invocation = arg_max(invocation, linked_at) OVER (PARTITION BY study) ORDER BY linked_at, rowid;
CREATE OR REPLACE MACRO run(wanted) AS (
    SELECT coalesce(
        CASE WHEN wanted = 'last' THEN arg_max(r.run_id, (r.asked_at NOT NULL, r.asked_at, r.started_at)) END,
        max(r.run_id) FILTER (wanted IN (r.run_id, r.label)),
        CASE WHEN wanted <> '' AND count(*) FILTER (starts_with(r.run_id, wanted)) = 1
            THEN max(r.run_id) FILTER (starts_with(r.run_id, wanted)) END,
        error('No single run has the label or id ''' || wanted || '''. `patchlens runs` lists them.'))
    FROM runs r);
CREATE OR REPLACE MACRO last_run(wanted) AS (
    SELECT coalesce(
        arg_max(r.run_id, (r.asked_at NOT NULL, r.asked_at, r.started_at)),
        error('There is no finished run of ' || wanted || '.'))
    FROM runs r WHERE r.method = wanted AND r.status = 'done');
COMMENT ON TABLE "runs" IS 'One row per run, with its provenance.';
COMMENT ON COLUMN "runs"."run_id" IS 'The run.';
COMMENT ON COLUMN "runs"."label" IS 'A name that the user gave the run.';
COMMENT ON COLUMN "runs"."method" IS 'The method or trainer.';
COMMENT ON COLUMN "runs"."model" IS 'The model, as it was named.';
COMMENT ON COLUMN "runs"."task" IS 'The task.';
COMMENT ON COLUMN "runs"."params" IS 'The method''s options, with defaults filled in and queries resolved.';
COMMENT ON COLUMN "runs"."model_options" IS 'The model''s options.';
COMMENT ON COLUMN "runs"."task_options" IS 'The task''s options.';
COMMENT ON COLUMN "runs"."status" IS 'running, done, failed or interrupted.';
COMMENT ON COLUMN "runs"."error" IS 'Why the run failed.';
COMMENT ON COLUMN "runs"."started_at" IS 'When the run first started, in UTC.';
COMMENT ON COLUMN "runs"."finished_at" IS 'When the run ended, in UTC.';
COMMENT ON COLUMN "runs"."n_chunks" IS 'Chunks in the whole run.';
COMMENT ON COLUMN "runs"."n_layers" IS 'The model''s layers.';
COMMENT ON COLUMN "runs"."n_heads" IS 'The model''s query heads per layer.';
COMMENT ON COLUMN "runs"."model_revision" IS 'The Hub commit, or a digest of the local files.';
COMMENT ON COLUMN "runs"."dtype" IS 'The dtype of the weights.';
COMMENT ON COLUMN "runs"."device" IS 'Where the model ran.';
COMMENT ON COLUMN "runs"."seed" IS 'The seed of the method''s random choices.';
COMMENT ON COLUMN "runs"."versions" IS 'Versions of Python and of the packages used.';
COMMENT ON COLUMN "runs"."audit_error" IS 'Largest difference in logits between replay and plain passes: the rounding noise.';
COMMENT ON COLUMN "runs"."fingerprint" IS 'Digest of all that decides the numbers. Null if that cannot be known.';
COMMENT ON COLUMN "runs"."asked_at" IS 'When this store was last asked for the run, in UTC. Null if it was only merged in.';
COMMENT ON TABLE "study_history" IS 'The runs behind each step of a study, for every time that it was run.';
COMMENT ON COLUMN "study_history"."study" IS 'The study''s name.';
COMMENT ON COLUMN "study_history"."step" IS 'The step''s name.';
COMMENT ON COLUMN "study_history"."run_id" IS 'The run.';
COMMENT ON COLUMN "study_history"."invocation" IS 'Shared by the steps of one time that the study was run.';
COMMENT ON COLUMN "study_history"."linked_at" IS 'When the step ended, in UTC.';
COMMENT ON TABLE "examples" IS 'The examples that a run used, as the model saw them.';
COMMENT ON COLUMN "examples"."run_id" IS 'The run.';
COMMENT ON COLUMN "examples"."example_id" IS 'The example, unique within its run.';
COMMENT ON COLUMN "examples"."prompt" IS 'The prompt''s text. Null if the task gives token ids.';
COMMENT ON COLUMN "examples"."answer" IS 'The right answer.';
COMMENT ON COLUMN "examples"."wrong_answer" IS 'The answer that the right one is compared with.';
COMMENT ON COLUMN "examples"."subset" IS 'The example''s group, such as a subtask. Summaries are per subset.';
COMMENT ON COLUMN "examples"."problem" IS 'Shared by examples that belong together.';
COMMENT ON COLUMN "examples"."tags" IS 'The task''s tags and probe labels.';
COMMENT ON COLUMN "examples"."token_ids" IS 'The prompt''s token ids.';
COMMENT ON COLUMN "examples"."tokens" IS 'The prompt''s tokens as text. SQL lists count from 1: use tokens[token_index + 1].';
COMMENT ON COLUMN "examples"."answer_ids" IS 'The answer''s token ids.';
COMMENT ON COLUMN "examples"."corrupt_ids" IS 'The corrupt prompt''s token ids, if the run used one.';
COMMENT ON COLUMN "examples"."spans" IS 'The token indices of each named span.';
COMMENT ON TABLE "chunks" IS 'Progress marks. Each is committed with the rows of its chunk.';
COMMENT ON COLUMN "chunks"."run_id" IS 'The run.';
COMMENT ON COLUMN "chunks"."chunk" IS 'The chunk''s number.';
COMMENT ON COLUMN "chunks"."seconds" IS 'Time spent computing it.';
COMMENT ON TABLE "tensors" IS 'Tensors that runs saved.';
COMMENT ON COLUMN "tensors"."run_id" IS 'The run.';
COMMENT ON COLUMN "tensors"."name" IS 'The tensor''s name within its run.';
COMMENT ON COLUMN "tensors"."data" IS 'A safetensors file with one entry, `tensor`.';
COMMENT ON VIEW "study_runs" IS 'The runs behind each step of a study, the latest time that it was run. One run can serve several studies.';
COMMENT ON COLUMN "study_runs"."study" IS 'The study''s name.';
COMMENT ON COLUMN "study_runs"."step" IS 'The step''s name.';
COMMENT ON COLUMN "study_runs"."run_id" IS 'The run.';
COMMENT ON TABLE "declarations" IS 'The tables and views that methods declared.';
COMMENT ON COLUMN "declarations"."name" IS 'Its name in this store.';
COMMENT ON COLUMN "declarations"."declared_as" IS 'The name that the method gave it. Differs for rows of an earlier row model.';
COMMENT ON COLUMN "declarations"."method" IS 'The method that owns it.';
COMMENT ON COLUMN "declarations"."query" IS 'A view''s query. Null for a table.';
COMMENT ON COLUMN "declarations"."outdated" IS 'Declared by an earlier patchlens. It is declared again when it is next read.';
COMMENT ON TABLE "patchlens_format" IS 'Marks the file as a store.';
COMMENT ON COLUMN "patchlens_format"."version" IS 'The format''s version.';
