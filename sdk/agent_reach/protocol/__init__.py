"""What goes over the wire: types, errors and encodings. Nothing here does I/O."""
