"""The C++ op library and its loader. Private."""
