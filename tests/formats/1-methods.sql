-- A store of format 1 with a small run of every built-in method and a training, as SQL. It never changes.
CREATE TABLE ablation(run_id VARCHAR, example_id VARCHAR, site VARCHAR, "position" VARCHAR, layer BIGINT, head BIGINT, neuron BIGINT, set_name VARCHAR, size BIGINT, "value" DOUBLE, baseline DOUBLE);
INSERT INTO "ablation" VALUES
('e25bf3f93bc6', '0', 'z', 'last', NULL, NULL, NULL, NULL, '2', '-6.617314338684082', '-6.6660871505737305'),
('e25bf3f93bc6', '1', 'z', 'last', NULL, NULL, NULL, NULL, '2', '-6.562297821044922', '-6.687687873840332'),
('e25bf3f93bc6', '2', 'z', 'last', NULL, NULL, NULL, NULL, '2', '-5.200690269470215', '-5.316225528717041');
CREATE TABLE attention(run_id VARCHAR, example_id VARCHAR, layer BIGINT, head BIGINT, query VARCHAR, "key" VARCHAR, mass DOUBLE);
INSERT INTO "attention" VALUES
('15beef255eee', '0', '0', '0', 'last', 'last', '0.18238294124603271'),
('15beef255eee', '0', '0', '1', 'last', 'last', '0.11966806650161743'),
('15beef255eee', '0', '0', '2', 'last', 'last', '0.040095482021570206'),
('15beef255eee', '0', '0', '3', 'last', 'last', '0.12294410914182663'),
('15beef255eee', '0', '1', '0', 'last', 'last', '0.6650843620300293'),
('15beef255eee', '0', '1', '1', 'last', 'last', '0.09817835688591003'),
('15beef255eee', '0', '1', '2', 'last', 'last', '0.008920799009501934'),
('15beef255eee', '0', '1', '3', 'last', 'last', '0.13520105183124542'),
('15beef255eee', '0', '2', '0', 'last', 'last', '0.05297662317752838'),
('15beef255eee', '0', '2', '1', 'last', 'last', '0.11403577774763107'),
('15beef255eee', '0', '2', '2', 'last', 'last', '0.07615265250205994'),
('15beef255eee', '0', '2', '3', 'last', 'last', '0.05303911119699478'),
('15beef255eee', '1', '0', '0', 'last', 'last', '0.21923957765102386'),
('15beef255eee', '1', '0', '1', 'last', 'last', '0.10495015978813171'),
('15beef255eee', '1', '0', '2', 'last', 'last', '0.030677029862999916'),
('15beef255eee', '1', '0', '3', 'last', 'last', '0.29546040296554565'),
('15beef255eee', '1', '1', '0', 'last', 'last', '0.07098560780286789'),
('15beef255eee', '1', '1', '1', 'last', 'last', '0.13620631396770477'),
('15beef255eee', '1', '1', '2', 'last', 'last', '0.17727819085121155'),
('15beef255eee', '1', '1', '3', 'last', 'last', '0.03925357386469841'),
('15beef255eee', '1', '2', '0', 'last', 'last', '0.5359026789665222'),
('15beef255eee', '1', '2', '1', 'last', 'last', '0.1222430095076561'),
('15beef255eee', '1', '2', '2', 'last', 'last', '0.24766167998313904'),
('15beef255eee', '1', '2', '3', 'last', 'last', '0.23514099419116974');
CREATE TABLE attention_patterns(run_id VARCHAR, example_id VARCHAR, layer BIGINT, head BIGINT, query_index BIGINT, key_index BIGINT, weight DOUBLE);
CREATE TABLE attribution(run_id VARCHAR, example_id VARCHAR, site VARCHAR, layer BIGINT, head BIGINT, neuron BIGINT, to_site VARCHAR, to_layer BIGINT, to_head BIGINT, estimate DOUBLE);
INSERT INTO "attribution" VALUES
('e8b376a21f2e', '0', 'z', '0', '0', NULL, NULL, NULL, NULL, '0.07804885506629944'),
('e8b376a21f2e', '0', 'z', '0', '1', NULL, NULL, NULL, NULL, '0.5485624074935913'),
('e8b376a21f2e', '0', 'z', '0', '2', NULL, NULL, NULL, NULL, '-1.0604259967803955'),
('e8b376a21f2e', '0', 'z', '0', '3', NULL, NULL, NULL, NULL, '0.3773025572299957'),
('e8b376a21f2e', '0', 'z', '1', '0', NULL, NULL, NULL, NULL, '-0.14788147807121277'),
('e8b376a21f2e', '0', 'z', '1', '1', NULL, NULL, NULL, NULL, '-0.0988401472568512'),
('e8b376a21f2e', '0', 'z', '1', '2', NULL, NULL, NULL, NULL, '0.4779687821865082'),
('e8b376a21f2e', '0', 'z', '1', '3', NULL, NULL, NULL, NULL, '0.35747936367988586'),
('e8b376a21f2e', '0', 'z', '2', '0', NULL, NULL, NULL, NULL, '-0.36502861976623535'),
('e8b376a21f2e', '0', 'z', '2', '1', NULL, NULL, NULL, NULL, '-0.12858761847019196'),
('e8b376a21f2e', '0', 'z', '2', '2', NULL, NULL, NULL, NULL, '-0.24520175158977509'),
('e8b376a21f2e', '0', 'z', '2', '3', NULL, NULL, NULL, NULL, '-0.10730386525392532'),
('e8b376a21f2e', '1', 'z', '0', '0', NULL, NULL, NULL, NULL, '1.7281533479690552'),
('e8b376a21f2e', '1', 'z', '0', '1', NULL, NULL, NULL, NULL, '-3.046481132507324'),
('e8b376a21f2e', '1', 'z', '0', '2', NULL, NULL, NULL, NULL, '-1.586536169052124'),
('e8b376a21f2e', '1', 'z', '0', '3', NULL, NULL, NULL, NULL, '0.1153072863817215'),
('e8b376a21f2e', '1', 'z', '1', '0', NULL, NULL, NULL, NULL, '0.39288702607154846'),
('e8b376a21f2e', '1', 'z', '1', '1', NULL, NULL, NULL, NULL, '0.30167683959007263'),
('e8b376a21f2e', '1', 'z', '1', '2', NULL, NULL, NULL, NULL, '-0.08252272009849548'),
('e8b376a21f2e', '1', 'z', '1', '3', NULL, NULL, NULL, NULL, '0.10589493811130524'),
('e8b376a21f2e', '1', 'z', '2', '0', NULL, NULL, NULL, NULL, '-0.09820868074893951'),
('e8b376a21f2e', '1', 'z', '2', '1', NULL, NULL, NULL, NULL, '-0.06302720308303833'),
('e8b376a21f2e', '1', 'z', '2', '2', NULL, NULL, NULL, NULL, '0.03433467820286751'),
('e8b376a21f2e', '1', 'z', '2', '3', NULL, NULL, NULL, NULL, '-0.37393924593925476'),
('e8b376a21f2e', '2', 'z', '0', '0', NULL, NULL, NULL, NULL, '-1.0379571914672852'),
('e8b376a21f2e', '2', 'z', '0', '1', NULL, NULL, NULL, NULL, '0.18349404633045197'),
('e8b376a21f2e', '2', 'z', '0', '2', NULL, NULL, NULL, NULL, '-2.888587713241577'),
('e8b376a21f2e', '2', 'z', '0', '3', NULL, NULL, NULL, NULL, '-0.061259474605321884'),
('e8b376a21f2e', '2', 'z', '1', '0', NULL, NULL, NULL, NULL, '0.11152410507202148'),
('e8b376a21f2e', '2', 'z', '1', '1', NULL, NULL, NULL, NULL, '-0.30622243881225586'),
('e8b376a21f2e', '2', 'z', '1', '2', NULL, NULL, NULL, NULL, '-0.1038743257522583'),
('e8b376a21f2e', '2', 'z', '1', '3', NULL, NULL, NULL, NULL, '0.6050352454185486'),
('e8b376a21f2e', '2', 'z', '2', '0', NULL, NULL, NULL, NULL, '-0.015274330973625183'),
('e8b376a21f2e', '2', 'z', '2', '1', NULL, NULL, NULL, NULL, '-0.20905254781246185'),
('e8b376a21f2e', '2', 'z', '2', '2', NULL, NULL, NULL, NULL, '0.405034601688385'),
('e8b376a21f2e', '2', 'z', '2', '3', NULL, NULL, NULL, NULL, '0.011263694614171982');
CREATE TABLE attribution_exact(run_id VARCHAR, example_id VARCHAR, site VARCHAR, layer BIGINT, head BIGINT, neuron BIGINT, to_site VARCHAR, to_layer BIGINT, to_head BIGINT, "exact" DOUBLE);
INSERT INTO "attribution_exact" VALUES
('e8b376a21f2e', '0', 'z', '0', '2', NULL, NULL, NULL, NULL, '-0.8555545210838318'),
('e8b376a21f2e', '0', 'z', '0', '1', NULL, NULL, NULL, NULL, '-0.3563418388366699'),
('e8b376a21f2e', '1', 'z', '0', '2', NULL, NULL, NULL, NULL, '1.4658570289611816'),
('e8b376a21f2e', '1', 'z', '0', '1', NULL, NULL, NULL, NULL, '-1.1765766143798828'),
('e8b376a21f2e', '2', 'z', '0', '2', NULL, NULL, NULL, NULL, '-0.47901368141174316'),
('e8b376a21f2e', '2', 'z', '0', '1', NULL, NULL, NULL, NULL, '0.39994335174560547');
CREATE TABLE chunks(run_id VARCHAR, chunk INTEGER, "seconds" DOUBLE);
INSERT INTO "chunks" VALUES
('039f0af979f7', '0', '0.029144782000003033'),
('7dbae67577ef', '0', '0.0209659559998272'),
('ba4b9272cb6d', '0', '0.0057330050001382915'),
('0ed8f950ea1a', '0', '0.007716815999856408'),
('e25bf3f93bc6', '0', '0.007725488000005498'),
('e8b376a21f2e', '0', '0.013559555000028922'),
('55468bda320c', '0', '0.026022932999921977'),
('256d9adad8f4', '0', '0.0240125430000262'),
('3107d9bdd11f', '0', '0.007277090000116004'),
('97a8e145a999', '0', '0.16351123200001894'),
('15beef255eee', '0', '0.007905287000085082'),
('3d0a71c3a420', '0', '0.005673916999967332'),
('22906c9b57cd', '0', '0.007783074000144552'),
('226375d7f2ea', '0', '0.0004452250000213098'),
('4ba2bd2fc6ec', '0', '0.0005932960000336607'),
('7a7fcb74715c', '0', '0.01708214100017358'),
('639c83f7eefa', '0', '0.5702565309998135'),
('639c83f7eefa', '1', '0.03499844699990717');
CREATE TABLE context_abidance(run_id VARCHAR, example_id VARCHAR, layer BIGINT, head BIGINT, tokens BIGINT, abiding BIGINT);
CREATE TABLE declarations("name" VARCHAR, declared_as VARCHAR, "method" VARCHAR, query VARCHAR);
INSERT INTO "declarations" VALUES
('patching', 'patching', 'patching', NULL),
('patching_baselines', 'patching_baselines', 'patching', NULL),
('patching_summary', 'patching_summary', 'patching', 'SELECT p.run_id, subset, site, layer, head, neuron, p.position, layout,
    CASE WHEN p.position = ''each'' THEN p.token_index END AS token_index,
    count(value) AS n, avg(value) AS mean, stddev_samp(value) / sqrt(count(value)) AS stderr,
    avg(value - unpatched) / (CASE WHEN abs(avg(clean - corrupt)) > 1e-6 * avg(abs(clean) + abs(corrupt)) + 1e-12 THEN avg(clean + corrupt - 2 * unpatched) END) AS effect,
    stddev_samp(value - unpatched) / sqrt(count(value)) / abs(CASE WHEN abs(avg(clean - corrupt)) > 1e-6 * avg(abs(clean) + abs(corrupt)) + 1e-12 THEN avg(clean + corrupt - 2 * unpatched) END) AS effect_stderr
FROM patching p JOIN patching_baselines b
    ON p.run_id = b.run_id AND p.example_id = b.example_id AND p.position = b.position
    AND coalesce(b.token_index = p.token_index, true)
GROUP BY ALL'),
('patching_printed_scores', 'patching_printed_scores', 'patching', 'SELECT run_id, subset, layer, head, position, effect, 1 / nullif(1 - effect, 0) AS score FROM patching_summary'),
('evaluation', 'evaluation', 'evaluate', NULL),
('evaluation_summary', 'evaluation_summary', 'evaluate', 'SELECT run_id, subset, count(*) AS n, avg(correct::INT) AS accuracy, avg(answer_prob) AS answer_prob,
    avg(completion_correct::INT) AS completion_accuracy, avg(value) AS mean,
    stddev_samp(value) / sqrt(count(value)) AS stderr
FROM evaluation JOIN examples USING (run_id, example_id) GROUP BY ALL'),
('ablation', 'ablation', 'ablation', NULL),
('ablation_summary', 'ablation_summary', 'ablation', 'SELECT run_id, subset, site, position, layer, head, neuron, set_name, size, count(value) AS n,
    avg(value) AS mean, stddev_samp(value) / sqrt(count(value)) AS stderr, avg(baseline) AS baseline,
    avg(value - baseline) AS change, avg(value) / nullif(avg(baseline), 0) AS relative
FROM ablation JOIN examples USING (run_id, example_id) GROUP BY ALL'),
('attribution', 'attribution', 'attribution', NULL),
('attribution_exact', 'attribution_exact', 'attribution', NULL),
('attribution_summary', 'attribution_summary', 'attribution', 'SELECT run_id, subset, site, layer, head, neuron, to_site, to_layer, to_head, count(estimate) AS n, avg(estimate) AS estimate,
    stddev_samp(estimate) / sqrt(count(estimate)) AS stderr, avg(exact) AS exact
FROM (FROM attribution UNION ALL BY NAME FROM attribution_exact) JOIN examples USING (run_id, example_id)
GROUP BY ALL'),
('path_patching', 'path_patching', 'path-patching', NULL),
('path_patching_summary', 'path_patching_summary', 'path-patching', 'SELECT run_id, subset, layer, head, count(value) AS n, avg(value) AS mean,
    avg(value - clean) / nullif(avg(clean), 0) AS relative_change,
    stddev_samp(value - clean) / sqrt(count(value)) / nullif(abs(avg(clean)), 0) AS stderr
FROM path_patching JOIN examples USING (run_id, example_id) GROUP BY ALL'),
('faithfulness', 'faithfulness', 'faithfulness', NULL),
('faithfulness_summary', 'faithfulness_summary', 'faithfulness', 'SELECT run_id, subset, ranking, k, count(value) AS n, avg(value) AS mean,
    stddev_samp(value) / sqrt(count(value)) AS stderr,
        avg(value - empty) / nullif(avg("full" - empty), 0) AS faithfulness
FROM faithfulness JOIN examples USING (run_id, example_id) GROUP BY ALL'),
('logit_lens', 'logit_lens', 'logit-lens', NULL),
('context_abidance', 'context_abidance', 'logit-lens', NULL),
('logit_lens_summary', 'logit_lens_summary', 'logit-lens', 'SELECT run_id, subset, site, layer, head, position,
    CASE WHEN several THEN l.token_index END AS token_index, count(*) AS n,
    avg(answer_prob) AS answer_prob, median(answer_rank) AS median_rank,
    avg((answer_rank = 0)::INT) AS top_share
FROM logit_lens l JOIN examples USING (run_id, example_id)
JOIN (SELECT run_id, position, count(DISTINCT (example_id, token_index)) > count(DISTINCT example_id) AS
several
      FROM logit_lens GROUP BY ALL) USING (run_id, position)
GROUP BY ALL'),
('answer_writers', 'answer_writers', 'logit-lens', 'SELECT run_id, example_id, subset, layer, head, answer_prob FROM logit_lens
JOIN examples USING (run_id, example_id)
WHERE site = ''result'' AND position = ''last'' AND answer_rank = 0'),
('context_abidance_summary', 'context_abidance_summary', 'logit-lens', 'SELECT run_id, subset, layer, head, count(*) AS n, sum(abiding) / nullif(sum(a.tokens), 0) AS abidance
FROM context_abidance a JOIN examples USING (run_id, example_id) GROUP BY ALL'),
('logit_attribution', 'logit_attribution', 'logit-attribution', NULL),
('logit_attribution_summary', 'logit_attribution_summary', 'logit-attribution', 'SELECT run_id, subset, site, layer, head, count(*) AS n, avg(share) AS mean,
    stddev_samp(share) / sqrt(count(*)) AS stderr
FROM logit_attribution JOIN examples USING (run_id, example_id) GROUP BY ALL'),
('attention', 'attention', 'attention', NULL),
('attention_patterns', 'attention_patterns', 'attention', NULL),
('attention_summary', 'attention_summary', 'attention', 'SELECT run_id, subset, layer, head, query, key, count(*) AS n, avg(mass) AS mean,
    stddev_samp(mass) / sqrt(count(*)) AS stderr
FROM attention JOIN examples USING (run_id, example_id) GROUP BY ALL'),
('flow_nodes', 'flow_nodes', 'flow', NULL),
('flow_trees', 'flow_trees', 'flow', NULL),
('flow_summary', 'flow_summary', 'flow', 'SELECT run_id, subset, count(*) AS n, count_if(writers = 0) AS without_writer, avg(writers) AS writers,
avg(nodes) AS nodes, count_if(cut) AS cut FROM flow_trees JOIN examples USING (run_id, example_id)
GROUP BY ALL'),
('answer_sources', 'answer_sources', 'flow', 'SELECT run_id, subset, region, layer, head, count(DISTINCT example_id) AS n
FROM flow_nodes JOIN examples USING (run_id, example_id) WHERE reads_answer GROUP BY ALL'),
('generations', 'generations', 'generate', NULL),
('probes', 'probes', 'probing', NULL),
('probe_samples', 'probe_samples', 'probing', NULL),
('probe_summary', 'probe_summary', 'probing', 'SELECT *, score - control AS selectivity,
CASE WHEN measure = ''accuracy'' THEN sqrt(score * (1 - score) / n_test) END AS stderr FROM probes'),
('tag_counts', 'tag_counts', 'histogram', NULL),
('histogram', 'histogram', 'histogram', 'SELECT run_id, tag, value, sum(n)::BIGINT AS n FROM tag_counts GROUP BY ALL'),
('spectrum', 'spectrum', 'spectrum', NULL),
('spectrum_components', 'spectrum_components', 'spectrum', NULL),
('spectrum_summary', 'spectrum_summary', 'spectrum', 'SELECT run_id, weight, matrix, count(*) AS components, 1 / sum(variance_share ** 2) AS effective_rank,
sum(variance_share * fourier_concentration) AS fourier_concentration FROM spectrum GROUP BY ALL'),
('training', 'training', 'toy', NULL),
('training_summary', 'training_summary', 'toy', 'SELECT *, max(test_accuracy) OVER (PARTITION BY run_id) AS best_test_accuracy FROM training
QUALIFY epoch = max(epoch) OVER (PARTITION BY run_id)');
CREATE TABLE evaluation(run_id VARCHAR, example_id VARCHAR, top_token VARCHAR, correct BOOLEAN, answer_prob DOUBLE, answer_rank BIGINT, completion_correct BOOLEAN, "value" DOUBLE);
INSERT INTO "evaluation" VALUES
('ba4b9272cb6d', '0', '', 'false', '0.0012733715120702982', '192', NULL, '-6.6660871505737305'),
('ba4b9272cb6d', '1', 'r', 'false', '0.0012461607111617923', '196', NULL, '-6.687687873840332'),
('ba4b9272cb6d', '2', 'g', 'false', '0.004911256022751331', '57', NULL, '-5.316225528717041'),
('0ed8f950ea1a', '0', '', 'false', '0.0012733715120702982', '192', NULL, '0.001273370929993689'),
('0ed8f950ea1a', '1', 'r', 'false', '0.0012461607111617923', '196', NULL, '0.0012461612932384014'),
('0ed8f950ea1a', '2', 'g', 'false', '0.004911256022751331', '57', NULL, '0.004911253694444895');
CREATE TABLE examples(run_id VARCHAR, example_id VARCHAR, prompt VARCHAR, answer VARCHAR, wrong_answer VARCHAR, subset VARCHAR, problem VARCHAR, tags JSON, token_ids INTEGER[], tokens VARCHAR[], answer_ids INTEGER[], corrupt_ids INTEGER[], spans JSON);
INSERT INTO "examples" VALUES
('039f0af979f7', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', '[0, 277, 264, 275, 317, 273]', '{"subject": [4]}'),
('039f0af979f7', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', '[0, 277, 264, 275, 320, 273]', '{"subject": [4]}'),
('039f0af979f7', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 320, 273]', '[<s>, The, '' capital'', '' of'', '' Spain'', '' is'']', '[318]', '[0, 277, 264, 275, 310, 273]', '{"subject": [4]}'),
('7dbae67577ef', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', '[0, 277, 264, 275, 317, 273]', '{"subject": [4]}'),
('7dbae67577ef', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', '[0, 277, 264, 275, 320, 273]', '{"subject": [4]}'),
('7dbae67577ef', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 320, 273]', '[<s>, The, '' capital'', '' of'', '' Spain'', '' is'']', '[318]', '[0, 277, 264, 275, 310, 273]', '{"subject": [4]}'),
('7dbae67577ef', '3', 'The capital of Japan is', 'Tokyo', 'Paris', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 310, 273]', '[<s>, The, '' capital'', '' of'', '' Japan'', '' is'']', '[321]', '[0, 277, 264, 275, 316, 273]', '{"subject": [4]}'),
('7dbae67577ef', '4', 'We know that the capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 270, 276, 291, 290, 264, 275, 316, 273]', '[<s>, We, '' know'', '' that'', '' the'', '' capital'', '' of'', '' France'', '' is'']', '[319]', '[0, 270, 276, 291, 290, 264, 275, 317, 273]', '{"subject": [7]}'),
('7dbae67577ef', '5', 'We know that the capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 270, 276, 291, 290, 264, 275, 317, 273]', '[<s>, We, '' know'', '' that'', '' the'', '' capital'', '' of'', '' Italy'', '' is'']', '[313]', '[0, 270, 276, 291, 290, 264, 275, 320, 273]', '{"subject": [7]}'),
('ba4b9272cb6d', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', NULL, '{"subject": [4]}'),
('ba4b9272cb6d', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', NULL, '{"subject": [4]}'),
('ba4b9272cb6d', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 320, 273]', '[<s>, The, '' capital'', '' of'', '' Spain'', '' is'']', '[318]', NULL, '{"subject": [4]}'),
('0ed8f950ea1a', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', NULL, '{"subject": [4]}'),
('0ed8f950ea1a', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', NULL, '{"subject": [4]}'),
('0ed8f950ea1a', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 320, 273]', '[<s>, The, '' capital'', '' of'', '' Spain'', '' is'']', '[318]', NULL, '{"subject": [4]}'),
('e25bf3f93bc6', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', NULL, '{"subject": [4]}'),
('e25bf3f93bc6', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', NULL, '{"subject": [4]}'),
('e25bf3f93bc6', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 320, 273]', '[<s>, The, '' capital'', '' of'', '' Spain'', '' is'']', '[318]', NULL, '{"subject": [4]}'),
('e8b376a21f2e', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', '[0, 277, 264, 275, 317, 273]', '{"subject": [4]}'),
('e8b376a21f2e', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', '[0, 277, 264, 275, 320, 273]', '{"subject": [4]}'),
('e8b376a21f2e', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 320, 273]', '[<s>, The, '' capital'', '' of'', '' Spain'', '' is'']', '[318]', '[0, 277, 264, 275, 310, 273]', '{"subject": [4]}'),
('55468bda320c', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', '[0, 277, 264, 275, 317, 273]', '{"subject": [4]}'),
('55468bda320c', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', '[0, 277, 264, 275, 320, 273]', '{"subject": [4]}'),
('55468bda320c', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 320, 273]', '[<s>, The, '' capital'', '' of'', '' Spain'', '' is'']', '[318]', '[0, 277, 264, 275, 310, 273]', '{"subject": [4]}'),
('256d9adad8f4', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', '[0, 277, 264, 275, 317, 273]', '{"subject": [4]}'),
('256d9adad8f4', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', '[0, 277, 264, 275, 320, 273]', '{"subject": [4]}'),
('256d9adad8f4', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 320, 273]', '[<s>, The, '' capital'', '' of'', '' Spain'', '' is'']', '[318]', '[0, 277, 264, 275, 310, 273]', '{"subject": [4]}'),
('3107d9bdd11f', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', NULL, '{"subject": [4]}'),
('3107d9bdd11f', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', NULL, '{"subject": [4]}'),
('3107d9bdd11f', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 320, 273]', '[<s>, The, '' capital'', '' of'', '' Spain'', '' is'']', '[318]', NULL, '{"subject": [4]}'),
('97a8e145a999', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', NULL, '{"subject": [4]}'),
('97a8e145a999', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', NULL, '{"subject": [4]}'),
('15beef255eee', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', NULL, '{"subject": [4]}'),
('15beef255eee', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', NULL, '{"subject": [4]}'),
('3d0a71c3a420', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', NULL, '{"subject": [4]}'),
('22906c9b57cd', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', NULL, '{"subject": [4]}'),
('22906c9b57cd', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', NULL, '{"subject": [4]}'),
('22906c9b57cd', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 320, 273]', '[<s>, The, '' capital'', '' of'', '' Spain'', '' is'']', '[318]', NULL, '{"subject": [4]}'),
('226375d7f2ea', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 316, 273]', '[<s>, The, '' capital'', '' of'', '' France'', '' is'']', '[319]', NULL, '{"subject": [4]}'),
('226375d7f2ea', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 317, 273]', '[<s>, The, '' capital'', '' of'', '' Italy'', '' is'']', '[313]', NULL, '{"subject": [4]}'),
('226375d7f2ea', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 277, 264, 275, 320, 273]', '[<s>, The, '' capital'', '' of'', '' Spain'', '' is'']', '[318]', NULL, '{"subject": [4]}'),
('226375d7f2ea', '3', 'The capital of Japan is', 'Tokyo', 'Paris', NULL, NULL, '{"region": "east"}', '[0, 277, 264, 275, 310, 273]', '[<s>, The, '' capital'', '' of'', '' Japan'', '' is'']', '[321]', NULL, '{"subject": [4]}'),
('226375d7f2ea', '4', 'We know that the capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 270, 276, 291, 290, 264, 275, 316, 273]', '[<s>, We, '' know'', '' that'', '' the'', '' capital'', '' of'', '' France'', '' is'']', '[319]', NULL, '{"subject": [7]}'),
('226375d7f2ea', '5', 'We know that the capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 270, 276, 291, 290, 264, 275, 317, 273]', '[<s>, We, '' know'', '' that'', '' the'', '' capital'', '' of'', '' Italy'', '' is'']', '[313]', NULL, '{"subject": [7]}'),
('226375d7f2ea', '6', 'We know that the capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 270, 276, 291, 290, 264, 275, 320, 273]', '[<s>, We, '' know'', '' that'', '' the'', '' capital'', '' of'', '' Spain'', '' is'']', '[318]', NULL, '{"subject": [7]}'),
('226375d7f2ea', '7', 'We know that the capital of Japan is', 'Tokyo', 'Paris', NULL, NULL, '{"region": "east"}', '[0, 270, 276, 291, 290, 264, 275, 310, 273]', '[<s>, We, '' know'', '' that'', '' the'', '' capital'', '' of'', '' Japan'', '' is'']', '[321]', NULL, '{"subject": [7]}'),
('226375d7f2ea', '8', 'We know France and its capital', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[0, 270, 276, 316, 293, 292, 264]', '[<s>, We, '' know'', '' France'', '' and'', '' its'', '' capital'']', '[319]', NULL, '{"subject": [3]}'),
('226375d7f2ea', '9', 'We know Italy and its capital', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[0, 270, 276, 317, 293, 292, 264]', '[<s>, We, '' know'', '' Italy'', '' and'', '' its'', '' capital'']', '[313]', NULL, '{"subject": [3]}'),
('226375d7f2ea', '10', 'We know Spain and its capital', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[0, 270, 276, 320, 293, 292, 264]', '[<s>, We, '' know'', '' Spain'', '' and'', '' its'', '' capital'']', '[318]', NULL, '{"subject": [3]}'),
('226375d7f2ea', '11', 'We know Japan and its capital', 'Tokyo', 'Paris', NULL, NULL, '{"region": "east"}', '[0, 270, 276, 310, 293, 292, 264]', '[<s>, We, '' know'', '' Japan'', '' and'', '' its'', '' capital'']', '[321]', NULL, '{"subject": [3]}'),
('4ba2bd2fc6ec', '0', 'The capital of France is', 'Paris', 'Rome', NULL, NULL, '{"region": "west"}', '[]', '[]', '[]', NULL, '{}'),
('4ba2bd2fc6ec', '1', 'The capital of Italy is', 'Rome', 'Madrid', NULL, NULL, '{"region": "east"}', '[]', '[]', '[]', NULL, '{}'),
('4ba2bd2fc6ec', '2', 'The capital of Spain is', 'Madrid', 'Tokyo', NULL, NULL, '{"region": "west"}', '[]', '[]', '[]', NULL, '{}');
CREATE TABLE faithfulness(run_id VARCHAR, example_id VARCHAR, ranking VARCHAR, k BIGINT, "value" DOUBLE, "full" DOUBLE, empty DOUBLE);
INSERT INTO "faithfulness" VALUES
('256d9adad8f4', '0', 'given', '0', '0.4429464042186737', '-0.6273549795150757', '0.4429464042186737'),
('256d9adad8f4', '0', 'given', '1', '0.3569670617580414', '-0.6273549795150757', '0.4429464042186737'),
('256d9adad8f4', '0', 'given', '2', '0.3264773488044739', '-0.6273549795150757', '0.4429464042186737'),
('256d9adad8f4', '0', 'given', '3', '-0.6275366544723511', '-0.6273549795150757', '0.4429464042186737'),
('256d9adad8f4', '0', 'random', '0', '0.4429464042186737', '-0.6273549795150757', '0.4429464042186737'),
('256d9adad8f4', '0', 'random', '1', '0.2244899719953537', '-0.6273549795150757', '0.4429464042186737'),
('256d9adad8f4', '0', 'random', '2', '0.16142603754997253', '-0.6273549795150757', '0.4429464042186737'),
('256d9adad8f4', '0', 'random', '3', '-0.031800925731658936', '-0.6273549795150757', '0.4429464042186737'),
('256d9adad8f4', '1', 'given', '0', '-1.7112516164779663', '-1.497403860092163', '-1.7112516164779663'),
('256d9adad8f4', '1', 'given', '1', '-1.7494258880615234', '-1.497403860092163', '-1.7112516164779663'),
('256d9adad8f4', '1', 'given', '2', '-1.7219185829162598', '-1.497403860092163', '-1.7112516164779663'),
('256d9adad8f4', '1', 'given', '3', '-1.5656397342681885', '-1.497403860092163', '-1.7112516164779663'),
('256d9adad8f4', '1', 'random', '0', '-1.7112516164779663', '-1.497403860092163', '-1.7112516164779663'),
('256d9adad8f4', '1', 'random', '1', '-1.7054197788238525', '-1.497403860092163', '-1.7112516164779663'),
('256d9adad8f4', '1', 'random', '2', '-1.7093497514724731', '-1.497403860092163', '-1.7112516164779663'),
('256d9adad8f4', '1', 'random', '3', '-0.5024740695953369', '-1.497403860092163', '-1.7112516164779663'),
('256d9adad8f4', '2', 'given', '0', '2.1700196266174316', '2.4357657432556152', '2.1700196266174316'),
('256d9adad8f4', '2', 'given', '1', '2.5017216205596924', '2.4357657432556152', '2.1700196266174316'),
('256d9adad8f4', '2', 'given', '2', '2.625674247741699', '2.4357657432556152', '2.1700196266174316'),
('256d9adad8f4', '2', 'given', '3', '2.315309524536133', '2.4357657432556152', '2.1700196266174316'),
('256d9adad8f4', '2', 'random', '0', '2.1700196266174316', '2.4357657432556152', '2.1700196266174316'),
('256d9adad8f4', '2', 'random', '1', '2.156913995742798', '2.4357657432556152', '2.1700196266174316'),
('256d9adad8f4', '2', 'random', '2', '2.1430845260620117', '2.4357657432556152', '2.1700196266174316'),
('256d9adad8f4', '2', 'random', '3', '1.9059985876083374', '2.4357657432556152', '2.1700196266174316');
CREATE TABLE flow_nodes(run_id VARCHAR, example_id VARCHAR, node_id BIGINT, parent_id BIGINT, depth BIGINT, layer BIGINT, head BIGINT, target_position BIGINT, source_position BIGINT, written VARCHAR, probability DOUBLE, source_token VARCHAR, source_content VARCHAR, region VARCHAR, reads_answer BOOLEAN);
CREATE TABLE flow_trees(run_id VARCHAR, example_id VARCHAR, writers BIGINT, nodes BIGINT, cut BOOLEAN);
INSERT INTO "flow_trees" VALUES
('3d0a71c3a420', '0', '0', '0', 'false');
CREATE TABLE generations(run_id VARCHAR, example_id VARCHAR, "text" VARCHAR, token_ids BIGINT[]);
INSERT INTO "generations" VALUES
('22906c9b57cd', '0', '', '[195, 216]'),
('22906c9b57cd', '1', 'rN', '[83, 47]'),
('22906c9b57cd', '2', 'gr', '[72, 83]');
CREATE TABLE logit_attribution(run_id VARCHAR, example_id VARCHAR, site VARCHAR, layer BIGINT, head BIGINT, "share" DOUBLE);
INSERT INTO "logit_attribution" VALUES
('97a8e145a999', '0', 'embed', NULL, NULL, '-0.20673392713069916'),
('97a8e145a999', '1', 'embed', NULL, NULL, '-0.03345273435115814'),
('97a8e145a999', '0', 'result', '0', '0', '-0.07894865423440933'),
('97a8e145a999', '0', 'result', '0', '1', '-0.015507005155086517'),
('97a8e145a999', '0', 'result', '0', '2', '-0.12748172879219055'),
('97a8e145a999', '0', 'result', '0', '3', '-0.03273126482963562'),
('97a8e145a999', '0', 'result', '1', '0', '-0.15655387938022614'),
('97a8e145a999', '0', 'result', '1', '1', '-0.2615884840488434'),
('97a8e145a999', '0', 'result', '1', '2', '0.3582126200199127'),
('97a8e145a999', '0', 'result', '1', '3', '-0.22131451964378357'),
('97a8e145a999', '0', 'result', '2', '0', '0.010619033128023148'),
('97a8e145a999', '0', 'result', '2', '1', '0.22904539108276367'),
('97a8e145a999', '0', 'result', '2', '2', '-0.15327364206314087'),
('97a8e145a999', '0', 'result', '2', '3', '-0.02125714346766472'),
('97a8e145a999', '1', 'result', '0', '0', '-0.11020847409963608'),
('97a8e145a999', '1', 'result', '0', '1', '0.1951236128807068'),
('97a8e145a999', '1', 'result', '0', '2', '0.00515817292034626'),
('97a8e145a999', '1', 'result', '0', '3', '0.0744640976190567'),
('97a8e145a999', '1', 'result', '1', '0', '0.11129345744848251'),
('97a8e145a999', '1', 'result', '1', '1', '-0.02586107887327671'),
('97a8e145a999', '1', 'result', '1', '2', '0.1296410858631134'),
('97a8e145a999', '1', 'result', '1', '3', '0.09162338078022003'),
('97a8e145a999', '1', 'result', '2', '0', '-0.136478990316391'),
('97a8e145a999', '1', 'result', '2', '1', '-0.042022477835416794'),
('97a8e145a999', '1', 'result', '2', '2', '-0.09943729639053345'),
('97a8e145a999', '1', 'result', '2', '3', '0.18605415523052216'),
('97a8e145a999', '0', 'attn_bias', '0', NULL, '1.0863002053440596e-08'),
('97a8e145a999', '0', 'attn_bias', '1', NULL, '-1.2603326382532032e-08'),
('97a8e145a999', '0', 'attn_bias', '2', NULL, '1.40220794975221e-08'),
('97a8e145a999', '1', 'attn_bias', '0', NULL, '-3.1792250609896655e-08'),
('97a8e145a999', '1', 'attn_bias', '1', NULL, '4.517440288509533e-08'),
('97a8e145a999', '1', 'attn_bias', '2', NULL, '5.944080783137906e-10'),
('97a8e145a999', '0', 'mlp_out', '0', NULL, '-0.43382754921913147'),
('97a8e145a999', '0', 'mlp_out', '1', NULL, '0.16699527204036713'),
('97a8e145a999', '0', 'mlp_out', '2', NULL, '0.7492460012435913'),
('97a8e145a999', '1', 'mlp_out', '0', NULL, '-0.11664900183677673'),
('97a8e145a999', '1', 'mlp_out', '1', NULL, '-0.5515769720077515'),
('97a8e145a999', '1', 'mlp_out', '2', NULL, '0.17072749137878418'),
('97a8e145a999', '0', 'bias', NULL, NULL, '0.0'),
('97a8e145a999', '1', 'bias', NULL, NULL, '0.0');
CREATE TABLE logit_lens(run_id VARCHAR, example_id VARCHAR, site VARCHAR, layer BIGINT, head BIGINT, "position" VARCHAR, token_index BIGINT, top_token VARCHAR, top_prob DOUBLE, top_tokens VARCHAR[], answer_prob DOUBLE, answer_rank BIGINT);
INSERT INTO "logit_lens" VALUES
('3107d9bdd11f', '0', 'resid_post', '0', NULL, 'last', '5', '(', '0.045181166380643845', NULL, '0.0004980373196303844', '293'),
('3107d9bdd11f', '0', 'resid_post', '1', NULL, 'last', '5', 'g', '0.04048340395092964', NULL, '0.0005151546210981905', '290'),
('3107d9bdd11f', '0', 'resid_post', '2', NULL, 'last', '5', '', '0.05075652897357941', NULL, '0.001273370929993689', '192'),
('3107d9bdd11f', '1', 'resid_post', '0', NULL, 'last', '5', ']', '0.05610062554478645', NULL, '0.0014495821669697762', '168'),
('3107d9bdd11f', '1', 'resid_post', '1', NULL, 'last', '5', 'g', '0.05745140463113785', NULL, '0.0009796813828870654', '212'),
('3107d9bdd11f', '1', 'resid_post', '2', NULL, 'last', '5', 'r', '0.041688576340675354', NULL, '0.0012461607111617923', '196'),
('3107d9bdd11f', '2', 'resid_post', '0', NULL, 'last', '5', '�', '0.12437138706445694', NULL, '0.00016714328376110643', '342'),
('3107d9bdd11f', '2', 'resid_post', '1', NULL, 'last', '5', '�', '0.03608272969722748', NULL, '0.0003662182716652751', '313'),
('3107d9bdd11f', '2', 'resid_post', '2', NULL, 'last', '5', 'g', '0.021371323615312576', NULL, '0.004911256022751331', '57');
CREATE TABLE patching(run_id VARCHAR, example_id VARCHAR, site VARCHAR, layer BIGINT, head BIGINT, neuron BIGINT, "position" VARCHAR, token_index BIGINT, "value" DOUBLE);
INSERT INTO "patching" VALUES
('039f0af979f7', '0', 'z', '0', '0', NULL, 'last', '5', '0.45704373717308044'),
('039f0af979f7', '0', 'z', '0', '1', NULL, 'last', '5', '-0.020113907754421234'),
('039f0af979f7', '0', 'z', '0', '2', NULL, 'last', '5', '-0.32617366313934326'),
('039f0af979f7', '0', 'z', '0', '3', NULL, 'last', '5', '0.09513658285140991'),
('039f0af979f7', '1', 'z', '0', '0', NULL, 'last', '5', '-0.2188825011253357'),
('039f0af979f7', '1', 'z', '0', '1', NULL, 'last', '5', '-2.921203136444092'),
('039f0af979f7', '1', 'z', '0', '2', NULL, 'last', '5', '0.03312268853187561'),
('039f0af979f7', '1', 'z', '0', '3', NULL, 'last', '5', '-1.2824715375900269'),
('039f0af979f7', '2', 'z', '0', '0', NULL, 'last', '5', '2.2927727699279785'),
('039f0af979f7', '2', 'z', '0', '1', NULL, 'last', '5', '2.542670249938965'),
('039f0af979f7', '2', 'z', '0', '2', NULL, 'last', '5', '1.8624963760375977'),
('039f0af979f7', '2', 'z', '0', '3', NULL, 'last', '5', '2.3484764099121094'),
('7dbae67577ef', '0', 'z', '1', '0', NULL, 'all', NULL, '0.2471320927143097'),
('7dbae67577ef', '0', 'z', '1', '1', NULL, 'all', NULL, '0.2823808193206787'),
('7dbae67577ef', '0', 'z', '1', '2', NULL, 'all', NULL, '0.7979872822761536'),
('7dbae67577ef', '0', 'z', '1', '3', NULL, 'all', NULL, '0.6766595244407654'),
('7dbae67577ef', '1', 'z', '1', '0', NULL, 'all', NULL, '-1.4536287784576416'),
('7dbae67577ef', '1', 'z', '1', '1', NULL, 'all', NULL, '-1.3144855499267578'),
('7dbae67577ef', '1', 'z', '1', '2', NULL, 'all', NULL, '-1.9573538303375244'),
('7dbae67577ef', '1', 'z', '1', '3', NULL, 'all', NULL, '-1.575093150138855'),
('7dbae67577ef', '2', 'z', '1', '0', NULL, 'all', NULL, '2.278611421585083'),
('7dbae67577ef', '2', 'z', '1', '1', NULL, 'all', NULL, '1.9289802312850952'),
('7dbae67577ef', '2', 'z', '1', '2', NULL, 'all', NULL, '2.0878734588623047'),
('7dbae67577ef', '2', 'z', '1', '3', NULL, 'all', NULL, '2.7732205390930176'),
('7dbae67577ef', '3', 'z', '1', '0', NULL, 'all', NULL, '-1.975172758102417'),
('7dbae67577ef', '3', 'z', '1', '1', NULL, 'all', NULL, '-2.0871481895446777'),
('7dbae67577ef', '3', 'z', '1', '2', NULL, 'all', NULL, '-1.6941982507705688'),
('7dbae67577ef', '3', 'z', '1', '3', NULL, 'all', NULL, '-2.837568759918213'),
('7dbae67577ef', '4', 'z', '1', '0', NULL, 'all', NULL, '0.22232931852340698'),
('7dbae67577ef', '4', 'z', '1', '1', NULL, 'all', NULL, '0.2527272403240204'),
('7dbae67577ef', '4', 'z', '1', '2', NULL, 'all', NULL, '0.05663120746612549'),
('7dbae67577ef', '4', 'z', '1', '3', NULL, 'all', NULL, '0.4323180913925171'),
('7dbae67577ef', '5', 'z', '1', '0', NULL, 'all', NULL, '0.10350348800420761'),
('7dbae67577ef', '5', 'z', '1', '1', NULL, 'all', NULL, '-0.37247395515441895'),
('7dbae67577ef', '5', 'z', '1', '2', NULL, 'all', NULL, '-0.4203660488128662'),
('7dbae67577ef', '5', 'z', '1', '3', NULL, 'all', NULL, '0.024895131587982178');
CREATE TABLE patching_baselines(run_id VARCHAR, example_id VARCHAR, subset VARCHAR, "position" VARCHAR, token_index BIGINT, layout VARCHAR, clean DOUBLE, corrupt DOUBLE, unpatched DOUBLE);
INSERT INTO "patching_baselines" VALUES
('039f0af979f7', '0', NULL, 'last', NULL, NULL, '-0.6273549795150757', '0.4429463744163513', '0.4429463744163513'),
('039f0af979f7', '1', NULL, 'last', NULL, NULL, '-1.497403860092163', '-1.711252212524414', '-1.711252212524414'),
('039f0af979f7', '2', NULL, 'last', NULL, NULL, '2.4357657432556152', '2.1700196266174316', '2.1700196266174316'),
('7dbae67577ef', '0', NULL, 'all', NULL, NULL, '-0.6273549199104309', '0.44294631481170654', '0.44294631481170654'),
('7dbae67577ef', '1', NULL, 'all', NULL, NULL, '-1.497403860092163', '-1.711254358291626', '-1.711254358291626'),
('7dbae67577ef', '2', NULL, 'all', NULL, NULL, '2.4357664585113525', '2.17002010345459', '2.17002010345459'),
('7dbae67577ef', '3', NULL, 'all', NULL, NULL, '-0.29300040006637573', '-2.113711357116699', '-2.113711357116699'),
('7dbae67577ef', '4', NULL, 'all', NULL, NULL, '-0.4580138921737671', '0.25230973958969116', '0.25230973958969116'),
('7dbae67577ef', '5', NULL, 'all', NULL, NULL, '-0.47080177068710327', '-0.27750468254089355', '-0.27750468254089355');
CREATE TABLE patchlens_format("version" INTEGER);
INSERT INTO "patchlens_format" VALUES
('1');
CREATE TABLE path_patching(run_id VARCHAR, example_id VARCHAR, layer BIGINT, head BIGINT, "value" DOUBLE, clean DOUBLE);
INSERT INTO "path_patching" VALUES
('55468bda320c', '0', '0', '0', '-0.20321446657180786', '-0.6273550987243652'),
('55468bda320c', '0', '0', '1', '-2.4019157886505127', '-0.6273550987243652'),
('55468bda320c', '0', '0', '2', '-2.01910662651062', '-0.6273550987243652'),
('55468bda320c', '0', '0', '3', '-0.6182758212089539', '-0.6273550987243652'),
('55468bda320c', '0', '1', '0', '-0.7663815021514893', '-0.6273550987243652'),
('55468bda320c', '0', '1', '1', '-0.711133599281311', '-0.6273550987243652'),
('55468bda320c', '0', '1', '2', '-1.6487884521484375', '-0.6273550987243652'),
('55468bda320c', '0', '1', '3', '-0.3991738557815552', '-0.6273550987243652'),
('55468bda320c', '0', '2', '0', '-0.052810780704021454', '-0.6273550987243652'),
('55468bda320c', '0', '2', '1', '-0.3074356019496918', '-0.6273550987243652'),
('55468bda320c', '0', '2', '2', '-0.6269992589950562', '-0.6273550987243652'),
('55468bda320c', '0', '2', '3', '-0.28184235095977783', '-0.6273550987243652'),
('55468bda320c', '1', '0', '0', '-1.3061057329177856', '-1.4974030256271362'),
('55468bda320c', '1', '0', '1', '-1.0711220502853394', '-1.4974030256271362'),
('55468bda320c', '1', '0', '2', '-1.583336591720581', '-1.4974030256271362'),
('55468bda320c', '1', '0', '3', '-1.0545897483825684', '-1.4974030256271362'),
('55468bda320c', '1', '1', '0', '-1.5812759399414062', '-1.4974030256271362'),
('55468bda320c', '1', '1', '1', '-1.6209275722503662', '-1.4974030256271362'),
('55468bda320c', '1', '1', '2', '-1.5956659317016602', '-1.4974030256271362'),
('55468bda320c', '1', '1', '3', '-1.5760709047317505', '-1.4974030256271362'),
('55468bda320c', '1', '2', '0', '-1.4145948886871338', '-1.4974030256271362'),
('55468bda320c', '1', '2', '1', '-1.4925090074539185', '-1.4974030256271362'),
('55468bda320c', '1', '2', '2', '-1.5914404392242432', '-1.4974030256271362'),
('55468bda320c', '1', '2', '3', '-1.5274488925933838', '-1.4974030256271362'),
('55468bda320c', '2', '0', '0', '2.556751012802124', '2.4357638359069824'),
('55468bda320c', '2', '0', '1', '2.128708839416504', '2.4357638359069824'),
('55468bda320c', '2', '0', '2', '2.786561965942383', '2.4357638359069824'),
('55468bda320c', '2', '0', '3', '2.520641565322876', '2.4357638359069824'),
('55468bda320c', '2', '1', '0', '2.40230131149292', '2.4357638359069824'),
('55468bda320c', '2', '1', '1', '2.652491569519043', '2.4357638359069824'),
('55468bda320c', '2', '1', '2', '2.5497734546661377', '2.4357638359069824'),
('55468bda320c', '2', '1', '3', '1.8937805891036987', '2.4357638359069824'),
('55468bda320c', '2', '2', '0', '2.4358272552490234', '2.4357638359069824'),
('55468bda320c', '2', '2', '1', '2.5951123237609863', '2.4357638359069824'),
('55468bda320c', '2', '2', '2', '2.095278263092041', '2.4357638359069824'),
('55468bda320c', '2', '2', '3', '2.4203662872314453', '2.4357638359069824');
CREATE TABLE probe_samples(run_id VARCHAR, example_id VARCHAR, split VARCHAR);
INSERT INTO "probe_samples" VALUES
('226375d7f2ea', '0', 'test'),
('226375d7f2ea', '1', 'train'),
('226375d7f2ea', '2', 'train'),
('226375d7f2ea', '3', 'train'),
('226375d7f2ea', '4', 'train'),
('226375d7f2ea', '5', 'train'),
('226375d7f2ea', '6', 'test'),
('226375d7f2ea', '7', 'train'),
('226375d7f2ea', '8', 'train'),
('226375d7f2ea', '9', 'train'),
('226375d7f2ea', '10', 'train'),
('226375d7f2ea', '11', 'test');
CREATE TABLE probes(run_id VARCHAR, subset VARCHAR, site VARCHAR, layer BIGINT, head BIGINT, "position" VARCHAR, token_index BIGINT, "label" VARCHAR, probe VARCHAR, measure VARCHAR, score DOUBLE, train_score DOUBLE, control DOUBLE, n_train BIGINT, n_test BIGINT);
INSERT INTO "probes" VALUES
('226375d7f2ea', NULL, 'resid_post', '0', NULL, 'last', NULL, 'region', 'linear', 'accuracy', '0.3333333432674408', '0.8888888955116272', '1.0', '9', '3'),
('226375d7f2ea', NULL, 'resid_post', '1', NULL, 'last', NULL, 'region', 'linear', 'accuracy', '0.3333333432674408', '1.0', '1.0', '9', '3'),
('226375d7f2ea', NULL, 'resid_post', '2', NULL, 'last', NULL, 'region', 'linear', 'accuracy', '0.3333333432674408', '1.0', '0.6666666865348816', '9', '3');
CREATE TABLE runs(run_id VARCHAR, "label" VARCHAR, "method" VARCHAR, model VARCHAR, task VARCHAR, params JSON, model_options JSON, task_options JSON, status VARCHAR, "error" VARCHAR, started_at TIMESTAMP, finished_at TIMESTAMP, n_chunks INTEGER, n_layers INTEGER, n_heads INTEGER, model_revision VARCHAR, dtype VARCHAR, device VARCHAR, seed BIGINT, versions JSON, audit_error DOUBLE, fingerprint VARCHAR);
INSERT INTO "runs" VALUES
('039f0af979f7', NULL, 'patching', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "mean", "reference": null, "site": "z", "positions": ["last"], "metric": "logit_diff", "direction": "denoise", "against": "corrupt", "layers": [0]}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:21.562149', '2027-01-04 15:37:22.149508', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "patching": "patchlens 0.1.0"}', '1.9073486328125e-06', '5f1796320f0f7a772d9b351eaa63ac9d7aa0dbefa161d4e9cd398a379417892d'),
('7dbae67577ef', 'heads', 'patching', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "mean", "reference": null, "site": "z", "positions": ["all"], "metric": "logit_diff", "direction": "denoise", "against": "corrupt", "layers": [1]}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:22.201299', '2027-01-04 15:37:22.289295', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "patching": "patchlens 0.1.0"}', '2.7418136596679688e-06', 'ff89169d3fdcdf884e0772ddfd5c406cf13f9fcf37c4ced247a32a5c43100333'),
('ba4b9272cb6d', NULL, 'evaluate', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "mean", "reference": null, "knockout": [], "knockout_at": "last", "metric": "logprob"}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:22.355979', '2027-01-04 15:37:22.362965', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "evaluate": "patchlens 0.1.0"}', '2.5033950805664062e-06', 'c4f29af67db43f937b21c2518d7730f2f6e1ca10f1f6be01c78b72ee24035b6d'),
('0ed8f950ea1a', NULL, 'evaluate', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "mean", "reference": null, "knockout": [], "knockout_at": "last", "metric": "prob"}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:22.425199', '2027-01-04 15:37:22.434084', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "evaluate": "patchlens 0.1.0"}', '2.5033950805664062e-06', '2cafc3b03be0a71557585429f659fbd1643dc896773def0ab1c2607df82a6fd8'),
('e25bf3f93bc6', NULL, 'ablation', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "mean", "reference": null, "site": "z", "positions": "last", "metric": "logprob", "heads": [[1, 0, null, null, null], [2, 1, null, null, null]], "mode": null, "steps": 20, "random_order": false, "layers": []}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:22.480717', '2027-01-04 15:37:22.495594', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "ablation": "patchlens 0.1.0"}', '2.5033950805664062e-06', '5c1ed9e97f580eced4f6626b557d5292699cccd99ce8d608f2cfb48711c0f6f7'),
('e8b376a21f2e', NULL, 'attribution', 'tiny', 'file', '{"correct_only": false, "seed": 0, "level": "nodes", "site": ["z"], "metric": "logit_diff", "direction": "denoise", "steps": 1, "confirm": 2}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:22.544101', '2027-01-04 15:37:22.652698', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "attribution": "patchlens 0.1.0"}', '1.6689300537109375e-06', '32609985c6aac13e089b6a7198168fee37b8f6160b6f29bab93014495085552e'),
('55468bda320c', NULL, 'path-patching', 'tiny', 'file', '{"correct_only": false, "seed": 0, "receivers": null, "inputs": ["q"], "metric": "logit_diff"}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:22.690237', '2027-01-04 15:37:22.717905', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "path-patching": "patchlens 0.1.0"}', '3.337860107421875e-06', 'b14f6d05412467995bb562091c468da45ed98c910f62363bdcaacac1b71ca6e2'),
('256d9adad8f4', NULL, 'faithfulness', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "corrupt", "reference": null, "ranking": [[1, 0, null, null, null], [2, 1, null, null, null], [0, 3, null, null, null]], "sizes": [], "positions": "all", "metric": "logit_diff"}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:22.783156', '2027-01-04 15:37:22.809007', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "faithfulness": "patchlens 0.1.0"}', '1.5497207641601562e-06', 'd26ced5d3296c2cd0abc3cdd6cfbbf7a485efcacd97a808623388cd0d64d96c1'),
('3107d9bdd11f', NULL, 'logit-lens', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "mean", "reference": null, "knockout": [], "knockout_at": "last", "site": ["resid_post"], "positions": ["last"], "norm": true, "top_k": 1, "abidance": false, "abidance_spans": []}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:22.869181', '2027-01-04 15:37:22.878365', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "logit-lens": "patchlens 0.1.0"}', '3.814697265625e-06', '7ca0f6fb060596c14e36cd74595bb61239070708376cb6461b7962f469fddbff'),
('97a8e145a999', NULL, 'logit-attribution', 'tiny', 'file', '{"correct_only": false, "seed": 0, "difference": false}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:22.943972', '2027-01-04 15:37:23.109107', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "logit-attribution": "patchlens 0.1.0"}', '1.9073486328125e-06', '184d7fb073ccc1d95ca3a1c7c76e11afc5f77603257a5f39b300ee92afa9fa66'),
('15beef255eee', NULL, 'attention', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "mean", "reference": null, "knockout": [], "knockout_at": "last", "queries": ["last"], "keys": ["last"], "patterns": "none", "layers": []}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:23.155423', '2027-01-04 15:37:23.164758', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "attention": "patchlens 0.1.0"}', '2.384185791015625e-07', '7b2bbce49eca337e1ba90492466b1c12046f9c2ccd3f5b908f93e5588a874533'),
('3d0a71c3a420', NULL, 'flow', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "mean", "reference": null, "knockout": [], "knockout_at": "last", "widths": [8, 4, 3, 2, 1], "max_nodes": 5, "regions": ["few_shot", "question", "generated"], "norm": true}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:23.216008', '2027-01-04 15:37:23.222694', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "flow": "patchlens 0.1.0"}', NULL, '308f64877d67d801ddd5c3eb69cc6c2f35d5de7f2757c5ad594f81d36a146e31'),
('22906c9b57cd', NULL, 'generate', 'tiny', 'file', '{"correct_only": false, "seed": 0, "ablate": "mean", "reference": null, "knockout": [], "knockout_at": "last", "max_tokens": 2, "temperature": 0.0, "stop": null}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:23.27588', '2027-01-04 15:37:23.28483', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "generate": "patchlens 0.1.0"}', '2.6226043701171875e-06', 'd00f45409cfa18b8638b3c2a90abea4c84c3f4092f00e0f52611b9a1379843b7'),
('226375d7f2ea', NULL, 'probing', 'tiny', 'file', '{"correct_only": false, "seed": 0, "label": ["region"], "site": "resid_post", "positions": ["last"], "probe": ["linear"], "target": "auto", "layers": [], "test_share": 0.25, "epochs": 60, "learning_rate": 0.003, "ridge": 0.0001, "batch_size": 128}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:23.345208', '2027-01-04 15:37:23.439189', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "probing": "patchlens 0.1.0"}', '2.4437904357910156e-06', '70372e2e85b1e44b17f439f793d10ecd1bec1f41c6e8c30d161cbfd504048ee5'),
('4ba2bd2fc6ec', NULL, 'histogram', NULL, 'file', '{"correct_only": false, "seed": 0, "tags": []}', NULL, '{"path": null, "n": null}', 'done', NULL, '2027-01-04 15:37:23.473409', '2027-01-04 15:37:23.475178', '1', NULL, NULL, NULL, NULL, NULL, '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "file": "patchlens 0.1.0", "histogram": "patchlens 0.1.0"}', NULL, 'daf858ed8f0dd1a666f9aa3b40cca3ff2f976392911810afd45a0de25aae7843'),
('7a7fcb74715c', NULL, 'spectrum', 'tiny', NULL, '{"correct_only": false, "seed": 0, "weight": ["W_E"], "rows": 2, "components": 6}', '{"dtype": "float32", "revision": null, "weights": "pretrained", "tokenizer": null, "chat": false, "device_map": null, "replay": true, "trust_remote_code": false}', NULL, 'done', NULL, '2027-01-04 15:37:23.537098', '2027-01-04 15:37:23.55564', '1', '3', '4', '5fa9f2e61ec306b087738ab34d525479e65a9edae874b0179bd820d284dc01d2', 'float32', 'cpu', '0', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "spectrum": "patchlens 0.1.0"}', NULL, '8d3c494e707795344df94443e12126cb3958459caf9424836c7fb65d108fe087'),
('639c83f7eefa', NULL, 'toy', 'toy', 'modular', '{"epochs": 2, "layers": 1, "width": 128, "learning_rate": 0.001, "weight_decay": 1.0, "seed": 999, "checkpoint_every": 1000}', NULL, '{"rows": null, "train_share": 0.3, "only": "all", "seed": 0, "p": 5, "operation": "subtraction"}', 'done', NULL, '2027-01-04 15:37:23.613092', '2027-01-04 15:37:24.219749', '2', NULL, NULL, NULL, NULL, 'cpu', '999', '{"python": "3.11.7", "patchlens": "0.1.0", "torch": "2.13.0+cpu", "transformers": "5.23.0", "transformer-lens": "4.5.0", "duckdb": "2.0.1", "numpy": "2.4.6", "modular": "patchlens 0.1.0", "toy": "patchlens 0.1.0"}', NULL, '6212ec6ef6e6510a0a510878ec730f88393bb92498ac21a3af65a7b0ebde2ca5');
CREATE TABLE spectrum(run_id VARCHAR, weight VARCHAR, matrix VARCHAR, component BIGINT, singular_value DOUBLE, variance_share DOUBLE, frequency BIGINT, fourier_concentration DOUBLE);
INSERT INTO "spectrum" VALUES
('7a7fcb74715c', 'W_E', 'model', '0', '1.3157609413535405', '1.0', '1', '1.0'),
('7a7fcb74715c', 'W_E', 'model', '1', '1.108258667991972', '4.5141925978427746e-17', '1', '1.0'),
('7a7fcb74715c', 'W_E', 'random', '0', '1.3140511743880035', '1.0', '1', '1.0'),
('7a7fcb74715c', 'W_E', 'random', '1', '1.1102853872137575', '3.7876954916224696e-17', '1', '1.0');
CREATE TABLE spectrum_components(run_id VARCHAR, weight VARCHAR, matrix VARCHAR, component BIGINT, row_index BIGINT, coordinate DOUBLE);
INSERT INTO "spectrum_components" VALUES
('7a7fcb74715c', 'W_E', 'model', '0', '0', '0.7841245965550794'),
('7a7fcb74715c', 'W_E', 'model', '1', '0', '0.0'),
('7a7fcb74715c', 'W_E', 'model', '0', '1', '-0.7841245965550794'),
('7a7fcb74715c', 'W_E', 'model', '1', '1', '-5.551115123125783e-17'),
('7a7fcb74715c', 'W_E', 'random', '0', '0', '0.8560272517627124'),
('7a7fcb74715c', 'W_E', 'random', '1', '0', '-1.6653345369377348e-16'),
('7a7fcb74715c', 'W_E', 'random', '0', '1', '-0.8560272517627123'),
('7a7fcb74715c', 'W_E', 'random', '1', '1', '5.551115123125783e-17');
CREATE TABLE study_runs(study VARCHAR, step VARCHAR, run_id VARCHAR);
INSERT INTO "study_runs" VALUES
('cot', 'decision', '039f0af979f7'),
('cot', 'decision', '7dbae67577ef'),
('grid', 'evaluate', 'ba4b9272cb6d'),
('grid', 'evaluate', '0ed8f950ea1a');
CREATE TABLE tag_counts(run_id VARCHAR, tag VARCHAR, "value" VARCHAR, n BIGINT);
INSERT INTO "tag_counts" VALUES
('4ba2bd2fc6ec', 'region', 'west', '2'),
('4ba2bd2fc6ec', 'region', 'east', '1');
CREATE TABLE tensors(run_id VARCHAR, "name" VARCHAR, "data" BLOB);
CREATE TABLE training(run_id VARCHAR, epoch BIGINT, train_loss DOUBLE, train_accuracy DOUBLE, test_loss DOUBLE, test_accuracy DOUBLE);
INSERT INTO "training" VALUES
('639c83f7eefa', '0', '1.6211472663021789', '0.14285714285714285', '1.6084979893384952', '0.2777777777777778'),
('639c83f7eefa', '1', '1.504498327153511', '0.42857142857142855', '1.6640840826585668', '0.1111111111111111'),
('639c83f7eefa', '2', '1.4125305024424084', '0.42857142857142855', '1.7411649863937302', '0.1111111111111111');
CREATE VIEW patching_summary AS FROM (SELECT p.run_id, subset, site, layer, head, neuron, p.position, layout,
    CASE WHEN p.position = 'each' THEN p.token_index END AS token_index,
    count(value) AS n, avg(value) AS mean, stddev_samp(value) / sqrt(count(value)) AS stderr,
    avg(value - unpatched) / (CASE WHEN abs(avg(clean - corrupt)) > 1e-6 * avg(abs(clean) + abs(corrupt)) + 1e-12 THEN avg(clean + corrupt - 2 * unpatched) END) AS effect,
    stddev_samp(value - unpatched) / sqrt(count(value)) / abs(CASE WHEN abs(avg(clean - corrupt)) > 1e-6 * avg(abs(clean) + abs(corrupt)) + 1e-12 THEN avg(clean + corrupt - 2 * unpatched) END) AS effect_stderr
FROM patching p JOIN patching_baselines b
    ON p.run_id = b.run_id AND p.example_id = b.example_id AND p.position = b.position
    AND coalesce(b.token_index = p.token_index, true)
GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW patching_printed_scores AS FROM (SELECT run_id, subset, layer, head, position, effect, 1 / nullif(1 - effect, 0) AS score FROM patching_summary) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW evaluation_summary AS FROM (SELECT run_id, subset, count(*) AS n, avg(correct::INT) AS accuracy, avg(answer_prob) AS answer_prob,
    avg(completion_correct::INT) AS completion_accuracy, avg(value) AS mean,
    stddev_samp(value) / sqrt(count(value)) AS stderr
FROM evaluation JOIN examples USING (run_id, example_id) GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW ablation_summary AS FROM (SELECT run_id, subset, site, position, layer, head, neuron, set_name, size, count(value) AS n,
    avg(value) AS mean, stddev_samp(value) / sqrt(count(value)) AS stderr, avg(baseline) AS baseline,
    avg(value - baseline) AS change, avg(value) / nullif(avg(baseline), 0) AS relative
FROM ablation JOIN examples USING (run_id, example_id) GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW attribution_summary AS FROM (SELECT run_id, subset, site, layer, head, neuron, to_site, to_layer, to_head, count(estimate) AS n, avg(estimate) AS estimate,
    stddev_samp(estimate) / sqrt(count(estimate)) AS stderr, avg(exact) AS exact
FROM (FROM attribution UNION ALL BY NAME FROM attribution_exact) JOIN examples USING (run_id, example_id)
GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW path_patching_summary AS FROM (SELECT run_id, subset, layer, head, count(value) AS n, avg(value) AS mean,
    avg(value - clean) / nullif(avg(clean), 0) AS relative_change,
    stddev_samp(value - clean) / sqrt(count(value)) / nullif(abs(avg(clean)), 0) AS stderr
FROM path_patching JOIN examples USING (run_id, example_id) GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW faithfulness_summary AS FROM (SELECT run_id, subset, ranking, k, count(value) AS n, avg(value) AS mean,
    stddev_samp(value) / sqrt(count(value)) AS stderr,
        avg(value - empty) / nullif(avg("full" - empty), 0) AS faithfulness
FROM faithfulness JOIN examples USING (run_id, example_id) GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW logit_lens_summary AS FROM (SELECT run_id, subset, site, layer, head, position,
    CASE WHEN several THEN l.token_index END AS token_index, count(*) AS n,
    avg(answer_prob) AS answer_prob, median(answer_rank) AS median_rank,
    avg((answer_rank = 0)::INT) AS top_share
FROM logit_lens l JOIN examples USING (run_id, example_id)
JOIN (SELECT run_id, position, count(DISTINCT (example_id, token_index)) > count(DISTINCT example_id) AS
several
      FROM logit_lens GROUP BY ALL) USING (run_id, position)
GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW answer_writers AS FROM (SELECT run_id, example_id, subset, layer, head, answer_prob FROM logit_lens
JOIN examples USING (run_id, example_id)
WHERE site = 'result' AND position = 'last' AND answer_rank = 0) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW context_abidance_summary AS FROM (SELECT run_id, subset, layer, head, count(*) AS n, sum(abiding) / nullif(sum(a.tokens), 0) AS abidance
FROM context_abidance a JOIN examples USING (run_id, example_id) GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW logit_attribution_summary AS FROM (SELECT run_id, subset, site, layer, head, count(*) AS n, avg(share) AS mean,
    stddev_samp(share) / sqrt(count(*)) AS stderr
FROM logit_attribution JOIN examples USING (run_id, example_id) GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW attention_summary AS FROM (SELECT run_id, subset, layer, head, query, key, count(*) AS n, avg(mass) AS mean,
    stddev_samp(mass) / sqrt(count(*)) AS stderr
FROM attention JOIN examples USING (run_id, example_id) GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW flow_summary AS FROM (SELECT run_id, subset, count(*) AS n, count_if(writers = 0) AS without_writer, avg(writers) AS writers,
avg(nodes) AS nodes, count_if(cut) AS cut FROM flow_trees JOIN examples USING (run_id, example_id)
GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW answer_sources AS FROM (SELECT run_id, subset, region, layer, head, count(DISTINCT example_id) AS n
FROM flow_nodes JOIN examples USING (run_id, example_id) WHERE reads_answer GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW probe_summary AS FROM (SELECT *, score - control AS selectivity,
CASE WHEN measure = 'accuracy' THEN sqrt(score * (1 - score) / n_test) END AS stderr FROM probes) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW histogram AS FROM (SELECT run_id, tag, value, sum(n)::BIGINT AS n FROM tag_counts GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW spectrum_summary AS FROM (SELECT run_id, weight, matrix, count(*) AS components, 1 / sum(variance_share ** 2) AS effective_rank,
sum(variance_share * fourier_concentration) AS fourier_concentration FROM spectrum GROUP BY ALL) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
CREATE VIEW training_summary AS FROM (SELECT *, max(test_accuracy) OVER (PARTITION BY run_id) AS best_test_accuracy FROM training
QUALIFY epoch = max(epoch) OVER (PARTITION BY run_id)) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done');
