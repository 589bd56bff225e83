"""Many models at once: axes, chunks, threads and progress."""
