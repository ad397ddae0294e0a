"""From files and data sets to token ids: sources, records, samples, documents."""
