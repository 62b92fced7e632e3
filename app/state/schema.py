"""The database's tables, as the steps that lead from an empty file to each version."""

# Step N makes version N. A step that was released never changes: a change is a new step.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        # `limits` is a `KeyLimits` as JSON. A revoked key stays, so that its holder is told why.
        """CREATE TABLE keys (
            digest TEXT PRIMARY KEY, name TEXT NOT NULL, limits TEXT NOT NULL,
            created REAL NOT NULL, revoked REAL
        )""",
        "CREATE UNIQUE INDEX key_names ON keys (name) WHERE revoked IS NULL",
        # `day` is a date in UTC, and `key` is the tenant's name on that day.
        """CREATE TABLE usage (
            day TEXT, tenant TEXT, key TEXT, model TEXT, user TEXT,
            requests INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL,
            cached_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL,
            PRIMARY KEY (day, tenant, key, model, user)
        ) WITHOUT ROWID""",
        # `content` is the file's name in the folder `files`.
        """CREATE TABLE files (
            id TEXT PRIMARY KEY, tenant TEXT NOT NULL, content TEXT NOT NULL,
            filename TEXT NOT NULL, purpose TEXT NOT NULL, bytes INTEGER NOT NULL,
            created_at INTEGER NOT NULL, expires_at INTEGER NOT NULL)""",
        "CREATE INDEX files_by_tenant ON files (tenant, id)",
        # `record` is a `StoredBatch` as JSON. The row has no expiry until the batch has ended.
        """CREATE TABLE batches (
            id TEXT PRIMARY KEY, tenant TEXT NOT NULL, input_file_id TEXT NOT NULL,
            bytes INTEGER NOT NULL, expires_at INTEGER, record TEXT NOT NULL)""",
        "CREATE INDEX batches_by_tenant ON batches (tenant, id)",
        "CREATE INDEX batches_by_expiry ON batches (expires_at)",
    ),
)  # fmt: skip
