"""The record of work: tables, migrations, state transitions and files."""
