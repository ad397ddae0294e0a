"""The offline work: read corpora, build keepsets, rewrite checkpoints, verify and measure them."""
