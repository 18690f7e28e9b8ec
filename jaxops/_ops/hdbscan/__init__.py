"""The stages of HDBSCAN. docs/internals/hdbscan.md describes them."""
