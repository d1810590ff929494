"""Files: their bytes in a folder or an object store, and in the journal who may read them."""
