"""What the engines' adapters are built from: hooks, the model under construction, and what each engine can't serve."""
