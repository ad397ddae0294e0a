"""The code that attaches a head to an engine: one package for each engine, and `common` for what they share."""
