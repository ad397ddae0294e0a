"""The options of each command. Its function and its flags are both made from them. Nothing here imports torch."""
