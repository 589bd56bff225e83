"""The border with the host: check, convert, choose a dtype, raise, warn."""
