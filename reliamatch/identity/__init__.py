"""Fingerprints of code, so that edited code never gets an old run back. Comments and layout are no part of them."""
