"""``python -m jaxops`` shows the build and the devices."""

from jaxops import info

print(info())
