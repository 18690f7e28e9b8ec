"""kNN with the sign of which method answered each query."""

from jaxops._knn import search_in_detail


def search(*args, **options):
    """The neighbours, and each query's candidates."""
    return search_in_detail(*args, **options)[:2]
