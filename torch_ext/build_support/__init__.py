"""Builds mirgemm's native library, for setup.py and the Makefile. Not shipped in the wheel."""
