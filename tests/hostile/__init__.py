"""Seeded problems with awkward shapes and values for every op. tests/test_hostile.py runs them."""
