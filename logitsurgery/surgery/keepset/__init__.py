"""From documents to the ids that a head keeps."""
