"""Log-partition functions, and what one base class derives from them."""
