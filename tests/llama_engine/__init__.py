"""Tests in real llama.cpp: a stock server against one that `logitsurgery run` has started."""
