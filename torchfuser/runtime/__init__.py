"""Compiling, launching and interpreting generated code."""
