"""Runs lm-evaluation-harness on two models, and compares them problem by problem."""
