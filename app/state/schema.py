"""The database's tables, as the steps that lead from an empty file to each version."""

# Step N makes version N. A step that was released never changes: a change is a new step.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (),
)  # fmt: skip
