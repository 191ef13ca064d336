"""Spaces resolved once, and the arrays that hold experience and timings."""
