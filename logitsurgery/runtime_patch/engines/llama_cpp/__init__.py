"""Rescue in llama.cpp: a C library that `logitsurgery run` preloads. Start reading at rescue.c."""
