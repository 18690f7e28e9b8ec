"""Searches and embeds host arrays that do not fit on the device, one block at a time."""
