"""Runs, their records, and the tables and figures drawn from them."""
