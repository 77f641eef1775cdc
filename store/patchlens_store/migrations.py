"""MIGRATIONS[i] is the SQL that turns format i + 1 into format i + 2. Each format has a dump in tests/formats.

A release that changes a built-in method's views or columns needs a migration that marks `declarations` as outdated.
"""

MIGRATIONS = [
    # Format 1 does not say which links of a study belong together. A built-in study has one run per step, so a link
    # that a later one follows is of an earlier invocation. Any other study's links count as one invocation.
    """
    ALTER TABLE runs ADD COLUMN asked_at TIMESTAMP;
    UPDATE runs SET asked_at = started_at;
    CREATE TABLE study_history AS
        WITH links AS (
            SELECT *, rowid AS place, CASE WHEN study IN ('cot', 'ioi', 'knapsack')
                THEN row_number() OVER (PARTITION BY study, step ORDER BY rowid DESC) ELSE 1 END AS age
            FROM study_runs)
        SELECT study, step, run_id,
            left(md5(min(run_id) OVER whole || max(run_id) OVER whole || age), 12) AS invocation,
            max(started_at) OVER whole - to_microseconds(age - 1) AS linked_at
        FROM links LEFT JOIN runs USING (run_id) WINDOW whole AS (PARTITION BY study) ORDER BY place;
    DROP TABLE study_runs;
    ALTER TABLE declarations ADD COLUMN outdated BOOLEAN;
    UPDATE declarations SET outdated = true
    """,
]
