"""One fit whose X stays on the host, and is read a block of rows at a time."""
