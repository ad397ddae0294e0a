"""Each command's options, from which its Python signature and its flags are made. Nothing here imports torch."""
