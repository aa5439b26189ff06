"""Secure aggregation: the server learns a cohort's sum, and no single update."""
