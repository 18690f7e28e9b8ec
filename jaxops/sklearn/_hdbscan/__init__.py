"""The HDBSCAN estimator."""
