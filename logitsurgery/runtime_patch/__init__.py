"""What runs inside an engine. It imports little beyond torch and that engine, as docs/contributing.md says."""
