"""Host code: checking inputs, axes, padding, chunks, threads, devices, sources and errors."""
