-- A store of format 1 with one run, as SQL. It never changes: a new format gets a new file.
CREATE TABLE "chunks" ("run_id" VARCHAR, "chunk" INTEGER, "seconds" DOUBLE);
COMMENT ON TABLE "chunks" IS 'Progress marks. Each is committed with the rows of its chunk.';
COMMENT ON COLUMN "chunks"."run_id" IS 'The run.';
COMMENT ON COLUMN "chunks"."chunk" IS 'The chunk''s number.';
COMMENT ON COLUMN "chunks"."seconds" IS 'Time spent computing it.';
INSERT INTO chunks VALUES ('aade9ff32882', '0', '0.05955197599996609');
CREATE TABLE "declarations" ("name" VARCHAR, "declared_as" VARCHAR, "method" VARCHAR, "query" VARCHAR);
COMMENT ON TABLE "declarations" IS 'The tables and views that methods declared.';
COMMENT ON COLUMN "declarations"."name" IS 'Its name in this store.';
COMMENT ON COLUMN "declarations"."declared_as" IS 'The name that the method gave it. Differs for rows of an earlier row model.';
COMMENT ON COLUMN "declarations"."method" IS 'The method that owns it.';
COMMENT ON COLUMN "declarations"."query" IS 'A view''s query. Null for a table.';
INSERT INTO declarations VALUES ('patching', 'patching', 'patching', NULL);
INSERT INTO declarations VALUES ('patching_baselines', 'patching_baselines', 'patching', NULL);
INSERT INTO declarations VALUES ('patching_summary', 'patching_summary', 'patching', 'SELECT p.run_id, subset, site, layer, head, neuron, p.position, layout,
    CASE WHEN p.position = ''each'' THEN p.token_index END AS token_index,
    count(value) AS n, avg(value) AS mean, stddev_samp(value) / sqrt(count(value)) AS stderr,
    avg(value - unpatched) / (CASE WHEN abs(avg(clean - corrupt)) > 1e-6 * avg(abs(clean) + abs(corrupt)) + 1e-12 THEN avg(clean + corrupt - 2 * unpatched) END) AS effect,
    stddev_samp(value - unpatched) / sqrt(count(value)) / abs(CASE WHEN abs(avg(clean - corrupt)) > 1e-6 * avg(abs(clean) + abs(corrupt)) + 1e-12 THEN avg(clean + corrupt - 2 * unpatched) END) AS effect_stderr
FROM patching p JOIN patching_baselines b
    ON p.run_id = b.run_id AND p.example_id = b.example_id AND p.position = b.position
    AND coalesce(b.token_index = p.token_index, true)
GROUP BY ALL');
INSERT INTO declarations VALUES ('patching_printed_scores', 'patching_printed_scores', 'patching', 'SELECT run_id, subset, layer, head, position, effect, 1 / nullif(1 - effect, 0) AS score FROM patching_summary');
CREATE TABLE "examples" ("run_id" VARCHAR, "example_id" VARCHAR, "prompt" VARCHAR, "answer" VARCHAR, "wrong_answer" VARCHAR, "subset" VARCHAR, "problem" VARCHAR, "tags" JSON, "token_ids" INTEGER[], "tokens" VARCHAR[], "answer_ids" INTEGER[], "corrupt_ids" INTEGER[], "spans" JSON);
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
INSERT INTO examples VALUES ('aade9ff32882', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', '[0, 277, 264, 275, 317, 273]', '{"subject": [4]}');
INSERT INTO examples VALUES ('aade9ff32882', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', '[0, 277, 264, 275, 320, 273]', '{"subject": [4]}');
CREATE TABLE "patching" ("run_id" VARCHAR, "example_id" VARCHAR, "site" VARCHAR, "layer" BIGINT, "head" BIGINT, "neuron" BIGINT, "position" VARCHAR, "token_index" BIGINT, "value" DOUBLE);
COMMENT ON TABLE "patching" IS 'The metric with one component patched.';
COMMENT ON COLUMN "patching"."run_id" IS 'The run.';
COMMENT ON COLUMN "patching"."example_id" IS 'The example: see `examples`.';
COMMENT ON COLUMN "patching"."site" IS 'The activation site.';
COMMENT ON COLUMN "patching"."layer" IS 'The layer, from 0.';
COMMENT ON COLUMN "patching"."head" IS 'The head, from 0: a key-value head at `k` and `v`, else a query head.';
COMMENT ON COLUMN "patching"."neuron" IS 'The MLP neuron, from 0.';
COMMENT ON COLUMN "patching"."position" IS 'The position, as it was asked for.';
COMMENT ON COLUMN "patching"."token_index" IS 'The token''s index, from 0. Null if the position covers several tokens.';
COMMENT ON COLUMN "patching"."value" IS 'The raw metric under the patch.';
INSERT INTO patching VALUES ('aade9ff32882', '0', 'z', '1', '0', NULL, 'all', NULL, '0.2471318542957306');
INSERT INTO patching VALUES ('aade9ff32882', '0', 'z', '1', '1', NULL, 'all', NULL, '0.2823808193206787');
INSERT INTO patching VALUES ('aade9ff32882', '0', 'z', '1', '2', NULL, 'all', NULL, '0.7979872226715088');
INSERT INTO patching VALUES ('aade9ff32882', '0', 'z', '1', '3', NULL, 'all', NULL, '0.6766596436500549');
INSERT INTO patching VALUES ('aade9ff32882', '1', 'z', '1', '0', NULL, 'all', NULL, '-1.453627347946167');
INSERT INTO patching VALUES ('aade9ff32882', '1', 'z', '1', '1', NULL, 'all', NULL, '-1.314483404159546');
INSERT INTO patching VALUES ('aade9ff32882', '1', 'z', '1', '2', NULL, 'all', NULL, '-1.9573527574539185');
INSERT INTO patching VALUES ('aade9ff32882', '1', 'z', '1', '3', NULL, 'all', NULL, '-1.5750906467437744');
CREATE TABLE "patching_baselines" ("run_id" VARCHAR, "example_id" VARCHAR, "subset" VARCHAR, "position" VARCHAR, "token_index" BIGINT, "layout" VARCHAR, "clean" DOUBLE, "corrupt" DOUBLE, "unpatched" DOUBLE);
COMMENT ON TABLE "patching_baselines" IS 'The metric in the two runs that patching moves between.';
COMMENT ON COLUMN "patching_baselines"."run_id" IS 'The run.';
COMMENT ON COLUMN "patching_baselines"."example_id" IS 'The example: see `examples`.';
COMMENT ON COLUMN "patching_baselines"."subset" IS 'The group of examples, such as a subtask.';
COMMENT ON COLUMN "patching_baselines"."position" IS 'The position, as it was asked for.';
COMMENT ON COLUMN "patching_baselines"."token_index" IS 'The knocked-out token, where `each` has one baseline per token.';
COMMENT ON COLUMN "patching_baselines"."layout" IS 'For `each`: the prompt''s length and spans. Only prompts alike in these are averaged.';
COMMENT ON COLUMN "patching_baselines"."clean" IS 'The metric on the clean prompt.';
COMMENT ON COLUMN "patching_baselines"."corrupt" IS 'The metric on the corrupt prompt, or with the whole site knocked out.';
COMMENT ON COLUMN "patching_baselines"."unpatched" IS 'The one of those two that the patch starts from.';
INSERT INTO patching_baselines VALUES ('aade9ff32882', '0', NULL, 'all', NULL, NULL, '-0.6273549795150757', '0.4429463744163513', '0.4429463744163513');
INSERT INTO patching_baselines VALUES ('aade9ff32882', '1', NULL, 'all', NULL, NULL, '-1.497403860092163', '-1.711252212524414', '-1.711252212524414');
CREATE TABLE "patchlens_format" ("version" INTEGER);
COMMENT ON TABLE "patchlens_format" IS 'Marks the file as a store.';
COMMENT ON COLUMN "patchlens_format"."version" IS 'The format''s version.';
INSERT INTO patchlens_format VALUES ('1');
CREATE TABLE "runs" ("run_id" VARCHAR, "label" VARCHAR, "method" VARCHAR, "model" VARCHAR, "task" VARCHAR, "params" JSON, "model_options" JSON, "task_options" JSON, "status" VARCHAR, "error" VARCHAR, "started_at" TIMESTAMP, "finished_at" TIMESTAMP, "n_chunks" INTEGER, "n_layers" INTEGER, "n_heads" INTEGER, "model_revision" VARCHAR, "dtype" VARCHAR, "device" VARCHAR, "seed" BIGINT, "versions" JSON, "audit_error" DOUBLE, "fingerprint" VARCHAR);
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
INSERT INTO runs VALUES ('aade9ff32882', 'old', 'patching', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "mean", "reference": null, "site": "z", "positions": ["all"], "metric": "logit_diff", "direction": "denoise", "against": "corrupt", "layers": [1]}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 04:04:49.206189', '2027-01-04 04:04:50.024247', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "patching": "patchlens 0.1.0"}', '7.152557373046875e-07', '5b8f796c7217a454a6e7d877a3ce98cf9f39caf6e2b8f11be45cb928fc440df7');
CREATE TABLE "study_runs" ("study" VARCHAR, "step" VARCHAR, "run_id" VARCHAR);
COMMENT ON TABLE "study_runs" IS 'The runs behind each step of a study. One run can serve several studies.';
COMMENT ON COLUMN "study_runs"."study" IS 'The study''s name.';
COMMENT ON COLUMN "study_runs"."step" IS 'The step''s name.';
COMMENT ON COLUMN "study_runs"."run_id" IS 'The run.';
INSERT INTO study_runs VALUES ('a-study', 'a-step', 'aade9ff32882');
CREATE TABLE "tensors" ("run_id" VARCHAR, "name" VARCHAR, "data" BLOB);
COMMENT ON TABLE "tensors" IS 'Tensors that runs saved.';
COMMENT ON COLUMN "tensors"."run_id" IS 'The run.';
COMMENT ON COLUMN "tensors"."name" IS 'The tensor''s name within its run.';
COMMENT ON COLUMN "tensors"."data" IS 'A safetensors file with one entry, `tensor`.';
INSERT INTO tensors VALUES ('aade9ff32882', 'vector', '@\x00\x00\x00\x00\x00\x00\x00{\x22tensor\x22:{\x22dtype\x22:\x22F32\x22,\x22shape\x22:[2],\x22data_offsets\x22:[0,8]}}     \x00\x00\x80?\x00\x00\x00@');
CREATE VIEW patching_summary AS FROM (SELECT p.run_id, subset, site, layer, head, neuron, p.position, layout,
    CASE WHEN p.position = 'each' THEN p.token_index END AS token_index,
    count(value) AS n, avg(value) AS mean, stddev_samp(value) / sqrt(count(value)) AS stderr,
    avg(value - unpatched) / (CASE WHEN abs(avg(clean - corrupt)) > 1e-6 * avg(abs(clean) + abs(corrupt)) + 1e-12 THEN avg(clean + corrupt - 2 * unpatched) END) AS effect,
    stddev_samp(value - unpatched) / sqrt(count(value)) / abs(CASE WHEN abs(avg(clean - corrupt)) > 1e-6 * avg(abs(clean) + abs(corrupt)) + 1e-12 THEN avg(clean + corrupt - 2 * unpatched) END) AS effect_stderr
FROM patching p JOIN patching_baselines b
    ON p.run_id = b.run_id AND p.example_id = b.example_id AND p.position = b.position
    AND coalesce(b.token_index = p.token_index, true)
GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
COMMENT ON VIEW "patching_summary" IS 'The mean effect of each patch, per subset.';
COMMENT ON COLUMN "patching_summary"."run_id" IS 'The run.';
COMMENT ON COLUMN "patching_summary"."subset" IS 'The group of examples, such as a subtask.';
COMMENT ON COLUMN "patching_summary"."site" IS 'The activation site.';
COMMENT ON COLUMN "patching_summary"."layer" IS 'The layer, from 0.';
COMMENT ON COLUMN "patching_summary"."head" IS 'The head, from 0: a key-value head at `k` and `v`, else a query head.';
COMMENT ON COLUMN "patching_summary"."neuron" IS 'The MLP neuron, from 0.';
COMMENT ON COLUMN "patching_summary"."position" IS 'The position, as it was asked for.';
COMMENT ON COLUMN "patching_summary"."layout" IS 'For `each`: the length and spans of the prompts in this row.';
COMMENT ON COLUMN "patching_summary"."token_index" IS 'The token''s index, from 0. Null if the position covers several tokens.';
COMMENT ON COLUMN "patching_summary"."n" IS 'The number of examples.';
COMMENT ON COLUMN "patching_summary"."mean" IS 'The mean over examples.';
COMMENT ON COLUMN "patching_summary"."stderr" IS 'The standard error of the mean.';
COMMENT ON COLUMN "patching_summary"."effect" IS 'A ratio of means: 0 is no change, 1 the whole gap between clean and corrupt. Null if there is no gap.';
COMMENT ON COLUMN "patching_summary"."effect_stderr" IS 'The standard error of the mean change, over the gap.';
CREATE VIEW patching_printed_scores AS FROM (SELECT run_id, subset, layer, head, position, effect, 1 / nullif(1 - effect, 0) AS score FROM patching_summary) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
COMMENT ON VIEW "patching_printed_scores" IS 'The decision score as Dutta et al. print it.';
COMMENT ON COLUMN "patching_printed_scores"."run_id" IS 'The run.';
COMMENT ON COLUMN "patching_printed_scores"."subset" IS 'The group of examples, such as a subtask.';
COMMENT ON COLUMN "patching_printed_scores"."layer" IS 'The layer, from 0.';
COMMENT ON COLUMN "patching_printed_scores"."head" IS 'The head, from 0: a key-value head at `k` and `v`, else a query head.';
COMMENT ON COLUMN "patching_printed_scores"."position" IS 'The position, as it was asked for.';
COMMENT ON COLUMN "patching_printed_scores"."effect" IS 'Effect.';
COMMENT ON COLUMN "patching_printed_scores"."score" IS '1 / (1 - effect). It diverges as the effect nears 1.';
